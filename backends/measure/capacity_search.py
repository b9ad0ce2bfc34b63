"""Chooses the levels of a capacity search, and derives the capacity from them. It sends nothing itself."""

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
RETRY_FACTOR = 3
"""The best level is measured again with this many times the requests if its interval still includes the target."""
PLATEAU_FACTOR = 1.05
"""Throughput that has grown by no more than this factor has levelled off."""
RATE_TOLERANCE = 1.1
LOWEST_RATE_SHARE = 0.1
"""The lowest rate to try, as a share of the closed loop's. A level below that would take hours."""
OPEN_LOOP_FACTOR = 6
RATE_LEVEL_S = 45
"""An open loop takes up to OPEN_LOOP_FACTOR times the usual requests, as far as they arrive within this time."""
STREAM_COUNTS = (*range(1, 16), *(count << shift for shift in range(8) for count in range(16, 32)), MAX_CONCURRENCY)
"""The numbers of streams to try, at most 6% apart above 16.

With a fixed grid, the answer does not depend on the start.
"""


@dataclass(frozen=True)
class SearchOptions:
    """The limits that a capacity search applies, and how far it goes."""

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
    """One level to measure.

    `edge` unmeasured conversations go before and after, so that all others see the full load.
    """

    streams: int | None
    rate: float | None
    requests: int
    edge: int
    queue: Queue | None = None
    """For an open loop: a model of the server, from the closed loop's figures."""


def mean_seconds(level: Level) -> float:
    """The mean duration of the level's requests."""
    return (level.e2e_ms.mean or 0) / 1000 if level.e2e_ms else 0


def _requests_per_s(level: Level) -> float:
    """By Little's law, since each stream always has one request under way."""
    seconds = mean_seconds(level)
    return (level.concurrency or 0) / seconds if seconds else 0


def _share_that_must_wait(rate: float, seconds_by_streams: list[float]) -> float:
    """The share of Poisson arrivals that find every slot taken. There is a slot for each entry of the list."""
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
    return next((rate for rate in rates if _share_that_must_wait(rate, seconds_by_streams) <= allowed), ceiling / 4)


class CapacitySearch:
    """Raises the streams until the limits are missed, bisects, and then looks for the rate of an open loop."""

    def __init__(self, options: SearchOptions) -> None:
        self.options = options
        self.limits = options.limits
        self._counts = sorted({min(count, options.most_streams) for count in STREAM_COUNTS})
        self._full_requests = options.requests or requests_to_show(self.limits.target_pct)
        self._by_streams: dict[int, Level] = {}
        self._by_rate: dict[float, Level] = {}
        self._planned: dict[str, int] = {}
        """By a level's label, the requests that it was to have."""

    def record(self, step: Step, level: Level) -> None:
        """Stores a measured level. One that was measured again, with more requests, replaces the first."""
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
        step = self._next_closed_step()
        if step is None and self.options.finds_rate:
            return self._next_open_step()
        return step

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
        """Whether every level up to the first failing one gave less than `give_up_below_tok_s`."""
        least = self.options.give_up_below_tok_s
        if not (least and self._fails_at and self._passing):
            return False
        seen = [*self._passing, self._by_streams[self._fails_at]]
        return self._streams_between() is not None and all(0 < (level.total_tok_s or 0) < least for level in seen)

    def _share_of_limits(self, level: Level) -> float:
        """The level's latency as a share of its limit, for the limit that it comes closest to."""
        given = self.limits.given.items()
        return max((time_at_target(level, name, self.limits) or 0) / limit for name, limit in given)

    def _has_levelled_off(self) -> bool:
        """Whether more streams only wait in the server's queue. A limit on tpot alone would never notice that."""
        *earlier, last = self._passing
        before = next((one for one in reversed(earlier) if 2 * (one.concurrency or 0) <= self._best_streams), None)
        if before is None or self.limits.ttft_ms or self.limits.e2e_ms:
            return False
        is_no_faster = (last.total_tok_s or 0) <= PLATEAU_FACTOR * (before.total_tok_s or 0)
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
        kept_for_rates = FEWEST_RATES if self.options.finds_rate else 0
        if best and tried >= MOST_LEVELS - kept_for_rates:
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

    def _step_at_streams(self, streams: int, requests: int) -> Step:
        return Step(streams, None, min(MAX_REQUESTS - 2 * streams, max(requests, 2 * streams)), edge=streams)

    def _is_short(self, level: Level) -> bool:
        return self._planned[level.label] < self._full_requests

    def _interval_holds_target(self, level: Level) -> bool:
        low, high = level.attainment_interval_pct or (0, 0)
        return low < self.limits.target_pct <= high

    def _needs_more_requests(self, level: Level) -> bool:
        may_send_more = not self.options.requests and self._planned[level.label] < RETRY_FACTOR * self._full_requests
        return may_send_more and self._interval_holds_target(level)

    def _next_closed_step(self) -> Step | None:
        """Short levels steer the search. Only a doubtful failure and the final answer get the full requests."""
        if fails_at := self._fails_at:
            failing = self._by_streams[fails_at]
            if self._is_short(failing) and self._interval_holds_target(failing):
                return self._step_at_streams(fails_at, self._full_requests)
        if streams := self._streams_to_try():
            return self._step_at_streams(streams, self.options.requests or FEWEST_REQUESTS)
        if self._passing and self._is_short(self._passing[-1]):
            return self._step_at_streams(self._best_streams, self._full_requests)
        if self._passing and self._needs_more_requests(self._passing[-1]):
            return self._step_at_streams(self._best_streams, RETRY_FACTOR * self._full_requests)
        return None

    # The open loop

    def _rates_so_far(self) -> tuple[float | None, float | None]:
        """The highest passing rate below any failing one, and the lowest failing rate."""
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
        # No rate has passed yet, so keep lowering it even beyond MOST_LEVELS.
        lower = too_high * (0.85 if tried == 1 else 0.7)
        return lower if lower >= LOWEST_RATE_SHARE * ceiling else None

    def _step_at_rate(self, rate: float, requests: int) -> Step:
        """Misses come in bursts, so an open loop gets more requests than a closed one where they take little time."""
        under_way = math.ceil(rate * mean_seconds(self._passing[-1]))
        wanted = max(requests, 8 * under_way, min(OPEN_LOOP_FACTOR * self._full_requests, round(rate * RATE_LEVEL_S)))
        queue = Queue(self._best_streams, mean_seconds(self._passing[-1]), self.limits.target_pct)
        return Step(None, rate, min(MAX_REQUESTS - 2 * under_way, self.options.requests or wanted), under_way, queue)

    def _next_open_step(self) -> Step | None:
        if not self._passing or not all(map(mean_seconds, self._passing)):
            return None
        if rate := self._rate_to_try(ceiling=_requests_per_s(self._passing[-1])):
            return self._step_at_rate(float(f"{rate:.3g}"), self._full_requests)
        best, _ = self._rates_so_far()
        if best and self._needs_more_requests(self._by_rate[best]):
            return self._step_at_rate(best, RETRY_FACTOR * self._full_requests)
        return None
