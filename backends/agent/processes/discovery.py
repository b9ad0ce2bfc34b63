"""Finds engine servers among a node's processes."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass, field
from typing import Container

from servedeck.backends.agent.processes import procs
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.launchers import FoundLaunch, Instance, LauncherSettings, Network

YOUNG_S = 8
"""A new process may still exec into a server, so its command line is read again for this long."""
RESCAN_S = 30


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
        self.new_pids: set[int] = set()
        """The processes that the last scan saw for the first time."""

    def _engine_of(self, pid: int) -> str | None:
        line = procs.read(f"/proc/{pid}/cmdline")
        engine = next((name for name, pattern in self.patterns.items() if pattern.match(line)), None)
        if engine and not procs.is_in_scope(procs.environ(pid) or {}):
            return None
        return engine

    def scan(self, suspects: Container[int] = ()) -> dict[int, str]:
        """Maps each server's top process to its engine. `suspects` are read again however old they are."""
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
        self.new_pids = current.keys() - self._known.keys()
        self._known = current
        found = {pid: engine for pid, (_, engine) in current.items() if engine}
        if len(found) < 2:
            return found
        return {pid: engine for pid, engine in found.items() if not any(a.pid in found for a in procs.ancestors(pid))}
