"""All that the console gathers about one server: the node's readings of it, its log and its polls."""

import time
from dataclasses import dataclass, replace

from servedeck.backends.engines.api import MODEL_LIST
from servedeck.backends.engines.base import Engine
from servedeck.backends.nodes import reports
from servedeck.backends.nodes.live_rate import IDLE, LiveRate
from servedeck.backends.nodes.log_rows import Rows
from servedeck.backends.nodes.logbook import Logbook
from servedeck.backends.nodes.recent import RecentTraffic
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.engines import EffectiveSettings
from servedeck.backends.protocol.messages import LogGrew, LogPosition, Polled
from servedeck.backends.protocol.operations.base import Target
from servedeck.backends.protocol.operations.watching import WatchServer
from servedeck.backends.protocol.readings import ServerReading
from servedeck.backends.protocol.report import Report, Throughput
from servedeck.backends.protocol.traffic import Serving


@dataclass(frozen=True)
class _Advice:
    """A failure's words and fixes, which are worked out again only when the failure or the last good run changes."""

    made_for: object
    report: Report


class Watch:
    """Collects one server's events through its `on_` methods. `server` builds its state, and changes nothing."""

    def __init__(self, node: str, engine: Engine, reading: ServerReading) -> None:
        self.node = node
        self.engine = engine
        self.reading = reading
        self.book = Logbook(engine)
        self.rows = Rows(self.book)
        self.rate = LiveRate(engine.log.rate_lifetime_s)
        self.recent = RecentTraffic()
        self.serving: Serving | None = None
        self.effective: EffectiveSettings | None = None
        self.last_good: Report | None = None
        self.log_command: list[str] = []
        self.requested = False
        """The present agent has been asked to watch it."""
        self.attached = False
        """Its log so far has arrived."""
        self.asked_for_settings = False
        self.has_read_settings = False
        self._position: LogPosition | None = None
        self._advice: _Advice | None = None
        self._only_lists_models = False

    @property
    def awaits_first_answer(self) -> bool:
        """Whether it is listening, but the test of its readiness has not returned yet."""
        status = self.reading.status
        return self.reading.listening and not (status.ready_at or status.unanswered or status.unproved)

    @property
    def has_log(self) -> bool:
        return self.reading.has_log or bool(self.log_command)

    def request(self, target: Target) -> WatchServer:
        requested = self.engine.settings_of(self.reading.argv)
        settings = {**self.effective.flags, **requested} if self.effective else requested
        check = self.engine.api.watch_check(settings)
        self._only_lists_models = check.requests == (MODEL_LIST,)
        metering = self.engine.api.metering(settings)
        self.rate.steps_per_line = metering.steps_per_line
        return WatchServer(target, check, metering, self.log_command, self._position)

    def on_reading(self, reading: ServerReading, now: float) -> None:
        self.reading = reading
        logged = reading.report.throughput
        if logged and logged.at is not None and reading.throughput_logged is not None:
            self.rate.logged(logged, time.monotonic(), age_s=max(0, now - reading.throughput_logged))
        self.recent.move_to(now)
        if reading.report.state == "ready" and self.serving:
            self.recent.add(now, self._throughput(), self.serving)

    def on_log(self, event: LogGrew) -> None:
        for piece in event.pieces:
            self.book.add(piece)
        self._position = event.position

    def on_poll(self, event: Polled) -> None:
        self.serving = event.serving

    def server(self, now: float) -> Server:
        reading = self.reading
        report = reports.with_effective(reading.report, self.effective)
        report = reports.with_requested(report, self.engine, reading.argv)
        report = self._with_advice(replace(report, throughput=self._throughput(), hints=self._hints()))
        return Server(
            self.node,
            reading,
            report,
            note=reading.note or self._own_note(),
            phase_s=reports.timeline(report, reading.status, now),
            elapsed_s=self._elapsed_s(now),
            quiet_s=None if reading.log_written is None else max(0, now - reading.log_written),
            recent=self.recent.points,
            serving=self.serving if reading.alive else None,
        )

    def _throughput(self) -> Throughput | None:
        serving = self.serving
        if self.reading.report.state not in ("ready", "stopping") or (serving and serving.models):
            return None  # a router's own log has no rate
        if serving and serving.health == "asleep":
            return IDLE
        silence_is_idle = self.has_log and not (serving and (serving.error or serving.health == "stalled"))
        return self.rate.current(serving.throughput if serving else None, time.monotonic(), silence_is_idle)

    def _own_note(self) -> str:
        if self.reading.report.state != "ready":
            return ""
        if self._only_lists_models and self.reading.record.adopted:
            return "it lists its models, and is not asked for a token"
        if self.serving and self.serving.models:
            return "a router: " + ", ".join(f"{name} is {status}" for name, status in self.serving.models)
        if self.serving and self.serving.health == "asleep":
            return "the next request wakes it" if self.engine.api.wakes_on_request else "asleep, and left so"
        return ""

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
            requested = reports.requested_settings(self.engine, self.reading.argv)
            self._advice = _Advice(made_for, self.engine.advisor.advise(report, self.last_good, requested))
        return replace(report, failure=self._advice.report.failure, fixes=self._advice.report.fixes)

    def _hints(self) -> tuple[str, ...]:
        hints = self._log_warnings()
        serving = self.serving if self.reading.report.state == "ready" else None
        if serving and serving.error:
            hints.append(f"Its counters cannot be read: {serving.error}.")
        if serving and serving.lacks_metrics:
            hints.append(
                f"Metrics are off, so some figures are missing. The edit {self.engine.api.metrics_edit} adds them."
            )
        if serving and serving.has_unchecked_limits:
            hints.append("It does not time its requests, so the limits in its [slo] cannot be checked.")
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
