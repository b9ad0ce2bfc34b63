"""All that the console gathers about one server: the node's readings of it, its log and its polls."""

import time
from collections import deque
from dataclasses import dataclass, replace

from servedeck.backends.engines.api import MODEL_LIST, Condition
from servedeck.backends.engines.base import Engine
from servedeck.backends.nodes import reports
from servedeck.backends.nodes.logbook import Logbook, Rows
from servedeck.backends.nodes.server import RateSample, Server
from servedeck.backends.nodes.traffic import TrafficMeter
from servedeck.backends.protocol.engines import EffectiveSettings
from servedeck.backends.protocol.messages import LogGrew, LogPosition, Polled
from servedeck.backends.protocol.operations.base import Target
from servedeck.backends.protocol.operations.watching import WatchServer
from servedeck.backends.protocol.readings import ServerReading
from servedeck.backends.protocol.report import Report, Traffic

RATES_S = 120


@dataclass(frozen=True)
class _Advice:
    """A failure's words and fixes, which are worked out again only when the failure or the last good run changes."""

    made_for: object
    report: Report


class Watch:
    """Its `on_` methods take what arrives. `server` only reads."""

    def __init__(self, node: str, engine: Engine, reading: ServerReading) -> None:
        self.node = node
        self.engine = engine
        self.reading = reading
        self.book = Logbook(engine)
        self.rows = Rows(self.book)
        self.meter = TrafficMeter(engine.log.rate_lifetime_s)
        self.effective: EffectiveSettings | None = None
        self.last_good: Report | None = None
        self.log_command: list[str] = []
        self.requested = False
        """The present agent has been asked to watch it."""
        self.attached = False
        """Its log so far has arrived."""
        self.has_counters = False
        self.asked_for_settings = False
        self.has_read_settings = False
        self._rates: deque[RateSample] = deque(maxlen=RATES_S)
        self._rated_second = 0
        self._condition: Condition | None = None
        self._position: LogPosition | None = None
        self._advice: _Advice | None = None
        self._only_lists_models = False

    @property
    def is_being_asked(self) -> bool:
        """Whether a server with no keeper is about to be known as ready. One that is still loading is not."""
        status = self.reading.status
        return self.reading.listening and not (status.ready_at or status.unanswered or status.unproved)

    @property
    def has_log(self) -> bool:
        return self.reading.has_log or bool(self.log_command)

    def request(self, target: Target) -> WatchServer:
        requested = self.engine.flags.settings(self.engine.requested(list(self.reading.argv)))
        settings = {**self.effective.flags, **requested} if self.effective else requested
        takes_requests = self.engine.topology.role_of(settings) not in ("follower", "router")
        routes = self.engine.api.routes(settings, self.has_log) if takes_requests else []
        self.has_counters = bool(routes)
        check = self.engine.api.watch_check(settings)
        self._only_lists_models = check.requests == (MODEL_LIST,)
        return WatchServer(target, check, routes, self.log_command, self._position)

    def on_reading(self, reading: ServerReading, now: float) -> None:
        self.reading = reading
        logged = reading.report.traffic
        if logged and logged.at is not None and reading.traffic_logged is not None:
            self.meter.logged(logged, time.monotonic(), age_s=max(0, now - reading.traffic_logged))
        if reading.report.state == "ready" and int(now) != self._rated_second:
            self._rated_second = int(now)
            traffic = self._traffic() or Traffic()
            self._rates.append(RateSample(traffic.total_tok_s, traffic.per_request_tok_s))

    def on_log(self, event: LogGrew) -> None:
        for piece in event.pieces:
            self.book.add(piece)
        self._position = event.position

    def on_poll(self, event: Polled) -> None:
        poll = event.poll
        error = event.error
        counters = None
        self._condition = None
        try:
            if poll and poll.is_condition:
                self._condition = self.engine.api.read_condition(poll.path, poll.data)
            elif poll:
                counters = self.engine.api.read_poll(poll.path, poll.data)
        except (AttributeError, TypeError, LookupError, ValueError):
            error = "its API answered with something unexpected"
        self.meter.polled(counters, event.clock, time.monotonic(), error)

    def server(self, now: float) -> Server:
        reading = self.reading
        report = reports.with_effective(reading.report, self.effective)
        report = reports.with_requested(report, self.engine, reading.argv)
        report = self._with_advice(replace(report, traffic=self._traffic(), hints=self._hints()))
        condition = self._ready_condition()
        return Server(
            self.node,
            reading,
            report,
            note=reading.note or self._own_note(),
            phase_s=reports.timeline(report, reading.status, now),
            elapsed_s=self._elapsed_s(now),
            quiet_s=None if reading.log_written is None else max(0, now - reading.log_written),
            rates=tuple(self._rates),
            models=condition.models if condition else (),
        )

    def _ready_condition(self) -> Condition | None:
        return self._condition if self.reading.report.state == "ready" else None

    def _traffic(self) -> Traffic | None:
        if condition := self._ready_condition():
            return Traffic(0.0, 0) if condition.asleep else None  # a router's own log has no rate
        if self.reading.report.state in ("ready", "stopping"):
            return self.meter.current(time.monotonic(), self.has_log)
        return None

    def _own_note(self) -> str:
        if self.reading.report.state == "ready" and self._only_lists_models and self.reading.record.adopted:
            return "it lists its models, and is not asked for a token"
        condition = self._ready_condition()
        return condition.note if condition else ""

    def _elapsed_s(self, now: float) -> float | None:
        reading = self.reading
        since: float | None = reading.status.launched or reading.record.started
        if reading.report.state == "stopping":
            since = reading.stop.time if reading.stop else None
        elif reading.report.state == "ready" and not reading.record.adopted:
            since = reading.status.ready_at
        return max(0, (reading.status.ended or now) - since) if since else None

    def _with_advice(self, report: Report) -> Report:
        if report.failure is None:
            return report
        made_for = (report.failure, self.last_good)
        if self._advice is None or self._advice.made_for != made_for:
            self._advice = _Advice(made_for, self.engine.advisor.advise(report, self.last_good))
        return replace(report, failure=self._advice.report.failure, fixes=self._advice.report.fixes)

    def _hints(self) -> tuple[str, ...]:
        hints = self._log_warnings()
        if self.reading.report.state == "ready":
            if stalled_s := self.meter.stalled_s(time.monotonic()):
                hints.append(f"Requests are running, but no token has come for {stalled_s:.0f} s.")
            if self.meter.error:
                hints.append(f"Its counters cannot be read: {self.meter.error}.")
        return (*hints, *self.reading.report.hints)

    def _log_warnings(self) -> list[str]:
        growth = self.reading.log_growth
        if growth is None or growth.bytes_s is None or growth.full_in_s is None:
            return []
        minutes = max(1, growth.full_in_s / 60)
        time_left = f"{minutes / 60:.1f} h" if minutes >= 60 else f"{minutes:.0f} min"
        warning = f"Its log grows by {growth.bytes_s / 1e6:g} MB/s, and would fill the disk in {time_left}."
        if self.reading.record.adopted:
            return [f"{warning} That file is yours, and servedeck never cuts it."]
        return [f"{warning} Just before that, its middle is freed."]
