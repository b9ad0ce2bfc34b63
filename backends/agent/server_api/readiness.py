"""Finds out when a server is ready, for its keeper or for a console that has found it."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from servedeck.backends.agent.server_api import client
from servedeck.backends.protocol.engines import EngineTraits, ReadyCheck
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.records import RunStatus


@dataclass(frozen=True)
class Reach:
    """Whether and where requests can be sent to a server at this moment."""

    endpoint: client.Endpoint | None
    unproved: str | None
    """Why its socket cannot be proved to be its own. None if it only has not opened its port yet."""
    has_workers: bool


@dataclass(frozen=True)
class ReadyResult:
    """The outcome of one readiness check. Its fields are those of `RunStatus`."""

    ready_at: float | None = None
    unanswered: str | None = None
    unproved: str | None = None

    def added_to(self, status: RunStatus) -> RunStatus:
        return replace(status, ready_at=self.ready_at, unanswered=self.unanswered, unproved=self.unproved)


class Readiness:
    """A server is ready once its own socket has answered. One that cannot be asked is ready by its log."""

    def __init__(self, check: ReadyCheck, engine: EngineTraits) -> None:
        self.check = check
        self.launch_markers = engine.launch_markers
        self.ready_markers = check.markers or (*engine.landmarks["serving"], *engine.traffic_markers)
        self.logged_ready = False
        self.announced = False

    def read(self, text: str) -> None:
        """Takes more of the log, in which only the last launch counts."""
        last_launch = max(map(text.rfind, self.launch_markers))
        last_ready = max(map(text.rfind, self.ready_markers))
        if max(last_launch, last_ready) >= 0:
            self.logged_ready = last_ready > last_launch
        if any(marker in text for marker in self.check.announced):
            self.announced = True

    def attempt(self, reach: Reach) -> ReadyResult | None:
        """None where there is nothing to go by yet."""
        if not self.check.requests:
            return ReadyResult(ready_at=time.time()) if self._has_joined(reach) else None
        if reach.endpoint:
            try:
                client.verify(reach.endpoint, self.check)
            except AgentError as error:
                return ReadyResult(unanswered=str(error))
            return ReadyResult(ready_at=time.time())
        if reach.unproved and self.logged_ready:
            return ReadyResult(ready_at=time.time(), unproved=reach.unproved)
        return None

    def _has_joined(self, reach: Reach) -> bool:
        """A follower takes no requests, and at a low log level it writes no line either."""
        if self.logged_ready:
            return True
        if self.check.listens:
            return reach.endpoint is not None
        return reach.has_workers and not self.announced
