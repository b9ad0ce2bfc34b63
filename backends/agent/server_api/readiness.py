"""Decides when a server is ready, for its keeper or for a console that has found it."""

from __future__ import annotations

import time
from typing import NamedTuple

from servedeck.backends.agent.common import Json
from servedeck.backends.agent.server_api import client as api
from servedeck.backends.protocol.errors import AgentError


class Reach(NamedTuple):
    """How a server can be asked at this moment."""

    endpoint: api.Endpoint | None
    unproved: str | None
    """Why it will not get an endpoint."""
    has_workers: bool


class Readiness:
    """A server is ready once its own socket has answered. One that cannot be asked is ready by its log."""

    def __init__(self, check: Json, engine: Json) -> None:
        self.check = check
        self.launch_markers = engine["launch_markers"]
        self.ready_markers = check.get("markers") or [*engine["landmarks"]["serving"], *engine["traffic_markers"]]
        self.logged_ready = False
        self.announced = False

    def read(self, text: str) -> None:
        """Take more of the log, in which only the last launch counts."""
        launch, ready = (max(map(text.rfind, markers)) for markers in (self.launch_markers, self.ready_markers))
        if max(launch, ready) >= 0:
            self.logged_ready = ready > launch
        self.announced = self.announced or any(marker in text for marker in self.check.get("announced", ()))

    def attempt(self, reach: Reach) -> Json:
        """The fields to add to the run's status."""
        ready = {"ready_at": time.time(), "unanswered": None, "unproved": None}
        if not self.check.get("requests"):
            return ready if self._has_joined(reach) else {}
        if reach.endpoint:
            try:
                api.verify(reach.endpoint, self.check)
            except AgentError as error:
                return {"unanswered": str(error)}
            return {**ready, "ready_at": time.time()}
        return {**ready, "unproved": reach.unproved} if reach.unproved and self.logged_ready else {}

    def _has_joined(self, reach: Reach) -> bool:
        """A follower takes no requests, and at a low log level it writes no line either."""
        if self.logged_ready:
            return True
        if self.check.get("listens"):
            return reach.endpoint is not None
        return reach.has_workers and not self.announced
