"""Finds engine servers among a node's processes, and what can be known about each from outside."""

from __future__ import annotations

import os
import re
import stat
import time
from dataclasses import dataclass, field
from typing import Container

from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.processes.procs import SCOPE_VARIABLE
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.records import CONTAINER_RUNTIME

YOUNG_S = 8
"""A new process may still exec into a server, so its command line is read again for this long."""
RESCAN_S = 30
SUPERVISING_PROGRAMS = {
    "containerd-shim": CONTAINER_RUNTIME,
    "conmon": CONTAINER_RUNTIME,
    "slurmstepd": "Slurm",
    "supervisord": "supervisord",
    "runsv": "runit",
}
LOGIN_UNITS = re.compile(r"(sshd?|crond?|user@\d+|[\w-]*getty|tailscaled|[\w-]*terminal[\w-]*)(@.*)?\.service")
FIRST_KEY = "accepted-key#1"
"""The name that `keys_in` gives to the first key that a server accepts."""


@dataclass(frozen=True)
class Access:
    """What a request to a server needs besides its address."""

    key: str = field(repr=False)
    prefix: str


class Finder:
    """Knows which of the node's processes are engines, reading as few command lines as it can."""

    def __init__(self, engines: dict[str, EngineTraits]) -> None:
        self.patterns = {name: re.compile(engine.process) for name, engine in engines.items()}
        self._known: dict[int, tuple[float, str | None]] = {}
        self.scanned_at = time.monotonic()
        self.changed = True

    def _engine_of(self, pid: int) -> str | None:
        line = procs.read(f"/proc/{pid}/cmdline")
        engine = next((name for name, pattern in self.patterns.items() if pattern.match(line)), None)
        if engine and (procs.environ(pid) or {}).get(SCOPE_VARIABLE, "") != os.environ.get(SCOPE_VARIABLE, ""):
            return None
        return engine

    def scan(self, suspects: Container[int] = ()) -> dict[int, str]:
        """Each server's top process, with its engine. `suspects` may become one at any age."""
        now = time.monotonic()
        everything = now - self.scanned_at > RESCAN_S
        if everything:
            self.scanned_at = now
        current = {}
        for pid in procs.pids():
            first_seen, engine = self._known.get(pid, (now, None))
            if everything or pid in suspects or now - first_seen < YOUNG_S:
                engine = self._engine_of(pid)
            current[pid] = (first_seen, engine)
        self.changed = current != self._known
        self._known = current
        found = {pid: engine for pid, (_, engine) in current.items() if engine}
        if len(found) < 2:
            return found
        return {pid: engine for pid, engine in found.items() if not any(a.pid in found for a in procs.ancestors(pid))}


def options(argv: list[str], name: str) -> list[str]:
    """A flag's values on a command line, one for each time that it stands there."""
    values = []
    for word, following in zip(argv, [*argv[1:], ""]):
        flag, equals, attached = word.partition("=")
        if flag.startswith("--") and masking.full_flag(flag[2:]).replace("_", "-") == name:
            values.append(attached if equals else following)
    return values


def option(argv: list[str], name: str) -> str | None:
    return next(reversed(options(argv, name)), None)


def _configured(cwd: str, argv: list[str], name: str) -> str | None:
    """A flag's value from the command line, else from the engine's YAML file."""
    value = option(argv, name)
    config = option(argv, "config")
    if value is None and config:
        text = procs.read(os.path.join(cwd, config))
        entry = re.search(rf"""^{name.replace("-", "[-_]")}:\s*['"]?([^\s'"]+)""", text, re.MULTILINE)
        value = entry[1] if entry else None
    return value


def port_of(pid: int, engine: EngineTraits) -> int:
    configured = _configured(f"/proc/{pid}/cwd", procs.argv(pid), "port")
    typed = configured or (procs.environ(pid) or {}).get(engine.port_variable, "")
    return int(typed) if typed.isdigit() else engine.port


def keys_of(pid: int, engine: EngineTraits) -> dict[str, str]:
    return keys_in(procs.argv(pid), procs.environ(pid) or {}, f"/proc/{pid}/cwd", engine)


def keys_in(argv: list[str], env: dict[str, str], cwd: str, engine: EngineTraits) -> dict[str, str]:
    """Each key that a server accepts, however it was given, as an `accepted-key`."""
    separator = engine.key_separator
    given = separator.join(options(argv, "api-key")) if separator else _configured(cwd, argv, "api-key")
    given = given or env.get(engine.key_variable, "")
    key_file = option(argv, "api-key-file")
    rows = procs.read(os.path.join(cwd, key_file)).splitlines() if key_file else []
    keys = [*(given.split(separator) if separator else [given]), *(row for row in rows if not row.startswith("#"))]
    accepted = {f"accepted-key#{n}": key for n, key in enumerate(filter(None, map(str.strip, keys)), 1)}
    return {**accepted, **({"api-key": given} if given else {})}


def access(pid: int, engine: EngineTraits, secrets: dict[str, str]) -> Access:
    prefix = option(procs.argv(pid), engine.prefix_flag) if engine.prefix_flag else None
    return Access(secrets.get(FIRST_KEY) or secrets.get("api-key", ""), prefix or "")


def _regular_file(pid: int, fd: int) -> str | None:
    handle = f"/proc/{pid}/fd/{fd}"
    try:
        status = os.stat(handle)
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    path = procs.link(handle)
    # A deleted file, or one inside a container, can still be read through the process.
    return path if os.path.exists(path) and os.path.samestat(status, os.stat(path)) else handle


def log_of(pid: int, hops: int = 3) -> str | None:
    """The file that a process writes to, directly or through `tee` at the end of a pipeline."""
    direct = _regular_file(pid, 2) or _regular_file(pid, 1)
    pipes = {target for target in (procs.link(f"/proc/{pid}/fd/{fd}") for fd in (1, 2)) if target.startswith("pipe:")}
    if direct or not pipes or not hops:
        return direct
    for reader in procs.pids():
        if procs.link(f"/proc/{reader}/fd/0") in pipes:
            copies = sorted(fd for fd in procs.open_files(reader) if fd > 2) if procs.title(reader) == "tee" else []
            found = next(filter(None, (_regular_file(reader, fd) for fd in copies)), None) or log_of(reader, hops - 1)
            if found:
                return found
    return None


def supervisor_in_cgroup(cgroup: str) -> str | None:
    if re.search(r"docker[-/]|kubepods|libpod-|cri-containerd|crio-", cgroup):
        return CONTAINER_RUNTIME
    if "slurm" in cgroup:
        return "Slurm"
    units = [row.rsplit("/", 1)[-1] for row in cgroup.splitlines() if row.endswith(".service")]
    return next((f"systemd ({unit})" for unit in units if not LOGIN_UNITS.fullmatch(unit)), None)


def supervisor_of(pid: int) -> str | None:
    """Who owns a process, unless the agent itself runs under the same owner."""
    if pid == 1:
        return CONTAINER_RUNTIME
    ours = {ancestor.pid for ancestor in procs.ancestors(os.getpid())}
    for ancestor in procs.ancestors(pid):
        if ancestor.pid not in ours and ancestor.name in SUPERVISING_PROGRAMS:
            return SUPERVISING_PROGRAMS[ancestor.name]
    cgroup = procs.read(f"/proc/{pid}/cgroup")
    return supervisor_in_cgroup(cgroup) if cgroup != procs.read("/proc/self/cgroup") else None
