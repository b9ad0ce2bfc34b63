"""The keeper that `watch` gives to a server that has none. It only records and alerts, and never signals a server."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from dataclasses import dataclass, replace

from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.boot import Bundle
from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.logs.feed import LogFeed
from servedeck.backends.agent.monitoring import keeper_link
from servedeck.backends.agent.monitoring.monitor import LOOK_S
from servedeck.backends.agent.monitoring.recording import Recording
from servedeck.backends.agent.servers.confirming import Confirmer
from servedeck.backends.agent.servers.server import TrackedServer
from servedeck.backends.agent.servers.tracker import Servers
from servedeck.backends.agent.store import parts
from servedeck.backends.agent.store.records import Records
from servedeck.backends.engines.reading.registry import meter_for, reader_for
from servedeck.backends.protocol import wire
from servedeck.backends.protocol.engines import Metering, ReadyCheck
from servedeck.backends.protocol.messages import AgentSettings

SUCCESSOR_S = 600
"""How long a supervisor may take to start the server again."""
WATCHING = b"watching\n"
"""The line by which the keeper tells the agent that it has begun."""


@dataclass(frozen=True)
class WatchJob:
    """All that this keeper is told."""

    settings: AgentSettings
    run: int
    ready: ReadyCheck
    metering: Metering


class WatchKeeper:
    """Follows a server until it ends. One that a supervisor starts again is followed on in its next run."""

    def __init__(self, job: WatchJob, gpus: Gpus) -> None:
        self.job = job
        self.records = Records(job.settings.state_dir)
        self.gpus = gpus
        self.stopped = threading.Event()

    def _servers(self) -> Servers:
        return Servers(self.job.settings.engines, self.records, self.gpus, readonly=False)

    def run(self) -> None:
        in_background(self.gpus.keep_sampling)
        self.gpus.wait_for_readings(2)
        server = self._servers().track(self.job.run)
        if server and self._follow(server):
            self.follow_successors(server)

    def follow_successors(self, ended: TrackedServer) -> None:
        server = self._successor(ended)
        while server and self._follow(server):
            server = self._successor(server)

    def _follow(self, server: TrackedServer) -> bool:
        """Returns whether it has ended while it was watched."""
        recording = Recording(server, self.gpus, self.job.metering, is_watch=True)
        with self.records.numbering():
            if keeper_link.keeper_of(self.records, recording.run):  # another operator was quicker
                return False
            self.records.write(recording.run, parts.RECORDING, recording.keeper)
        recording.step()
        if server.status.ready_at:
            recording.begin()
        else:
            in_background(self._confirm, server)
        with contextlib.suppress(OSError):
            os.write(1, WATCHING)
        while server.alive and not self.stopped.wait(LOOK_S):
            recording.step()
            if server.alive and server.status.ready_at and not recording.has_begun:
                recording.begin()
        recording.finish()
        if server.alive:
            self.records.try_write(recording.run, parts.RECORDING, replace(recording.keeper, has_left=True))
        if not self.stopped.is_set():
            recording.wait_for_disk()
        return not server.alive

    def _confirm(self, server: TrackedServer) -> None:
        confirmer = Confirmer(server, self.job.ready, self.job.metering, self.gpus)
        with contextlib.closing(LogFeed(server.engine)) as feed:
            for pause in confirmer.attempts():
                confirmer.read("".join(piece.text for piece in feed.read(server.log_file())))
                if self.stopped.wait(pause):
                    return

    def _successor(self, ended: TrackedServer) -> TrackedServer | None:
        if ended.run is None or ended.observed.stop or not ended.record.owner.is_supervisor:
            return None
        alerting = self.records.read(ended.run, parts.ALERTING)
        deadline = time.monotonic() + SUCCESSOR_S
        with contextlib.closing(self._servers()) as servers:
            while time.monotonic() < deadline and not self.stopped.wait(LOOK_S):
                if self.records.read(ended.run, parts.STOP):
                    return None
                for server in servers.refresh().values():
                    if server.run and server.alive and server.port == ended.port:
                        if not server.record.adopted or server.record.engine != ended.record.engine:
                            return None
                        if alerting:
                            self.records.try_write(server.run, parts.ALERTING, alerting)
                        return server
        return None


def main(bundle: Bundle, line: bytes) -> None:
    job = wire.from_line(WatchJob, line)
    assert job
    if os.fork():  # leave the agent's process tree
        os._exit(0)
    keeper = WatchKeeper(job, Gpus(on_demand=True))
    record = keeper.records.launch(job.run)
    assert record
    reader_for(record.engine)  # now, so that an upgrade of servedeck cannot reach it half way
    meter_for(job.metering)
    signal.signal(signal.SIGTERM, lambda *_: keeper.stopped.set())
    keeper.run()
