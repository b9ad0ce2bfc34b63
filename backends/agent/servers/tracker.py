"""The node's servers: the runs that are listed, and the engines that are found running."""

from __future__ import annotations

import threading
from dataclasses import replace

from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.processes import discovery, procs
from servedeck.backends.agent.servers.adopting import adopt
from servedeck.backends.agent.servers.run_data import RunData
from servedeck.backends.agent.servers.server import TrackedServer
from servedeck.backends.agent.store import parts
from servedeck.backends.agent.store.listing import Listing
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.facts import Facts
from servedeck.backends.protocol.readings import ServerReading, server_id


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

    def refresh(self) -> dict[str, TrackedServer]:
        with self.lock:
            engine_processes = self._finder.scan()
            servers = self._listed()
            has_news = self._finder.changed or not servers.keys() <= self.current.keys()
            table = procs.table() if has_news else None
            for server in servers.values():
                server.observe(table)
            for pid, engine_name in engine_processes.items():
                if not self._is_accounted_for(pid, engine_processes, servers):
                    servers.update(self._adopt(pid, engine_name))
            for key in self.current.keys() - servers.keys():
                self.current[key].close()
            self.current = servers
            return servers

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
        return TrackedServer(server_id(run), data, self.engines[record.engine], self.gpus)

    def _is_accounted_for(self, pid: int, engine_processes: dict[int, str], servers: dict[str, TrackedServer]) -> bool:
        if any(pid in server.processes for server in servers.values()):
            return True
        # The keeper of a supervised launch is looking for its process, and knows it by the port.
        port = discovery.port_of(pid, self.engines[engine_processes[pid]])
        supervised = [server for server in servers.values() if server.alive and server.record.stop_command]
        return any(server.port == port and server.status.pid not in engine_processes for server in supervised)

    def _adopt(self, pid: int, engine_name: str) -> dict[str, TrackedServer]:
        engine = self.engines[engine_name]
        data = adopt(self.records, pid, engine_name, engine, self.readonly)
        if data is None:
            return {}
        server = TrackedServer(server_id(data.run) if data.run else f"pid-{pid}", data, engine, self.gpus)
        server.observe(procs.table())
        return {server.id: server}

    def facts(self, server: TrackedServer) -> Facts | None:
        """A run's code, model and hardware, read from its process the first time that they are asked for."""
        from servedeck.backends.agent.installs import facts

        stored = server.data.read(parts.FACTS)
        if stored or not server.alive or not server.status.pid:
            return stored
        found = facts.of_process(server.status.pid, server.engine, self.gpus)
        if server.run and server.data.writable:
            self.records.try_write(server.run, parts.FACTS, found)
        return found
