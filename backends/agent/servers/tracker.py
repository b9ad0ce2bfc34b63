"""The node's servers: the runs that are listed, and the engines that are found running."""

from __future__ import annotations

import math
import threading
import time
from dataclasses import replace

from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.processes import discovery, ownership, ports, procs, supervisors
from servedeck.backends.agent.processes.discovery import Found
from servedeck.backends.agent.servers import adopting
from servedeck.backends.agent.servers.run_data import RunData
from servedeck.backends.agent.servers.server import TrackedServer
from servedeck.backends.agent.store import parts
from servedeck.backends.agent.store.listing import Listing
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.facts import Facts
from servedeck.backends.protocol.readings import ServerReading, server_id
from servedeck.backends.protocol.records import ProcessId


def _mark_successors(servers: dict[str, TrackedServer]) -> None:
    newest_first = sorted(servers.values(), key=lambda server: -server.record.started)
    taken = set()
    for server in newest_first:
        if server.record.launcher and (instance := server.data.status().instance):
            key = (instance.id, server.record.launcher.scope)
            server.has_successor = key in taken
            taken.add(key)


def _is_awaited(port: int, engine_processes: dict[int, str], servers: dict[str, TrackedServer]) -> bool:
    """Whether a keeper is still looking for its supervised launch's process on this port. That must not be adopted."""
    launching = [server for server in servers.values() if server.alive and server.record.owner.is_supervisor]
    return any(server.port == port and server.status.pid not in engine_processes for server in launching)


def _has_instance_of(server: TrackedServer, found: Found) -> bool:
    instance = server.status.instance
    return bool(instance and found.instance and instance.id == found.instance.id and not server.has_successor)


def _is_repeated_by(server: TrackedServer, found: Found) -> bool:
    recorded = (server.data.read(parts.PROCESS) or server.record).argv[1:]
    return _has_instance_of(server, found) and recorded == masking.split_argv(found.argv)[0][-len(recorded) :]


def _run_being_retried(found: Found, servers: dict[str, TrackedServer]) -> TrackedServer | None:
    """The listed run that its owner is trying again with this process."""
    for server in servers.values():
        stop = server.observed.stop
        is_its_try = _is_repeated_by(server, found) or server.is_retried or server.alive
        if _has_instance_of(server, found) and is_its_try and not (stop and stop.done):
            return server
    return None


