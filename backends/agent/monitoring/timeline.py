"""A server's counts at the moments of the last few minutes, and the periods between them."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field, replace

from servedeck.backends.engines.reading.meter import Gauges
from servedeck.backends.protocol.counts import Counts
from servedeck.backends.protocol.traffic import GpuSample, Period, Source, mean, mean_gpu

KEPT_S = 300


@dataclass(frozen=True)
class Moment:
    """A server's figures at one time on the monotonic clock. Its counts are totals since the launch."""

    time: float
    counts: Counts
    gauges: Gauges = field(default_factory=Gauges)
    gpus: tuple[GpuSample, ...] = ()
    power_w: float | None = None
    """The power of the server's own GPUs."""
    is_counted: bool = True
    """False where its counters could not be read."""
    source: Source | None = None
    joules: float = 0
    """The energy used since the timeline began."""


def between(first: Moment, last: Moment) -> Period:
    seconds = last.time - first.time
    is_counted = first.is_counted and last.is_counted
    earlier_gpus = {gpu.index: gpu for gpu in first.gpus}
    return Period(
        first.time,
        last.time,
        round(seconds, 2),
        last.counts - first.counts if is_counted else Counts(),
        running=mean(first.gauges.running, last.gauges.running),
        queued=mean(first.gauges.queued, last.gauges.queued),
        kv_usage=mean(first.gauges.kv_usage, last.gauges.kv_usage, digits=4),
        joules=round(last.joules - first.joules, 1) if is_counted and last.joules > first.joules else None,
        gpus=tuple(mean_gpu(earlier_gpus.get(gpu.index, gpu), gpu) for gpu in last.gpus),
        uncounted_s=None if is_counted else round(seconds, 2),
    )


def _has_fallen(before: int | None, after: int | None) -> bool:
    return before is not None and after is not None and after < before


class Timeline:
    """Any window is the difference of two moments, so it costs the same however long it is."""

    def __init__(self, first: Moment) -> None:
        self._moments = deque([first])

    @property
    def last(self) -> Moment:
        return self._moments[-1]

    def add(self, moment: Moment) -> Period | None:
        """Returns the period since the last moment.

        If the counters were reset or changed their source, the timeline starts over and returns None.
        """
        last = self.last
        has_new_source = last.source is not None and moment.source != last.source
        if has_new_source or _has_fallen(last.counts.decode_tokens, moment.counts.decode_tokens):
            self._moments = deque([moment])
            return None
        watts = mean(last.power_w, moment.power_w) or 0
        self._moments.append(replace(moment, joules=last.joules + watts * (moment.time - last.time)))
        while self._moments[1].time < moment.time - KEPT_S:
            self._moments.popleft()
        return between(last, self.last)

    def begin_next_with(self, gauges: Gauges, gpus: tuple[GpuSample, ...], power_w: float | None) -> None:
        """For a sudden change of load: the next period does not start from the figures that the last ended with."""
        self._moments[-1] = replace(self.last, gauges=gauges, gpus=gpus, power_w=power_w)

    def start_of_window(self, seconds: float) -> Moment:
        """The earliest moment within that time of the last, or else the one just before the last."""
        edge = self.last.time - seconds
        later = self.last
        for moment in reversed(self._moments):
            if moment.time >= edge:
                later = moment
                continue
            if moment.counts == later.counts and moment.is_counted:  # it was idle, so its counts at the edge are known
                share = (edge - moment.time) / (later.time - moment.time)
                return replace(moment, time=edge, joules=moment.joules + share * (later.joules - moment.joules))
            return moment if later is self.last else later
        return later

    def at_least_back(self, seconds: float) -> Moment | None:
        """The latest moment that is this long before the last."""
        return next((moment for moment in reversed(self._moments) if moment.time <= self.last.time - seconds), None)
