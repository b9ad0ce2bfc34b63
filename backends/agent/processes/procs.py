"""Processes and sockets, read from /proc. A process is known by its id together with its start time."""

from __future__ import annotations

import contextlib
import functools
import os
import pwd
import socket
import struct
import time
from typing import Dict, Iterable, NamedTuple

TICKS = os.sysconf("SC_CLK_TCK")
ESTABLISHED = "01"
LISTENING = "0A"
SCOPE_VARIABLE = "SERVEDECK_SCOPE"
"""An agent sees only the servers that have its own value of this variable. It keeps simulated nodes apart."""


class Process(NamedTuple):
    """One process, from /proc/PID/stat. `start` is in clock ticks since the boot."""

    pid: int
    start: int
    name: str
    state: str
    parent: int
    session: int
    cpu_ticks: int
    wait_status: int

    @property
    def alive(self) -> bool:
        return self.state not in "ZX"


ProcessTable = Dict[int, Process]


def read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall().decode(errors="surrogateescape")
    except OSError:
        return ""


def link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def listing(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []


def pids() -> list[int]:
    return [int(name) for name in listing("/proc") if name.isdigit()]


def process(pid: int) -> Process | None:
    head, _, tail = read(f"/proc/{pid}/stat").rpartition(")")
    fields = tail.split()
    if len(fields) < 20:
        return None
    return Process(
        pid,
        start=int(fields[19]),
        name=head.partition("(")[2],
        state=fields[0],
        parent=int(fields[1]),
        session=int(fields[3]),
        cpu_ticks=int(fields[11]) + int(fields[12]),
        wait_status=int(fields[49]) if len(fields) > 49 else 0,
    )


def table_of(process_ids: Iterable[int]) -> ProcessTable:
    return {found.pid: found for found in map(process, process_ids) if found}


def table() -> ProcessTable:
    return table_of(pids())


def is_running(pid: int | None, start: int | None) -> bool:
    found = process(pid) if pid else None
    return bool(found and found.start == start and found.alive)


def argv(pid: int) -> list[str]:
    line = read(f"/proc/{pid}/cmdline").rstrip("\0")
    return line.split("\0") if line else []


def environ(pid: int) -> dict[str, str] | None:
    """A process's variables. None if it belongs to another user."""
    text = read(f"/proc/{pid}/environ")
    if not text and not os.access(f"/proc/{pid}/environ", os.R_OK):
        return None
    return parse_environ(text)


def is_in_scope(env: dict[str, str]) -> bool:
    """Whether a process with these variables has this agent's `SCOPE_VARIABLE`."""
    return env.get(SCOPE_VARIABLE, "") == os.environ.get(SCOPE_VARIABLE, "")


def parse_environ(text: str) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in text.split("\0"))
    return {name: value for name, equals, value in pairs if name and equals}


@functools.lru_cache(maxsize=256)
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def owner(pid: int) -> str | None:
    try:
        return user_name(os.stat(f"/proc/{pid}").st_uid)
    except OSError:
        return None


def groups(pid: int) -> set[int]:
    rows = [row for row in read(f"/proc/{pid}/status").splitlines() if row.startswith(("Gid:", "Groups:"))]
    return {int(group) for row in rows for group in row.split()[1:]}


def namespace_pids(pid: int) -> list[int]:
    """Its id on the node, and then inside each container that it is in."""
    rows = [row for row in read(f"/proc/{pid}/status").splitlines() if row.startswith("NSpid:")]
    return [int(number) for row in rows for number in row.split()[1:]]


@functools.lru_cache(maxsize=1)
def boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id").strip()


def started_at(start: int) -> float:
    return time.time() - float(read("/proc/uptime").split()[0]) + start / TICKS


def now_ticks() -> int:
    """The start time of a process that starts now, or a tick less."""
    return int(float(read("/proc/uptime").split()[0]) * TICKS) - 1


def descendants(roots: Iterable[int], processes: ProcessTable) -> set[int]:
    """The roots that exist, and everything below them."""
    children: dict[int, list[int]] = {}
    for entry in processes.values():
        children.setdefault(entry.parent, []).append(entry.pid)
    found: set[int] = set()
    waiting = [pid for pid in roots if pid in processes]
    while waiting:
        pid = waiting.pop()
        if pid not in found:
            found.add(pid)
            waiting += children.get(pid, [])
    return found


def ancestors(pid: int) -> list[Process]:
    chain: list[Process] = []
    current = process(pid)
    while current and current.parent and len(chain) < 64:
        current = process(current.parent)
        if current:
            chain.append(current)
    return chain


def open_files(pid: int) -> dict[int, str]:
    return {int(fd): link(f"/proc/{pid}/fd/{fd}") for fd in listing(f"/proc/{pid}/fd")}


def send_signal(pid: int, start: int, number: int) -> None:
    """Signal a process only if it still is the one that started at that time."""
    import signal

    handle = None
    with contextlib.suppress(AttributeError, OSError):
        handle = os.pidfd_open(pid)  # pins the id between the check and the signal
    try:
        with contextlib.suppress(ProcessLookupError):
            if not is_running(pid, start):
                return
            if handle is None:
                os.kill(pid, number)
            else:
                signal.pidfd_send_signal(handle, number)
    finally:
        if handle is not None:
            os.close(handle)


class Socket(NamedTuple):
    """A TCP socket's own address. `link` is what /proc/PID/fd shows for it, such as `socket:[123]`."""

    host: str
    port: int
    link: str


def _sockets(pid: int | None, state: str) -> list[Socket]:
    found = []
    for name, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        for row in read(f"/proc/{pid or 'self'}/net/{name}").splitlines()[1:]:
            fields = row.split()
            if fields[3] == state:
                address, port = fields[1].split(":")
                packed = b"".join(struct.pack("=I", int(address[i : i + 8], 16)) for i in range(0, len(address), 8))
                found.append(Socket(socket.inet_ntop(family, packed), int(port, 16), f"socket:[{fields[9]}]"))
    return found


def listeners(pid: int | None = None) -> list[Socket]:
    """The listening sockets in this node's network, or in the one that a process is in."""
    return _sockets(pid, LISTENING)


def connections(port: int, pid: int | None = None) -> list[Socket]:
    """The server's ends of the clients' open connections."""
    return [found for found in _sockets(pid, ESTABLISHED) if found.port == port]


def handles_of(process_ids: Iterable[int]) -> dict[str, str]:
    """For each file or socket that these processes hold, a path in /proc that leads to it."""
    return {target: f"/proc/{pid}/fd/{fd}" for pid in process_ids for fd, target in open_files(pid).items()}


def port_holder(port: int) -> int | None:
    """The process that listens on a port: None if it is free, 0 if the holder cannot be seen."""
    links = {listener.link for listener in listeners() if listener.port == port}
    if not links:
        return None
    return next((pid for pid in sorted(pids()) if links & set(open_files(pid).values())), 0)


def title(pid: int) -> str:
    """A short name that never holds an argument's value."""
    words = argv(pid)
    if not words:
        return read(f"/proc/{pid}/comm").strip()
    name = os.path.basename(words[0].split(" ")[0])
    script = words[2:3] if words[1:2] == ["-m"] else [word for word in words[1:2] if word.endswith(".py")]
    return " ".join([name, *map(os.path.basename, script)])[:60]
