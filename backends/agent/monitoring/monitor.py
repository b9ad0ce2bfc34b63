"""Follows one ready server's traffic and health. A keeper runs one, and so does an agent where there is no keeper.

Every poll writes a line to the server's log, so an idle server is not polled. Its log and its clients wake us.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Callable

from servedeck.backends.agent.monitoring import serving
from servedeck.backends.agent.monitoring.health import StallClock, WorkSigns
from servedeck.backends.agent.monitoring.instruments import GpuNews, Instruments, is_computing
from servedeck.backends.agent.monitoring.requests_now import WAITING_S, corrected_gauges, waiting_requests
from servedeck.backends.agent.monitoring.serving import Findings, LaunchTotals
from servedeck.backends.agent.monitoring.timeline import Moment, Timeline
from servedeck.backends.agent.server_api.client import NoAnswerError
from servedeck.backends.engines.reading.meter import Gauges
from servedeck.backends.engines.reading.registry import meter_for
from servedeck.backends.protocol.alerts import Limits
from servedeck.backends.protocol.engines import Metering
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.limits import STALL_S
from servedeck.backends.protocol.traffic import WORST_LAST, GpuSample, Health, Period, Serving

LOOK_S = 2.5
"""How often a keeper looks. Most looks read only the log and the connections."""
POLL_S = 9.5
IDLE_S = 59
WANTED_IDLE_POLL_S = 5
"""How often an idle server is polled while a console is open, if its requests leave no trace in a log."""
LONGEST_UNCOUNTED_S = 60


class Monitor:
    """Call `look` every few seconds. Each finished period goes to `on_period`, with times on the wall clock."""

    def __init__(
        self,
        instruments: Instruments,
        metering: Metering,
        limits: Limits,
        launch: LaunchTotals | None = None,
        on_period: Callable[[Period], None] | None = None,
    ) -> None:
        """`launch` is given where no keeper runs the monitor.

        The first minute then shows the totals since the launch.
        """
        self.instruments = instruments
        self.meter = meter_for(metering)
        self.limits = limits
        self.gpus = GpuNews()
        self.is_benchmarked = False
        self._on_period = on_period
        self._launch = launch
        self._error: str | None = None
        self._unanswered_since: float | None = None
        self._benchmarked_at: float | None = None
        self._is_busy = False
        self._has_news = False
        self._has_moved = False
        self._has_unstarted_stream = False
        self._worst: Health = "ok"
        self._serving = Serving("ok", "")
        now = instruments.clock()
        self._began = now
        self._looked_at = now
        self._polled_at = now
        self._active_at = now
        self._stall = StallClock(now)
        self._read_log()
        self._clients = instruments.clients()
        self._update_meter(now)
        self._timeline = Timeline(self._moment(now))
        self._judge(now)
        if self._stall.signs.waiting and self._clients and (self.meter.has_live_tokens or self._stall.signs.suspended):
            # Its clients show that it has been quiet for longer. A few seconds of our own must still confirm that.
            self._stall.backdate(min(STALL_S - 2, *(client.silent_s for client in self._clients)))

    @property
    def serving(self) -> Serving:
        return self._serving

    def look(self, is_wanted: bool = False, is_urgent: bool = False) -> None:
        """`is_wanted` means that a console is showing the result.

        `is_urgent` means that a plan or a command is waiting for this very look.
        """
        now = self.instruments.clock()
        was_idle = not (self._is_busy or self._has_news)
        self._notice_activity(now)
        if was_idle and self._has_news:
            self._end_idle_period(now)
        must_poll = not self._is_known_idle and (is_urgent or self._is_poll_due(now, is_wanted, was_idle))
        if must_poll:
            self._poll(now)
        elif self._is_known_idle and (is_wanted or now - self._timeline.last.time >= IDLE_S):
            self._add(self._moment(now))
        if must_poll or not (self._is_busy or self._has_news):
            self._judge(now)
        self._looked_at = now

    def finish(self) -> None:
        """Call it when the server has ended. What it counted since the last poll is lost, unless its log has it."""
        has_news = self._read_log() or self._has_news or self._is_busy
        if self.meter.source == "log" or not has_news:
            self.meter.update(None)
            self._add(replace(self._timeline.last, time=self.instruments.clock(), counts=self.meter.counts))

    # Noticing work.

    def _read_log(self) -> bool:
        news = self.instruments.read_log()
        if news is None:
            return False
        if news.has_gap:
            self.meter.skip_log()
            if self._launch:
                self._launch = replace(self._launch, is_log_whole=False)
        return self.meter.read_log(news.text)

    def _notice_activity(self, now: float) -> None:
        is_logged = self._read_log()
        earlier = self._clients or []
        self._clients = self.instruments.clients()
        clients = self._clients or []
        is_waiting = any(client.is_unanswered and client.silent_s >= WAITING_S for client in clients)
        silent_s = min((client.silent_s for client in clients), default=math.inf)
        is_streaming = silent_s < now - self._looked_at
        # Alone, bytes in motion may be somebody's scrape of its metrics.
        if is_logged or is_waiting or (is_streaming and not self.meter.logs_requests):
            self._has_news = True
        if is_waiting:
            self._active_at = now
        elif is_streaming:
            self._active_at = now - silent_s
        elif is_logged or any(client.is_unanswered or client.silent_s < WAITING_S for client in earlier):
            self._active_at = self._since_last_look(now)

    def _since_last_look(self, now: float) -> float:
        """The best guess at when something happened that the last look did not show."""
        return (self._looked_at + now) / 2

    @property
    def _is_known_idle(self) -> bool:
        return self.meter.logs_requests and not (self._is_busy or self._has_news)

    def _is_poll_due(self, now: float, is_wanted: bool, was_idle: bool) -> bool:
        waited_s = now - self._polled_at
        if not (self._is_busy or self._has_news):
            return waited_s >= (WANTED_IDLE_POLL_S if is_wanted else IDLE_S)
        return is_wanted or was_idle or self._stall.quiet_s > 0 or waited_s >= POLL_S

    # Polling.

    def _update_meter(self, now: float) -> None:
        meter = self.meter
        progress = meter.progress
        streams_begun = meter.streams_begun
        counts = meter.counts
        self._error = None
        unanswered_since = self._unanswered_since
        self._unanswered_since = None
        try:
            meter.update(self.instruments.getter())
        except AgentError as error:
            self._error = str(error)
            if isinstance(error, NoAnswerError):
                self._unanswered_since = now if unanswered_since is None else unanswered_since
        self._has_moved = meter.progress != progress
        if self._has_moved or not self._clients:
            self._has_unstarted_stream = False
        elif meter.streams_begun > streams_begun:
            self._has_unstarted_stream = True
        has_worked = now > self._began and meter.counts != counts
        self._is_busy = bool(has_worked or self._gauges().in_flight or self._waiting() or self._unanswered_since)
        self._has_news = False
        self._polled_at = now

    def _gauges(self) -> Gauges:
        if self._error and self.meter.source != "log":
            return Gauges()
        return corrected_gauges(self.meter, self._clients, self._has_moved)

    def _waiting(self) -> int:
        is_quiet = not self._has_moved and self._stall.quiet_s > 0
        return waiting_requests(self.meter, self._clients, self._has_unstarted_stream, is_quiet)

    def _moment(self, now: float) -> Moment:
        self.gpus = self.instruments.gpus()
        answering = [gpu for gpu in self.gpus.readings if not gpu.age_s]
        samples = tuple(GpuSample(gpu.index, gpu.util, gpu.used_mib, gpu.power_w, gpu.temp_c) for gpu in answering)
        watts = [gpu.power_w for gpu in answering if gpu.index in self.gpus.own and gpu.power_w is not None]
        power_w = sum(watts) if watts and len(watts) == len(self.gpus.own) else None
        is_counted = self._error is None or self.meter.source == "log"
        return Moment(now, self.meter.counts, self._gauges(), samples, power_w, is_counted, self.meter.source)

    def _poll(self, now: float) -> None:
        self._update_meter(now)
        moment = self._moment(now)
        last = self._timeline.last
        if last.is_counted and not moment.is_counted and now - last.time < LONGEST_UNCOUNTED_S:
            return  # the next good poll covers this time too
        ended_at = self._active_at
        is_over = self.meter.logs_requests and not moment.gauges.in_flight and self._clients is not None
        if is_over and last.time < ended_at < now - WAITING_S:
            # A rate must not be thinned by the idle time after the load.
            self._add(replace(last, time=ended_at, counts=moment.counts, is_counted=moment.is_counted))
            self._timeline.begin_next_with(moment.gauges, moment.gpus, moment.power_w)
        self._add(moment)

    def _end_idle_period(self, now: float) -> None:
        if self.meter.logs_requests:
            self._add(replace(self._timeline.last, time=self._since_last_look(now)))
        self._timeline.begin_next_with(Gauges(), (), None)

    def _add(self, moment: Moment) -> None:
        period = self._timeline.add(moment)
        if period is None:
            if self._launch:
                self._launch = replace(self._launch, is_valid=False)
            return
        if self.is_benchmarked:
            self._benchmarked_at = moment.time
        if self._on_period:
            to_wall = self.instruments.wall_clock() - self.instruments.clock()
            start, end = round(period.start + to_wall, 2), round(period.end + to_wall, 2)
            benchmark = self.is_benchmarked or None
            self._on_period(replace(period, start=start, end=end, health=self._worst, benchmark=benchmark))
        self._worst = self._serving.health

    # Judging.

    def _signs(self) -> WorkSigns:
        effort = self.instruments.effort()
        own = self.gpus.own_readings
        # On a GPU, a scheduler spins on the CPU even while it hangs.
        cpu_counts = not own or self.meter.computes_on_cpu
        is_working = effort.is_compiling or any(map(is_computing, own)) or (effort.is_cpu_busy and cpu_counts)
        waiting = 0 if self.meter.is_asleep else self._waiting()
        return WorkSigns(self.meter.progress, waiting, is_working, effort.suspended)

    def _judge(self, now: float) -> None:
        self._stall.update(now, self._signs())
        findings = Findings(
            self.meter,
            self._timeline,
            self._stall,
            self.limits,
            self._gauges(),
            launch=self._launch,
            watched_s=now - self._began,
            error=self._error,
            unanswered_s=0 if self._unanswered_since is None else now - self._unanswered_since,
            benchmarked_at=self._benchmarked_at,
            was_degraded=self._serving.health == "degraded",
        )
        self._serving = serving.serving_of(findings)
        self._worst = max(self._worst, self._serving.health, key=WORST_LAST.index)
