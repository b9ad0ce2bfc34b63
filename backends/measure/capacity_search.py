"""Chooses the levels of a search for capacity, and reads its answer off them. It sends nothing itself."""

import math
from dataclasses import dataclass
from typing import cast

from servedeck.backends.measure.arrivals import Queue
from servedeck.backends.measure.attainment import reaches_target, requests_to_show, time_at_target
from servedeck.backends.measure.workload import MAX_CONCURRENCY, MAX_REQUESTS, Workload
from servedeck.backends.protocol.results import Capacity, Level
from servedeck.backends.protocol.timings import LatencyLimits, LimitName

MOST_LEVELS = 12
FEWEST_RATES = 2
FIRST_STREAMS = 4
FEWEST_REQUESTS = 12
LONGER_LOOK = 3
"""So many times the requests, where the answer's interval still holds the target."""
NO_FASTER = 1.05
RATE_TOLERANCE = 1.1
LOWEST_RATE_SHARE = 0.1
"""Of the closed loop's. Enough requests at less than this would take hours."""
PLENTY = 6
RATE_LEVEL_S = 45
"""An open loop takes up to PLENTY times the requests, as far as they come within this time."""
STREAM_COUNTS = (*range(1, 16), *(count << shift for shift in range(8) for count in range(16, 32)), MAX_CONCURRENCY)
"""At most 6% apart. Every search picks from these, so that where one began cannot change its answer."""


@dataclass(frozen=True)
class SearchOptions:
    limits: LatencyLimits
    most_streams: int = MAX_CONCURRENCY
    requests: int | None = None
    finds_rate: bool = True
    expected_streams: int | None = None
    """The capacity of a similar launch, near which the search begins."""
    give_up_below_tok_s: float | None = None


def search_within(limits: LatencyLimits, workload: Workload, most_streams: tuple[int, ...] = ()) -> SearchOptions:
    """`most_streams` is a --concurrency that was given."""
    return SearchOptions(limits, max(most_streams, default=MAX_CONCURRENCY), workload.requests)


@dataclass(frozen=True)
class Step:
    """One level to measure. Before and after its requests come `edge` others, so that they meet the full load."""

    streams: int | None
    rate: float | None
    requests: int
    edge: int
    queue: Queue | None = None
    """In an open loop, what the closed one has shown of the server."""


def mean_seconds(level: Level) -> float:
    """Of a request."""
    return (level.e2e_ms.mean or 0) / 1000 if level.e2e_ms else 0


def _requests_per_s(level: Level) -> float:
    """By Little's law, since each stream always has one request under way."""
    seconds = mean_seconds(level)
    return (level.concurrency or 0) / seconds if seconds else 0


def _share_finding_it_full(rate: float, seconds_by_streams: list[float]) -> float:
    """Of random arrivals, those that find as many requests under way as the list is long, or more."""
    log_weights = [0.0]
    for streams, seconds in enumerate(seconds_by_streams, 1):
        log_weights.append(log_weights[-1] + math.log(rate * seconds / streams))
    highest = max(log_weights)
    *below, at_limit = (math.exp(weight - highest) for weight in log_weights)
    busy = rate * seconds_by_streams[-1] / len(seconds_by_streams)
    full = at_limit / (1 - busy)
    return full / (sum(below) + full)


def likely_rate(passing: list[Level], target_pct: float) -> float:
    """A first guess, from a queueing model. `passing` are the closed levels up to the capacity, in order."""
    seconds_by_streams: list[float] = []
    for level in passing:
        seconds = mean_seconds(level)
        before = seconds_by_streams[-1] if seconds_by_streams else seconds
        added = (level.concurrency or 0) - len(seconds_by_streams)
        seconds_by_streams += [before + (seconds - before) * step / added for step in range(1, added + 1)]
    ceiling = _requests_per_s(passing[-1])
    rates = (ceiling * percent / 100 for percent in range(95, 25, -1))
    allowed = 1 - target_pct / 100
    return next((rate for rate in rates if _share_finding_it_full(rate, seconds_by_streams) <= allowed), ceiling / 4)


