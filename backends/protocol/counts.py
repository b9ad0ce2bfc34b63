"""What a server has counted. Counts of two moments can be subtracted, and those of two periods added."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, field, fields
from typing import Any, Iterable, NamedTuple

FINE_EDGES_S = tuple(
    float(f"{digits}e{power}") for power in range(-4, 4) for digits in (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
)
"""The bucket edges for durations that an engine logs one by one."""


class Bucket(NamedTuple):
    """The samples above `low_s`, up to and including `high_s`."""

    low_s: float
    high_s: float
    samples: int


def bucket_name(low_s: float, high_s: float) -> str:
    return f"{low_s:g}:{high_s:g}"


@dataclass(frozen=True)
class Histogram:
    """Durations. Each bucket carries both of its edges, so histograms with different edges can be added."""

    total_s: float = 0
    buckets: dict[str, int] = field(default_factory=dict)
    """The number of samples for each `bucket_name`. Empty buckets are left out."""

    @classmethod
    def of(cls, seconds: float, times: int = 1) -> Histogram:
        position = bisect.bisect_left(FINE_EDGES_S, seconds)
        low = FINE_EDGES_S[position - 1] if position else 0
        high = FINE_EDGES_S[position] if position < len(FINE_EDGES_S) else math.inf
        return cls(seconds * times, {bucket_name(low, high): times})

    @property
    def samples(self) -> int:
        return sum(self.buckets.values())

    @property
    def mean_s(self) -> float | None:
        return self.total_s / self.samples if self.samples else None

    def in_order(self) -> list[Bucket]:
        buckets = []
        for name, samples in self.buckets.items():
            low, _, high = name.partition(":")
            buckets.append(Bucket(float(low), float(high), samples))
        return sorted(buckets, key=lambda bucket: (bucket.high_s, bucket.low_s))

    def surely_over(self, limit_s: float) -> int:
        """The number of samples known to exceed a limit. A bucket that spans the limit is not counted."""
        return sum(bucket.samples for bucket in self.in_order() if bucket.low_s >= limit_s)

    def __add__(self, other: Histogram) -> Histogram:
        buckets = dict(self.buckets)
        for name, samples in other.buckets.items():
            buckets[name] = buckets.get(name, 0) + samples
        return Histogram(round(self.total_s + other.total_s, 6), buckets)

    def __sub__(self, other: Histogram) -> Histogram:
        grown = {name: samples - other.buckets.get(name, 0) for name, samples in self.buckets.items()}
        buckets = {name: samples for name, samples in grown.items() if samples > 0}
        return Histogram(round(max(0, self.total_s - other.total_s), 6) if buckets else 0, buckets)


@dataclass(frozen=True)
class Counts:
    """A server's counters. None means that the server does not report that one."""

    requests: int | None = None
    """Finished requests, including those that failed."""
    errors: int | None = None
    aborted: int | None = None
    """The failed requests that the server had accepted first."""
    prefill_tokens: int | None = None
    """Prompt tokens that were computed."""
    cached_tokens: int | None = None
    decode_tokens: int | None = None
    preemptions: int | None = None
    verify_passes: int | None = None
    accepted_tokens: int | None = None
    """Draft tokens that those passes accepted."""
    ttft: Histogram | None = None
    itl: Histogram | None = None
    tpot: Histogram | None = None
    """Each request's mean time between tokens."""
    queue: Histogram | None = None
    e2e: Histogram | None = None

    @property
    def accept_length(self) -> float | None:
        """The mean number of tokens that one verify pass yields."""
        if not self.verify_passes:
            return None
        return 1 + (self.accepted_tokens or 0) / self.verify_passes

    @property
    def shows_work(self) -> bool:
        return bool(self.requests or self.errors or self.prefill_tokens or self.decode_tokens)

    def _with(self, other: Counts) -> Iterable[tuple[str, Any, Any]]:
        return ((name, getattr(self, name), getattr(other, name)) for name in _NAMES)

    def __add__(self, other: Counts) -> Counts:
        added = {}
        for name, mine, theirs in self._with(other):
            if mine is None or theirs is None:
                added[name] = theirs if mine is None else mine
            else:
                added[name] = mine + theirs
        return Counts(**added)

    def __sub__(self, earlier: Counts) -> Counts:
        """A figure that has only just appeared started at 0."""
        grown = {}
        for name, now, before in self._with(earlier):
            if now is None or before is None:
                grown[name] = now
            elif isinstance(now, Histogram):
                grown[name] = now - before
            else:
                grown[name] = max(0, now - before)
        return Counts(**grown)

    def filled_from(self, other: Counts) -> Counts:
        return Counts(**{name: theirs if mine is None else mine for name, mine, theirs in self._with(other)})


_NAMES = tuple(declared.name for declared in fields(Counts))
