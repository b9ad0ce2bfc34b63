"""Finds engine servers among a node's processes, and what can be known about each from outside."""

from __future__ import annotations

import os
import re
import stat
import time
from dataclasses import dataclass, field, replace
from typing import Callable, Container

from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.processes.procs import SCOPE_VARIABLE
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.launchers import FoundLaunch, Instance, LauncherSettings, Network
from servedeck.backends.protocol.records import RunStatus

YOUNG_S = 8
"""A new process may still exec into a server, so its command line is read again for this long."""
RESCAN_S = 30
FIRST_PICKED_PORT = 32768
NodePath = Callable[[str], str]
FIRST_KEY = "accepted-key#1"
"""The name that `keys_in` gives to the first key that a server accepts."""


@dataclass(frozen=True)
class Access:
    """What a request to a server needs besides its address."""

    key: str = field(repr=False)
    prefix: str


@dataclass(frozen=True)
class Found:
    """An engine's process, with what its owner knows of it."""

    argv: list[str]
    env: dict[str, str] | None = field(default=None, repr=False)
    cwd: str = ""
    supervisor: str | None = None
    settings: LauncherSettings | None = None
    launch: FoundLaunch | None = None
    instance: Instance | None = None
    network: Network | None = None
    restarts: int = 0

    @classmethod
    def of_process(cls, pid: int) -> Found:
        return cls(procs.argv(pid), procs.environ(pid), procs.link(f"/proc/{pid}/cwd"))

    def node_port(self, inner_port: int) -> int:
        return self.network.node_port(inner_port) if self.network else inner_port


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


def paths_of(pid: int | None) -> NodePath:
    """Leads from a path as a process has it, in whichever folder and container, to the same file."""
    return lambda path: f"/proc/{pid}/root{path}" if path.startswith("/") else f"/proc/{pid}/cwd/{path}"


def _read(node_path: NodePath, path: str) -> str:
    """Another user's /proc is closed, but their file may not be."""
    return procs.read(node_path(path)) or (procs.read(path) if path.startswith("/") else "")


def _configured(node_path: NodePath, argv: list[str], name: str) -> str | None:
    """A flag's value from the command line, else from the engine's YAML file."""
    value = option(argv, name)
    config = option(argv, "config")
    if value is None and config:
        text = _read(node_path, config)
        entry = re.search(rf"""^{name.replace("-", "[-_]")}:\s*['"]?([^\s'"]+)""", text, re.MULTILINE)
        value = entry[1] if entry else None
    return value


def named_port(pid: int | None, found: Found, engine: EngineTraits) -> int | None:
    typed = _configured(paths_of(pid), found.argv, "port") or (found.env or {}).get(engine.port_variable, "")
    return int(typed) or None if typed.isdigit() else None


def listening_port(pid: int, usual: int, engine: EngineTraits) -> int | None:
    """Of the process's own socket. An engine with workers also listens for those, on ports that the kernel picks."""
    handles = procs.handles_of([pid])
    ports = sorted(listener.port for listener in procs.listeners(pid) if listener.link in handles)
    if usual in ports:
        return usual
    ports.sort(key=lambda port: port < usual)  # a router has its metrics on a port below its own
    has_chosen_any = option(procs.argv(pid), "port") == "0"
    return next((port for port in ports if port < FIRST_PICKED_PORT or has_chosen_any or not engine.worker), None)


def port_of(pid: int | None, found: Found, engine: EngineTraits) -> int:
    """The one that it listens on, or will."""
    return named_port(pid, found, engine) or (pid and listening_port(pid, engine.port, engine)) or engine.port


def with_listening_port(status: RunStatus, port: int, engine: EngineTraits) -> RunStatus:
    """For a server whose command line names no port. `port` is what it has been taken to have."""
    own = listening_port(status.pid, status.inner_port or port, engine) if status.pid else None
    if own is None:
        return status
    if status.network:
        return replace(status, inner_port=own, port=status.network.node_port(own))
    return status if own == port else replace(status, port=own)


def keys_in(argv: list[str], env: dict[str, str], node_path: NodePath, engine: EngineTraits) -> dict[str, str]:
    """Each key that a server accepts, however it was given, as an `accepted-key`."""
    separator = engine.key_separator
    given = separator.join(options(argv, "api-key")) if separator else _configured(node_path, argv, "api-key")
    given = given or env.get(engine.key_variable, "")
    key_file = option(argv, "api-key-file")
    rows = _read(node_path, key_file).splitlines() if key_file else []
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