class CapacitySearch:
    """Raises the streams until the limits are missed, bisects, and then looks for the rate of an open loop."""

    def __init__(self, options: SearchOptions) -> None:
        self.options = options
        self.limits = options.limits
        self._counts = sorted({min(count, options.most_streams) for count in STREAM_COUNTS})
        self._enough = options.requests or requests_to_show(self.limits.target_pct)
        self._by_streams: dict[int, Level] = {}
        self._by_rate: dict[float, Level] = {}
        self._planned: dict[str, int] = {}
        """By a level's label, the requests that it was to have."""

    def record(self, step: Step, level: Level) -> None:
        """A level that is measured again, with more requests, takes the place of the first."""
        self._planned[level.label] = step.requests
        if step.streams:
            self._by_streams[step.streams] = level
        elif step.rate:
            self._by_rate[step.rate] = level

    @property
    def levels(self) -> tuple[Level, ...]:
        closed = (self._by_streams[streams] for streams in sorted(self._by_streams))
        return (*closed, *(self._by_rate[rate] for rate in sorted(self._by_rate)))

    def next_step(self) -> Step | None:
        if self._is_given_up:
            return None
        return self._closed_step() or (self._open_step() if self.options.finds_rate else None)

    def answer(self) -> Capacity:
        best = None if self._is_given_up or not self._passing else self._passing[-1]
        misses = self._by_streams[self._fails_at].misses if self._fails_at else None
        return Capacity(
            concurrency=None if self._is_given_up else self._best_streams,
            rate=self._rates_so_far()[0],
            total_tok_s=best.total_tok_s if best else None,
            attainment_pct=best.attainment_pct if best else None,
            limited_by=cast(LimitName, next(iter(misses))) if misses else None,
            fails_at=self._fails_at,
        )

    # The closed loop

    @property
    def _fails_at(self) -> int | None:
        failing = (streams for streams, level in self._by_streams.items() if not reaches_target(level, self.limits))
        return min(failing, default=None)

    @property
    def _passing(self) -> list[Level]:
        fails_at = self._fails_at or math.inf
        return [self._by_streams[streams] for streams in sorted(self._by_streams) if streams < fails_at]

    @property
    def _best_streams(self) -> int:
        return (self._passing[-1].concurrency or 0) if self._passing else 0

    @property
    def _is_given_up(self) -> bool:
        """Too many streams gave too little, and fewer will not give more."""
        least = self.options.give_up_below_tok_s
        if not (least and self._fails_at and self._passing):
            return False
        seen = [*self._passing, self._by_streams[self._fails_at]]
        return self._streams_between() is not None and all(0 < (level.total_tok_s or 0) < least for level in seen)

    def _share_of_limits(self, level: Level) -> float:
        """How near its latency came to the nearest limit."""
        given = self.limits.given.items()
        return max((time_at_target(level, name, self.limits) or 0) / limit for name, limit in given)

    def _has_levelled_off(self) -> bool:
        """Further streams only wait, which a limit on the time per token alone never notices."""
        *earlier, last = self._passing
        before = next((one for one in reversed(earlier) if 2 * (one.concurrency or 0) <= self._best_streams), None)
        if before is None or self.limits.ttft_ms or self.limits.e2e_ms:
            return False
        is_no_faster = (last.total_tok_s or 0) <= NO_FASTER * (before.total_tok_s or 0)
        return is_no_faster and self._share_of_limits(last) <= 1.2 * self._share_of_limits(before)

    def _nearest_count(self, streams: float) -> int:
        return min(self._counts, key=lambda count: abs(count - streams))

    def _counts_away(self, streams: int, distance: int) -> int:
        return self._counts[min(len(self._counts) - 1, max(0, self._counts.index(streams) + distance))]

    def _streams_between(self) -> int | None:
        between = [count for count in self._counts if self._best_streams < count < (self._fails_at or 0)]
        return between[len(between) // 2] if between else None

    def _streams_to_try(self) -> int | None:
        expected = self.options.expected_streams
        tried = len(self._by_streams)
        best = self._best_streams
        fails_at = self._fails_at
        if not tried:
            return self._nearest_count(expected or FIRST_STREAMS)
        if tried >= MOST_LEVELS - (FEWEST_RATES if self.options.finds_rate else 0) and best:
            return None
        if best and fails_at:
            return self._streams_between()
        if fails_at == 1 or best == self._counts[-1]:
            return None
        if expected and tried <= 2:
            distance = 1 if tried == 1 else 3
            return self._counts_away(fails_at, -distance) if fails_at else self._counts_away(best, distance)
        if fails_at:
            return self._nearest_count(fails_at / 2)
        if self._has_levelled_off():
            return None
        is_far_from_limits = self._share_of_limits(self._passing[-1]) < 0.5
        return self._nearest_count(best * (4 if is_far_from_limits else 2))

    def _closed(self, streams: int, requests: int) -> Step:
        return Step(streams, None, min(MAX_REQUESTS - 2 * streams, max(requests, 2 * streams)), edge=streams)

    def _is_short(self, level: Level) -> bool:
        return self._planned[level.label] < self._enough

    def _interval_holds_target(self, level: Level) -> bool:
        low, high = level.attainment_interval_pct or (0, 0)
        return low < self.limits.target_pct <= high

    def _needs_longer_look(self, level: Level) -> bool:
        may_look_longer = not self.options.requests and self._planned[level.label] < LONGER_LOOK * self._enough
        return may_look_longer and self._interval_holds_target(level)

    def _closed_step(self) -> Step | None:
        """A short level steers the search. Only a doubtful failure and the answer get all the requests."""
        if fails_at := self._fails_at:
            failing = self._by_streams[fails_at]
            if self._is_short(failing) and self._interval_holds_target(failing):
                return self._closed(fails_at, self._enough)
        if streams := self._streams_to_try():
            return self._closed(streams, self.options.requests or FEWEST_REQUESTS)
        if self._passing and self._is_short(self._passing[-1]):
            return self._closed(self._best_streams, self._enough)
        if self._passing and self._needs_longer_look(self._passing[-1]):
            return self._closed(self._best_streams, LONGER_LOOK * self._enough)
        return None

    # The open loop

    def _rates_so_far(self) -> tuple[float | None, float | None]:
        """The highest that reached the target below any that did not, and the lowest that did not."""
        failing = [rate for rate, level in self._by_rate.items() if not reaches_target(level, self.limits)]
        too_high = min(failing, default=None)
        return max((rate for rate in self._by_rate if rate < (too_high or math.inf)), default=None), too_high

    def _rate_to_try(self, ceiling: float) -> float | None:
        confirmed, too_high = self._rates_so_far()
        tried = len(self._by_rate)
        if confirmed:
            too_high = too_high or ceiling
            levels_left = MOST_LEVELS - len(self._by_streams) - tried
            if levels_left < 1 or too_high / confirmed <= RATE_TOLERANCE:
                return None
            middle = math.sqrt(confirmed * too_high)
            return middle if levels_left > 1 else min(middle, confirmed * RATE_TOLERANCE)
        if too_high is None:
            return likely_rate(self._passing, self.limits.target_pct)
        # With no rate to give yet, it goes on past the usual number of levels.
        lower = too_high * (0.85 if tried == 1 else 0.7)
        return lower if lower >= LOWEST_RATE_SHARE * ceiling else None

    def _open(self, rate: float, requests: int) -> Step:
        """Misses come in bursts, so it takes more requests than a closed loop wherever those are quickly had."""
        under_way = math.ceil(rate * mean_seconds(self._passing[-1]))
        plenty = max(requests, 8 * under_way, min(PLENTY * self._enough, round(rate * RATE_LEVEL_S)))
        queue = Queue(self._best_streams, mean_seconds(self._passing[-1]), self.limits.target_pct)
        return Step(None, rate, min(MAX_REQUESTS - 2 * under_way, self.options.requests or plenty), under_way, queue)

    def _open_step(self) -> Step | None:
        if not self._passing or not all(map(mean_seconds, self._passing)):
            return None
        if rate := self._rate_to_try(ceiling=_requests_per_s(self._passing[-1])):
            return self._open(float(f"{rate:.3g}"), self._enough)
        best, _ = self._rates_so_far()
        if best and self._needs_longer_look(self._by_rate[best]):
            return self._open(best, LONGER_LOOK * self._enough)
        return None
