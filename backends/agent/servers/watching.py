"""Watches one server for a console: sends its log, confirms that it answers, and polls its counters."""

from __future__ import annotations

import os
import subprocess
import threading
import time
from dataclasses import replace
from typing import Callable

from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.logs.feed import LogFeed
from servedeck.backends.agent.server_api import client
from servedeck.backends.agent.server_api.polling import Poller
from servedeck.backends.agent.server_api.readiness import Answer, Readiness
from servedeck.backends.agent.servers.server import TrackedServer
from servedeck.backends.agent.servers.tracker import Servers
from servedeck.backends.protocol.engines import Poll
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.messages import Event, LogGrew, Polled
from servedeck.backends.protocol.operations.watching import WatchServer
from servedeck.backends.protocol.readings import URL_SERVER
from servedeck.backends.protocol.records import RunStatus

# Every poll writes a line to the server's log, so an idle server is polled seldom and its log wakes us instead.
BUSY_POLL_S = 2.0
NO_LOG_POLL_S = 5.0
IDLE_POLL_S = 60.0
LAUNCH_READ_S = 0.08
LONGEST_CONFIRM_PAUSE_S = 30


class CounterWatch:
    """Polls a server's counters until it is stopped."""

    def __init__(self, server_id: str, request: WatchServer, send: Callable[[Event], None]) -> None:
        self.server_id = server_id
        self.request = request
        self.send = send
        self.stopped = threading.Event()
        self.traffic_logged = threading.Event()

    def start(self) -> None:
        in_background(self._keep_polling)

    def stop(self) -> None:
        self.stopped.set()
        self.traffic_logged.set()

    def _is_alive(self) -> bool:
        return True

    def _idle_pause(self) -> float:
        return NO_LOG_POLL_S

    def _poll(self, poller: Poller) -> Poll | None:
        assert self.request.target.url
        return poller.poll(client.Endpoint.of_url(self.request.target.url))

    def _keep_polling(self) -> None:
        poller = Poller(self.request.routes)
        was_busy = False
        while poller.routes and self._is_alive() and not self.stopped.is_set():
            self.traffic_logged.clear()
            is_busy = False
            try:
                poll = self._poll(poller)
                is_busy = bool(poll and poll.busy)
                self.send(Polled(self.server_id, time.monotonic(), poll))
            except AgentError as error:
                self.send(Polled(self.server_id, time.monotonic(), error=str(error)))
            self.stopped.wait(BUSY_POLL_S - time.monotonic() % 1)
            if not (is_busy or was_busy):
                self.traffic_logged.wait(self._idle_pause() - BUSY_POLL_S)
            was_busy = is_busy


class ServerWatch(CounterWatch):
    """For one of the node's own servers, also sends the log, and finds out whether one with no keeper is ready."""

    def __init__(
        self, servers: Servers, request: WatchServer, send: Callable[[Event], None], sample_now: threading.Event
    ) -> None:
        super().__init__(request.target.server, request, send)
        self.servers = servers
        self.server: TrackedServer = servers.get(request.target.server)
        self.sample_now = sample_now
        self._feed = LogFeed(self.server.engine, request.resume)
        self._readiness = Readiness(request.ready, self.server.engine)
        self._log_command: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        has_own_log = self.server.log_path() not in (None, self.server.command_log)
        if self.request.log_command and not has_own_log and not self.server.observed.withheld:
            self._run_log_command()
        if self.server.log_path():
            self._send_log()  # before the reply, so that the caller has it
            in_background(self._keep_sending_log)
        in_background(self._confirm_then_poll)

    def stop(self) -> None:
        super().stop()
        if self._log_command:
            self._log_command.terminate()

    def _run_log_command(self) -> None:
        import tempfile

        from servedeck.backends.agent.launchers.resolving import whole_command

        records = self.servers.records
        command = whole_command(records, records.numbers(), "log_command", self.request.log_command)
        with tempfile.TemporaryFile() as output:
            try:
                self._log_command = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            except OSError as error:
                raise AgentError(f"log_command: {error.strerror}") from None
            self.server.command_log = f"/proc/{os.getpid()}/fd/{os.dup(output.fileno())}"

    def _send_log(self) -> bool:
        """Returns whether it has grown."""
        pieces = self._feed.read(self.server.log_file())
        if not (pieces and self._feed.follower):
            return False
        text = "".join(piece.text for piece in pieces)
        if any(marker in text for marker in self.server.engine.traffic_markers):
            self.traffic_logged.set()
        if not self.server.status.ready_at:
            self._readiness.read(text)
        self.send(LogGrew(self.server_id, pieces, self._feed.follower.position))
        return True

    def _keep_sending_log(self) -> None:
        while not self.stopped.wait(LAUNCH_READ_S if self.server.is_launching else 1 - time.monotonic() % 1):
            if self._send_log() and self.server.is_launching:
                self.sample_now.set()  # so that the phase and the progress bars keep up with the log
        self._feed.close()

    def _confirm_then_poll(self) -> None:
        pause = 0.5
        while self.server.is_launching:
            answer = Answer() if self.server.observed.has_keeper else self._ask()
            if answer.ready_at:
                break
            if answer.unanswered:
                pause = min(pause * 1.5, LONGEST_CONFIRM_PAUSE_S)
            if self.stopped.wait(pause):
                return
        self._keep_polling()

    def _ask(self) -> Answer:
        reach = self.server.reach()
        before = self.server.status
        answer = self._readiness.attempt(reach) or Answer(unanswered=before.unanswered, unproved=reach.unproved)
        was_launched_by_us = not self.server.record.adopted

        def with_answer(status: RunStatus) -> RunStatus:
            return replace(answer.added_to(status), ready_seen_late=bool(answer.ready_at) and was_launched_by_us)

        if with_answer(before) != before:
            self.server.data.update(with_answer)
            self.sample_now.set()
        if answer.ready_at:
            self.server.bookkeeper.mark_log()
            in_background(self.servers.facts, self.server)
        return answer

    def _is_alive(self) -> bool:
        return self.server.alive

    def _idle_pause(self) -> float:
        return IDLE_POLL_S if self.server.log_path() else NO_LOG_POLL_S

    def _poll(self, poller: Poller) -> Poll | None:
        reach = self.server.reach()
        if reach.endpoint:
            return poller.poll(reach.endpoint)
        if reach.unproved:
            return None
        raise AgentError("its port is closed")


def watch_for(
    servers: Servers, request: WatchServer, send: Callable[[Event], None], sample_now: threading.Event
) -> CounterWatch:
    if request.target.url:
        return CounterWatch(URL_SERVER, request, send)
    return ServerWatch(servers, request, send, sample_now)