class Servers:
    """Tracks each server from one refresh to the next. The agent has one of these, and so has each keeper."""

    def __init__(self, engines: dict[str, EngineTraits], records: Records, gpus: Gpus, readonly: bool) -> None:
        self.engines = engines
        self.records = records
        self.gpus = gpus
        self.readonly = readonly
        self.listing = Listing(records, readonly)
        self.current: dict[str, TrackedServer] = {}
        self.followed: set[int] = set()
        """Runs that are tracked even when others take their place."""
        self.lock = threading.RLock()
        self._finder = discovery.Finder(engines)
        self._examined: dict[ProcessId, Found] = {}
        self._loops_sought_at = -math.inf

    def refresh(self) -> dict[str, TrackedServer]:
        with self.lock:
            engine_processes = self._finder.scan()
            servers = self._listed()
            table = procs.table() if self._needs_whole_table(servers) else None
            _mark_successors(servers)
            for server in servers.values():
                if self._finder.new_pids:
                    server.forget_endpoint()
                server.observe(table)
            self._examined = {key: found for key, found in self._examined.items() if key[0] in engine_processes}
            for pid in engine_processes:
                if not any(pid in server.processes for server in servers.values()):
                    self._adopt_process(pid, engine_processes, servers)
            if not engine_processes and not any(server.present for server in servers.values()):
                self._look_for_crash_loops(servers)
            for key in self.current.keys() - servers.keys():
                self.current[key].close()
            self.current = servers
            return servers

    def _needs_whole_table(self, servers: dict[str, TrackedServer]) -> bool:
        """On a large node, reading every process costs far more than the rest of a refresh."""
        if not servers.keys() <= self.current.keys():
            return True
        if not (servers and self._finder.changed):
            return False
        new_processes = procs.table_of(self._finder.new_pids)
        return any(server.may_own_any(new_processes) for server in servers.values())

    def readings(self) -> list[ServerReading]:
        with self.lock:
            return [server.reading() for server in self.refresh().values()]

    def get(self, key: str) -> TrackedServer:
        server = self.current.get(key) or self.refresh().get(key)
        if server is None:
            raise AgentError("That server is no longer there.")
        return server

    def close(self) -> None:
        for server in self.current.values():
            server.close()
        self.current = {}

    def _listed(self) -> dict[str, TrackedServer]:
        servers = {key: server for key, server in self.current.items() if server.run is None}
        latest = self.listing.latest()
        for run in sorted({*self.listing.shown(latest), *self.followed}, reverse=True):
            server = self.current.get(server_id(run)) or self.track(run)
            if server:
                server.replaced = run not in latest
                servers[server.id] = server
        return servers

    def track(self, run: int) -> TrackedServer | None:
        record = self.records.launch(run)
        if record is None or record.engine not in self.engines:
            return None
        data = RunData(self.records, replace(record, run=run), self.readonly)
        if record.supervisor and data.writable and self._has_found_owner(data):
            data = RunData(self.records, self.records.launch(run) or data.record, self.readonly)
        return TrackedServer(server_id(run), data, self.engines[record.engine], self.gpus)

    def _has_found_owner(self, data: RunData) -> bool:
        """Tries again to identify a run's owner, which may have been unreachable or closed to this user before."""
        status = data.status()
        process = procs.process(status.pid) if status.pid and ownership.is_engine_running(status) else None
        if process is None:
            return False
        engine = self.engines[data.record.engine]
        found = adopting.examine(self.records, process.pid, engine, list(self._finder.scan()))
        if found.settings:
            adopting.add_owner(data, found, process, engine)
        return found.settings is not None

    def _adopt_process(self, pid: int, engine_processes: dict[int, str], servers: dict[str, TrackedServer]) -> None:
        """Handles an engine's process that belongs to no listed server: it gets a run, or joins a crash loop's."""
        process = procs.process(pid)
        if process is None or not process.alive:
            return
        engine_name = engine_processes[pid]
        engine = self.engines[engine_name]
        key = (pid, process.start)
        found = self._examined.get(key) or adopting.examine(self.records, pid, engine, list(engine_processes))
        self._examined[key] = found
        # An exiting process loses its command line and its variables, and so the signs of its owner, before it is dead.
        was_examined_whole = found.argv and procs.argv(pid) and procs.is_running(*key)
        if not was_examined_whole or adopting.is_being_launched(self.records, found):
            return
        if _is_awaited(found.node_port(ports.port_of(pid, found, engine)), engine_processes, servers):
            return
        if found.restarts:
            from servedeck.backends.agent.servers import retries

            if not retries.has_come_up(process, found, engine):
                failed = _run_being_retried(found, servers) or self._adopt_failure(found, engine_name, servers)
                table = procs.table()
                failed.retry_processes = {one: table[one] for one in procs.descendants([pid], table)}
                failed.observe(None)
                return
        repeats = next((server.record for server in servers.values() if _is_repeated_by(server, found)), None)
        data = adopting.adopt(self.records, found, process, engine_name, engine, self.readonly, repeats)
        self._add(data, str(pid), servers)

    def _add(self, data: RunData, name: str, servers: dict[str, TrackedServer]) -> TrackedServer:
        key = server_id(data.run) if data.run else f"pid-{name}"
        servers[key] = server = TrackedServer(key, data, self.engines[data.record.engine], self.gpus)
        _mark_successors(servers)
        server.observe(procs.table())
        return server

    def _adopt_failure(self, found: Found, engine_name: str, servers: dict[str, TrackedServer]) -> TrackedServer:
        from servedeck.backends.agent.servers import retries

        assert found.instance
        engine = self.engines[engine_name]
        data, log = retries.adopt_first_failure(self.records, found, engine_name, engine, self.readonly)
        server = self._add(data, found.instance.id[:12], servers)
        server.command_log = log
        return server

    def _look_for_crash_loops(self, servers: dict[str, TrackedServer]) -> None:
        """Asking the owners costs more than reading /proc, so it is done only where no server is to be seen."""
        if time.monotonic() - self._loops_sought_at < discovery.RESCAN_S or not supervisors.may_restart_servers():
            return
        from servedeck.backends.agent.launchers.finding import owners

        self._loops_sought_at = time.monotonic()
        for engine_name, found in owners.between_restarts(self.engines, self.records):
            if not _run_being_retried(found, servers):
                self._adopt_failure(found, engine_name, servers)

    def facts(self, server: TrackedServer) -> Facts | None:
        """A run's code, model and hardware, read from its process the first time that they are asked for."""
        from servedeck.backends.agent.installs import facts

        stored = server.data.read(parts.FACTS)
        if stored or not server.alive or not server.status.pid:
            return stored
        found = facts.of_server(server.status, server.engine, self.gpus)
        if server.run and server.data.writable:
            self.records.try_write(server.run, parts.FACTS, found)
        return found
