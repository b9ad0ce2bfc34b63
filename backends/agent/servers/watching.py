"""Watches one server for a console: sends its log, confirms that it answers, and reports how it is serving."""

from __future__ import annotations

import os
import subprocess
import threading
import time
from typing import TYPE_CHECKING, Callable

from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.logs import files
from servedeck.backends.agent.logs.feed import LogFeed
from servedeck.backends.agent.monitoring import keeper_link
from servedeck.backends.agent.monitoring.keeper_link import Errand
from servedeck.backends.agent.server_api import client
from servedeck.backends.agent.servers.confirming import Confirmer
from servedeck.backends.agent.servers.server import TrackedServer
from servedeck.backends.agent.servers.tracker import Servers
from servedeck.backends.agent.store import parts
from servedeck.backends.protocol.alerts import Alerting, Limits
from servedeck.backends.protocol.counts import Counts
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.messages import Event, LogGrew, Polled
from servedeck.backends.protocol.operations.watching import WatchServer
from servedeck.backends.protocol.readings import URL_SERVER
from servedeck.backends.protocol.traffic import Serving

if TYPE_CHECKING:  # a server with a keeper needs none here
    from servedeck.backends.agent.monitoring.monitor import Monitor

POLL_S = 2.0
LAUNCH_READ_S = 0.08


class ServingWatch:
    """Reports how a server is serving until it is stopped. A URL uses this class; a node's server its subclass."""

    def __init__(self, server_id: str, request: WatchServer, send: Callable[[Event], None]) -> None:
        self.server_id = server_id
        self.request = request
        self.send = send
        self.stopped = threading.Event()
        self._monitor: Monitor | None = None
        self._sent: Serving | None = None
        self._looking = threading.Lock()

    def start(self) -> None:
        in_background(self._keep_looking)

    def stop(self) -> None:
        self.stopped.set()

    def look(self, errand: Errand) -> None:
        """The figures are sent before this returns, where they have changed."""
        with self._looking:
            serving = self._ask_keeper(errand) or self._look_ourselves(errand)
            if serving != self._sent:
                self._sent = serving
                self.send(Polled(self.server_id, serving))

    def _ask_keeper(self, errand: Errand) -> Serving | None:
        return None

    def _look_ourselves(self, errand: Errand) -> Serving:
        if self._monitor is None:
            self._monitor = self._new_monitor()
        else:
            self._monitor.look(is_wanted=True, is_urgent=errand != "look")
        if errand in ("benchmark_begins", "benchmark_ends"):
            self._monitor.is_benchmarked = errand == "benchmark_begins"
        return self._monitor.serving

    def _new_monitor(self) -> Monitor:
        from servedeck.backends.agent.monitoring.instruments import Instruments
        from servedeck.backends.agent.monitoring.monitor import Monitor
        from servedeck.backends.agent.monitoring.serving import LaunchTotals

        assert self.request.target.url
        instruments = Instruments(client.Endpoint.of_url(self.request.target.url))
        return Monitor(instruments, self.request.metering, Limits(), LaunchTotals(None, Counts()))

    @property
    def is_serving(self) -> bool:
        return True

    def _keep_looking(self) -> None:
        while self.is_serving and not self.stopped.is_set():
            self.look("look" if self._sent else "look_now")
            self.stopped.wait(POLL_S + 0.5 - (time.monotonic() + 0.5) % 1)  # on a full second, with the samples
        self._drop_monitor()

    def _drop_monitor(self) -> None:
        if self._monitor:
            self._monitor.instruments.close()
        self._monitor = None


class ServerWatch(ServingWatch):
    """For one of the node's own servers, also sends the log, and finds out whether one with no keeper is ready."""

    def __init__(
        self, servers: Servers, request: WatchServer, send: Callable[[Event], None], sample_now: threading.Event
    ) -> None:
        super().__init__(request.target.server, request, send)
        self.servers = servers
        self.server: TrackedServer = servers.get(request.target.server)
        self.sample_now = sample_now
        self._feed = LogFeed(self.server.engine, request.resume)
        self._confirmer = Confirmer(self.server, request.ready, request.metering, servers.gpus)
        self._confirmer.on_change = sample_now.set
        self._log_command: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        has_own_log = self.server.log_path() not in (None, self.server.command_log)
        if self.request.log_command and not has_own_log and not self.server.observed.withheld:
            self._run_log_command()
        if self.server.log_path():
            self._send_log()  # before the reply, so that the caller has it
            in_background(self._keep_sending_log)
        in_background(self._confirm_then_look)

    def stop(self) -> None:
        super().stop()
        if self._log_command:
            self._log_command.terminate()

    def _run_log_command(self) -> None:
        from servedeck.backends.agent.launchers.resolving import unmasked_command

        records = self.servers.records
        command = unmasked_command(records, records.numbers(), "log_command", self.request.log_command)
        output, path = files.unnamed_file()
        try:
            self._log_command = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        except OSError as error:
            os.close(output)
            raise AgentError(f"log_command: {error.strerror}") from None
        self.server.command_log = path

    def _send_log(self) -> bool:
        """Returns whether it has grown."""
        pieces = self._feed.read(self.server.log_file())
        if not (pieces and self._feed.follower):
            return False
        if not self.server.status.ready_at:
            self._confirmer.read("".join(piece.text for piece in pieces))
        self.send(LogGrew(self.server_id, pieces, self._feed.follower.position))
        return True

    def _keep_sending_log(self) -> None:
        while not self.stopped.wait(LAUNCH_READ_S if self.server.is_launching else 1 - time.monotonic() % 1):
            if self._send_log() and self.server.is_launching:
                self.sample_now.set()  # so that the phase and the progress bars keep up with the log
        self._feed.close()

    def _confirm_then_look(self) -> None:
        was_launching = self.server.is_launching
        for pause in self._confirmer.attempts():
            if self.stopped.wait(pause):
                return
        if was_launching and self.server.alive and not self.server.observed.has_keeper:
            in_background(self.servers.facts, self.server)
        self._keep_looking()

    @property
    def is_serving(self) -> bool:
        return self.server.alive and bool(self.server.data.status().ready_at)

    def _ask_keeper(self, errand: Errand) -> Serving | None:
        serving = keeper_link.ask(self.servers.records, self.server.run, errand)
        if serving:
            self._drop_monitor()
        return serving

    def _new_monitor(self) -> Monitor:
        from servedeck.backends.agent.monitoring.instruments import NodeInstruments
        from servedeck.backends.agent.monitoring.monitor import Monitor
        from servedeck.backends.agent.monitoring.serving import LaunchTotals

        server = self.server
        began = server.status.launched if server.record.adopted else server.status.ready_at
        launch = LaunchTotals(time.time() - (began or server.record.started), server.data.own_traffic())
        limits = (server.data.read(parts.ALERTING) or Alerting()).limits
        return Monitor(NodeInstruments(server, self.servers.gpus), self.request.metering, limits, launch)


def watch_for(
    servers: Servers, request: WatchServer, send: Callable[[Event], None], sample_now: threading.Event
) -> ServingWatch:
    if request.target.url:
        return ServingWatch(URL_SERVER, request, send)
    return ServerWatch(servers, request, send, sample_now)
