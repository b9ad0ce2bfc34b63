"""What every engine's meter shares. A meter turns a server's log and its answers into counts and gauges."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Callable, ClassVar

from servedeck.backends.engines.reading.prometheus import MetricsPage
from servedeck.backends.protocol.counts import Counts
from servedeck.backends.protocol.engines import Metering
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.traffic import Source

Get = Callable[[str], "tuple[int, str]"]
"""Asks the server for a path, and gives the status and the text. It raises AgentError where there is no answer."""
_NO_SUCH_ROUTE = (404, 501)


@dataclass(frozen=True)
class Gauges:
    """A server's load at one moment, as the server tells it."""

    running: int | None = None
    queued: int | None = None
    kv_usage: float | None = None
    open_requests: int | None = None
    """Requests that the HTTP front end has open. It keeps counting them when the scheduler hangs."""
    tok_s: float | None = None
    """The rate that the server reports, for when it has no token counter."""
    accept_length: float | None = None

    @property
    def in_flight(self) -> int:
        return max((self.running or 0) + (self.queued or 0), self.open_requests or 0)


class Meter:
    """The meter of a server that reports nothing. Each engine's subclass reads what that engine reports."""

    itl_counts_steps: ClassVar[bool] = False
    """Whether a gap between tokens is one between steps, each of which can yield several."""
    queues_silently: ClassVar[bool] = False
    """Whether only its metrics say how many requests wait for a slot."""
    computes_on_cpu: ClassVar[bool] = False
    """Whether it may do part of a step on the CPU although it has GPUs."""
    logs_request_at_its_end: ClassVar[bool] = False
    """Whether a request is logged after its answer has ended. An access log writes its line before that."""

    def __init__(self, metering: Metering) -> None:
        self.metering = metering
        self.counts = Counts()
        """Totals since the launch, as far as the log and the polls have shown."""
        self.gauges = Gauges()
        self.source: Source | None = None
        self.has_live_tokens = False
        """Whether decode tokens are counted as they come, and so give a rate over a few seconds."""
        self.progress: object = None
        """A value that changes whenever the server does any work. None if that cannot be seen."""
        self.streams_begun = 0
        """Requests that its log shows as accepted. One can be accepted long before its first token."""
        self.slots: int | None = None
        """How many requests it runs at once, where it `queues_silently`."""
        self.is_asleep = False
        self.models: tuple[tuple[str, str], ...] = ()
        """For a router, the name and the status of each model."""
        self.missing_routes: set[str] = set()
        self.was_polled = False

    def read_log(self, text: str) -> bool:
        """Takes whole lines. Returns whether they show a request, or anything else that is worth a poll."""
        return False

    @property
    def logs_requests(self) -> bool:
        """Whether its log is known to show every request, so that a quiet log means an idle server."""
        return False

    def skip_log(self) -> None:
        """Is called when part of the log was skipped."""

    def poll(self, get: Get) -> None:
        """Asks the server for no more than it must, and never in a way that wakes it."""

    def update(self, get: Get | None) -> None:
        """Brings the figures up to date. With no `get`, from the log alone."""
        try:
            if get:
                self.was_polled = True
                self.poll(get)
        except (AttributeError, TypeError, LookupError, ValueError, RecursionError):
            raise AgentError("its API answered with something unexpected") from None
        finally:
            self.refresh_figures()

    def refresh_figures(self) -> None:
        """Sets the public figures from what the log and the last good poll have shown."""

    def text_at(self, get: Get, path: str) -> str | None:
        """None where the server has no such route, which is then never asked for again."""
        if path in self.missing_routes:
            return None
        status, text = get(path)
        if status in _NO_SUCH_ROUTE:
            self.missing_routes.add(path)
            return None
        if status != 200:
            raise AgentError(f"{path} answered HTTP {status}")
        return text

    def json_at(self, get: Get, path: str) -> Any:
        text = self.text_at(get, path)
        return None if text is None else json.loads(text)

    def metrics(self, get: Get, prefix: str) -> MetricsPage | None:
        """The /metrics page. None if the server has none, or it holds no series with this prefix."""
        text = self.text_at(get, "/metrics")
        if text is None:
            return None
        if prefix in text:
            return MetricsPage(text)
        if "# TYPE " not in text:
            raise AgentError("/metrics answered with nothing that can be read")
        return None

    @property
    def lacks_metrics(self) -> bool:
        return "/metrics" in self.missing_routes
