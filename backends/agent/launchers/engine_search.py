"""Finds the engine's own process of a launch, behind a wrapper or under a supervisor."""

from __future__ import annotations

from dataclasses import dataclass

from servedeck.backends.agent.launchers.finding.containers import seen_from_inside
from servedeck.backends.agent.launchers.kinds.base import Started
from servedeck.backends.agent.processes import discovery, ports, procs
from servedeck.backends.agent.processes.discovery import Found
from servedeck.backends.agent.processes.procs import Process, ProcessTable
from servedeck.backends.protocol.engines import EngineTraits, is_title
from servedeck.backends.protocol.operations.launching import LaunchOrder


@dataclass(frozen=True)
class EngineProcess:
    """The engine's own process, once it has been found."""

    process: Process
    found: Found
    port: int
    """The port that it listens on, inside its container if it has one."""
    names_its_port: bool


class EngineSearch:
    """The search for one launch's engine. It runs several times a second, so it caches what it learns."""

    def __init__(self, order: LaunchOrder, engine: EngineTraits, started: Started, since_ticks: int) -> None:
        self.order = order
        self.engine = engine
        self.started = started
        self.since_ticks = since_ticks
        self.is_out_of_sight = False
        """True once the log says that the server is ready, and a search that began after that has found nothing."""
        self._forget()

    def _forget(self) -> None:
        self._finder = discovery.Finder({self.order.record.engine: self.engine})
        self._candidates: dict[int, Found] = {}

    def find(self, own: ProcessTable, node_port: int, is_logged_ready: bool) -> EngineProcess | None:
        """`own` are the processes that are proved to be the run's."""
        if is_logged_ready and not self.is_out_of_sight:
            self._forget()  # a wrapper may have become the engine late, or its container engine failed to answer
        for process in filter(None, map(procs.process, self._finder.scan(own))):
            if engine_process := self._as_engine(process, process.pid in own, node_port):
                return engine_process
        self.is_out_of_sight = is_logged_ready
        return None

    def _as_engine(self, process: Process, is_ours: bool, node_port: int) -> EngineProcess | None:
        if is_title(procs.argv(process.pid)):  # our record knows its flags and its port, and it no longer does
            return None
        # An older process with the same port number is another container's.
        if not (is_ours or (self.started.is_supervised and process.start >= self.since_ticks)):
            return None
        if process.pid not in self._candidates:
            self._candidates[process.pid] = seen_from_inside(process.pid)
        found = self._candidates[process.pid]
        named = ports.named_port(process.pid, found, self.engine)
        port = named or self.order.unnamed_port or self.engine.port
        its_container = found.network.container if found.network else ""
        is_in_right_place = self.started.container in ("", its_container)
        if is_ours or (found.node_port(port) == node_port and is_in_right_place):
            return EngineProcess(process, found, port, names_its_port=named is not None)
        return None
