"""Asks the kernel whether it has killed one of a launch's processes for lack of memory. It only reads."""

from __future__ import annotations

import os
import re
import time
from typing import Iterator

from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.processes.procs import ProcessTable
from servedeck.backends.protocol.records import RunStatus

ROOT_VARIABLE = "SERVEDECK_KERNEL_ROOT"
"""Names a folder whose `dev/kmsg` and `sys/fs/cgroup` are read in place of the machine's."""
RECENT_S = 120
"""A large process takes a while to exit, and a keeper looks once a minute. An older kill was of another process."""
_HOST_PID_NAMESPACE = "pid:[4026531836]"
_KILL = re.compile(r"^\d+,\d+,(\d+),[^;\n]*;(.{0,60}[Oo]ut of memory.{0,40}: Kill(?:ed)? process (\d+) \(.*?\))", re.M)
_MAX_READS = 100_000


def _path(name: str) -> str:
    return os.path.join(os.environ.get(ROOT_VARIABLE, "/"), name)


def _kernel_records() -> Iterator[str]:
    """Each reader of the device has its own position, so reading takes nothing from others."""
    try:
        handle = os.open(_path("dev/kmsg"), os.O_RDONLY | os.O_NONBLOCK)
    except OSError:  # most systems keep it for root
        return
    try:
        for _ in range(_MAX_READS):
            try:
                record = os.read(handle, 1 << 16)
            except BrokenPipeError:  # that record has been written over
                continue
            except OSError:
                return
            if not record:
                return
            yield record.decode(errors="replace")
    finally:
        os.close(handle)


def _logged_kill(pids: set[int], since_ticks: int) -> str:
    """Quotes the kernel's log. In a container that log has other pids for our processes, so it is not used."""
    if ROOT_VARIABLE not in os.environ and procs.link("/proc/self/ns/pid") != _HOST_PID_NAMESPACE:
        return ""
    for record in _kernel_records():
        for microseconds, message, pid in _KILL.findall(record):
            if int(pid) in pids and int(microseconds) / 1e6 >= since_ticks / procs.TICKS:
                return f'The kernel\'s log says "{message}".'
    return ""


def counter_path(pid: int) -> str:
    """The file that counts the kills in a process's control group, in either version of them."""
    path = ""
    for line in procs.read(f"/proc/{pid}/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if "memory" in controllers.split(","):
            return _path(f"sys/fs/cgroup/memory{group}/memory.oom_control")
        if not controllers:
            path = _path(f"sys/fs/cgroup{group}/memory.events")
    return path


class OomWatch:
    """Follows the count of kills in a launch's control group, so that a process's death can be matched with one."""

    def __init__(self) -> None:
        self._pid: int | None = None
        self._counter = ""
        self._kills: int | None = None
        self._rose_at: float | None = None
        self._pids: set[int] = set()
        self._evidence: str | None = None

    def see_running(self, status: RunStatus, processes: ProcessTable) -> None:
        if status.pid and status.pid != self._pid:  # behind a wrapper, the server may be in another group
            self._pid = status.pid
            self._counter = counter_path(status.pid)
            self._kills = None
        self._pids = set(processes)
        self._count()

    def kill_evidence(self, status: RunStatus) -> str:
        """A sentence that shows a lost process was killed for lack of memory. Empty if nothing shows that."""
        if self._evidence is None:
            self._evidence = self._ask(status) if status.boot == procs.boot_id() else ""
        return self._evidence

    def _ask(self, status: RunStatus) -> str:
        pids = {status.pid or 0, *map(int, status.workers), *self._pids}
        if logged := _logged_kill(pids, status.start or 0):
            return logged
        self._count()
        if self._rose_at is not None and time.monotonic() - self._rose_at < RECENT_S:
            return "Its control group counted a kill for lack of memory at that time."
        return ""

    def _count(self) -> None:
        found = re.search(r"^oom_kill (\d+)", procs.read(self._counter), re.M) if self._counter else None
        if not found:
            return
        if self._kills is not None and int(found[1]) > self._kills:
            self._rose_at = time.monotonic()
        self._kills = int(found[1])
