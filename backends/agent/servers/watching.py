"""Watches one server for a console: follows its log, confirms that it answers, and polls its counters."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
import threading
import time
from typing import Callable

from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.common import Json
from servedeck.backends.agent.logs import files as logs
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.server_api import client as api
from servedeck.backends.agent.server_api.polling import Poller
from servedeck.backends.agent.server_api.readiness import Readiness
from servedeck.backends.agent.servers.tracker import Servers
from servedeck.backends.agent.store import history
from servedeck.backends.protocol.errors import AgentError

# Every poll writes a line to the server's log, so an idle server is polled seldom and its log wakes us instead.
BUSY_POLL_S, BLIND_POLL_S, IDLE_POLL_S = 2.0, 5.0, 60.0


class Watch:
    def __init__(self, servers: Servers, request: Json, send: Callable[[Json], None], wake: threading.Event) -> None:
        self.servers = servers
        self.request = request
        self.server: Json = servers.get(request["server"]) if "url" not in request else {}
        self.endpoint = api.Endpoint(**request["url"]) if "url" in request else None
        self._send = send
        self.wake = wake
        self.stopped = threading.Event()
        self.traffic = threading.Event()
        self.helper: subprocess.Popen[bytes] | None = None
        self.log: str | None = self.server.get("log")
        self.readiness: Readiness | None = None
        self.overwritten = False

    def send(self, event: str, **fields: object) -> None:
        self._send({"event": event, "server": self.request["server"], **fields})

    def start(self) -> None:
        if not self.log and self.request.get("log_command") and not self.server["withheld"]:
            self._run_log_command()
        if self.server:
            engine = self.servers.engines[self.server["record"]["engine"]]
            self.readiness = Readiness(self.request["ready"], engine)
        if self.log:
            found = bool(self.server["record"].get("found"))
            follower = logs.Follower(self.log, engine, self.request.get("resume"), appended=found)
            self._forward(follower, engine)  # before the reply, so that the caller has the current state
            in_background(self._follow, follower, engine)
        in_background(self._poll)

    def stop(self) -> None:
        self.stopped.set()
        self.traffic.set()
        if self.helper:
            self.helper.terminate()

    def _run_log_command(self) -> None:
        from servedeck.backends.agent.launchers.resolving import whole_command

        with tempfile.TemporaryFile() as output:
            try:
                records = self.servers.records
                command = whole_command(records, records.numbers(), "log_command", self.request["log_command"])
                self.helper = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            except OSError as error:
                raise AgentError(f"log_command: {error.strerror}") from None
            self.log = f"/proc/{os.getpid()}/fd/{os.dup(output.fileno())}"

    def _current(self) -> Json:
        self.server = self.servers.current.get(self.request["server"], self.server)
        return self.server

    def _forward(self, follower: logs.Follower, engine: Json) -> None:
        pieces = follower.read(finished=not self._current()["alive"])
        if not pieces or self._is_next_launchs(follower, pieces):
            return
        pieces = history.masked(pieces, self.servers.secrets(self.server).masks)
        text = "".join(piece.get("text", "") for piece in pieces)
        if any(sign in text for sign in engine["traffic_markers"]):
            self.traffic.set()
        if self.readiness and not self.server["status"].get("ready_at"):
            self.readiness.read(text)
        with contextlib.suppress(OSError):
            self.send("log", pieces=pieces, written=os.fstat(follower.handle or -1).st_mtime)

    def _is_next_launchs(self, follower: logs.Follower, pieces: list[Json]) -> bool:
        """The file of a hand-started server that has ended may be another launch's by now."""
        status = self.server["status"]
        if follower.path != self.server["record"].get("log") or procs.is_running(status["pid"], status["start"]):
            return False
        self.overwritten = self.overwritten or any(piece.get("restarted") for piece in pieces)
        return self.overwritten or self.servers.has_copy(self.server)

    def _follow(self, follower: logs.Follower, engine: Json) -> None:
        while True:
            launching = self.server["alive"] and not self.server["status"].get("ready_at")
            if self.stopped.wait(0.08 if launching else 1 - time.monotonic() % 1):
                return follower.close()
            path = self._current()["log"]
            if path and path != follower.path:  # it has ended, and its record has the copy
                follower.close()
                follower = logs.Follower(path, engine)
            self._forward(follower, engine)

    def _confirm(self, readiness: Readiness) -> None:
        """Find out whether a server that no keeper looks after is ready."""
        pause = 0.5
        while self._current()["alive"] and not self.server["status"].get("ready_at"):
            if not self.server["kept"]:
                reach = self.servers.reach(self.server)
                fields = readiness.attempt(reach) or {"unproved": reach.unproved}
                if any(self.server["status"].get(name) != value for name, value in fields.items()):
                    self.servers.update(self.server, **fields)
                    self.wake.set()
                if fields.get("ready_at"):
                    return self.servers.complete_record(self.server)
                if fields.get("unanswered"):
                    pause = min(pause * 1.5, 30)
            if self.stopped.wait(pause):
                return

    def _poll_once(self, poller: Poller) -> Json | None:
        if self.endpoint:
            return poller.poll(self.endpoint)
        reach = self.servers.reach(self.server)
        if reach.endpoint:
            return poller.poll(reach.endpoint)
        if reach.unproved:
            return None
        raise AgentError("its port is closed")

    def _poll(self) -> None:
        if self.readiness:
            self._confirm(self.readiness)
        poller, was_busy = Poller(self.request["routes"]), False
        while poller.routes and not self.stopped.is_set() and (not self.server or self._current()["alive"]):
            self.traffic.clear()
            busy = False
            try:
                sample = self._poll_once(poller)
                busy = bool(sample and sample["busy"])
                self.send("poll", time=time.monotonic(), sample=sample)
            except AgentError as error:
                self.send("poll", error=str(error))
            self.stopped.wait(BUSY_POLL_S - time.monotonic() % 1)
            if not (busy or was_busy):
                self.traffic.wait((IDLE_POLL_S if self.log else BLIND_POLL_S) - BUSY_POLL_S)
            was_busy = busy
