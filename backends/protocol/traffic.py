"""A ready server's traffic and health: as they are recorded, and as they are shown. Unknown is None, never 0."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal, Optional, Tuple

from servedeck.backends.protocol.alerts import Limits
from servedeck.backends.protocol.counts import Bucket, Counts, Histogram
from servedeck.backends.protocol.report import Throughput

Health = Literal["ok", "asleep", "degraded", "stalled"]
WORST_LAST: tuple[Health, ...] = ("ok", "asleep", "degraded", "stalled")
Basis = Literal["recorded", "watched", "since_launch"]
"""Where a window comes from: a keeper, this connection's own polls, or the server's totals."""
Source = Literal["metrics", "log"]
Edges = Tuple[float, Optional[float]]


@dataclass(frozen=True)
class GpuSample:
    """One GPU over a period."""

    index: int
    util: float | None = None
    used_mib: float | None = None
    power_w: float | None = None
    temp_c: float | None = None


@dataclass(frozen=True)
class Period:
    """What a server did between two moments. Its gauges are means."""

    start: float
    end: float
    seconds: float
    """How much of the period was seen, which is less than all of it where it spans a gap."""
    counts: Counts = field(default_factory=Counts)
    running: float | None = None
    queued: float | None = None
    kv_usage: float | None = None
    joules: float | None = None
    """The energy that the server's own GPUs used."""
    gpus: tuple[GpuSample, ...] = ()
    health: Health = "ok"
    """The worst health during the period."""
    uncounted_s: float | None = None
    """For how long its counters could not be read."""
    benchmark: bool | None = None
    run: int | None = None

    @property
    def is_idle(self) -> bool:
        return not (self.counts.shows_work or self.running or self.queued)

    def __add__(self, later: Period) -> Period:
        seconds = self.seconds + later.seconds
        weight = later.seconds / seconds if seconds else 1
        earlier_gpus = {gpu.index: gpu for gpu in self.gpus}
        gpus = {gpu.index: mean_gpu(earlier_gpus.get(gpu.index, gpu), gpu, weight) for gpu in later.gpus}
        return Period(
            self.start,
            later.end,
            round(seconds, 2),
            self.counts + later.counts,
            running=mean(self.running, later.running, weight),
            queued=mean(self.queued, later.queued, weight),
            kv_usage=mean(self.kv_usage, later.kv_usage, weight, digits=4),
            joules=_sum(self.joules, later.joules),
            gpus=tuple({**earlier_gpus, **gpus}.values()),
            health=max(self.health, later.health, key=WORST_LAST.index),
            uncounted_s=_sum(self.uncounted_s, later.uncounted_s),
            benchmark=self.benchmark or later.benchmark,
            run=later.run,
        )


def _sum(first: float | None, second: float | None) -> float | None:
    return None if first is None and second is None else round((first or 0) + (second or 0), 2)


def mean(first: float | None, second: float | None, weight: float = 0.5, digits: int = 2) -> float | None:
    """`weight` is the second one's share."""
    if first is None or second is None:
        return second if first is None else first
    return first if first == second else round(first + (second - first) * weight, digits)


def mean_gpu(first: GpuSample, second: GpuSample, weight: float = 0.5) -> GpuSample:
    return GpuSample(
        second.index,
        util=mean(first.util, second.util, weight, digits=1),
        used_mib=mean(first.used_mib, second.used_mib, weight, digits=0),
        power_w=mean(first.power_w, second.power_w, weight, digits=1),
        temp_c=mean(first.temp_c, second.temp_c, weight, digits=1),
    )


@dataclass(frozen=True)
class Latencies:
    """In milliseconds. The mean is exact, and a percentile is the upper edge of its bucket."""

    samples: int
    mean: float | None = None
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    buckets: dict[str, Edges] = field(default_factory=dict)
    """The lower and upper edge of each percentile's bucket.

    The last bucket has no upper edge, so a percentile in it is given as the lower one.
    """


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 3)


def _edges(buckets: list[Bucket], share: float) -> Edges:
    wanted = share * sum(bucket.samples for bucket in buckets)
    reached = 0
    for bucket in buckets:
        reached += bucket.samples
        if reached >= wanted:
            break
    return _milliseconds(bucket.low_s), None if math.isinf(bucket.high_s) else _milliseconds(bucket.high_s)


def latencies(histogram: Histogram | None) -> Latencies | None:
    if histogram is None:
        return None
    if histogram.mean_s is None:
        return Latencies(0)
    buckets = histogram.in_order()
    edges = {"p50": _edges(buckets, 0.5), "p95": _edges(buckets, 0.95), "p99": _edges(buckets, 0.99)}
    p50, p95, p99 = (low if high is None else high for low, high in edges.values())
    return Latencies(histogram.samples, _milliseconds(histogram.mean_s), p50, p95, p99, edges)


@dataclass(frozen=True)
class Traffic:
    """A period's figures, under their names in the JSON interface."""

    window_s: float | None = None
    basis: Basis = "recorded"
    running: float | None = None
    queued: float | None = None
    kv_used_pct: float | None = None
    requests: int | None = None
    errors: int | None = None
    aborted: int | None = None
    prefill_tok_s: float | None = None
    decode_tok_s: float | None = None
    cache_hit_pct: float | None = None
    preemptions: int | None = None
    accept_length: float | None = None
    joules_per_token: float | None = None
    ttft_ms: Latencies | None = None
    itl_ms: Latencies | None = None
    queue_ms: Latencies | None = None
    e2e_ms: Latencies | None = None
    benchmark: bool = False


def _ratio(part: float | None, whole: float | None, digits: int, scale: float = 1) -> float | None:
    return round(part / whole * scale, digits) if part is not None and whole else None


def traffic_of(period: Period, basis: Basis = "recorded") -> Traffic:
    counts = period.counts
    counted_s = period.seconds - (period.uncounted_s or 0)
    prompt_tokens = (counts.prefill_tokens or 0) + (counts.cached_tokens or 0)
    return Traffic(
        window_s=round(period.seconds, 1) if period.seconds else None,
        basis=basis,
        running=period.running,
        queued=period.queued,
        kv_used_pct=_ratio(period.kv_usage, 1, digits=1, scale=100),
        # An engine can count an abort a moment before the request's end.
        requests=None if counts.requests is None else max(counts.requests, counts.errors or 0),
        errors=counts.errors,
        aborted=counts.aborted,
        prefill_tok_s=_ratio(counts.prefill_tokens, counted_s, digits=2),
        decode_tok_s=_ratio(counts.decode_tokens, counted_s, digits=2),
        cache_hit_pct=_ratio(counts.cached_tokens, prompt_tokens, digits=1, scale=100),
        preemptions=counts.preemptions,
        accept_length=_ratio(counts.accept_length, 1, digits=2),
        joules_per_token=_ratio(period.joules, counts.decode_tokens, digits=3),
        ttft_ms=latencies(counts.ttft),
        itl_ms=latencies(counts.itl),
        queue_ms=latencies(counts.queue),
        e2e_ms=latencies(counts.e2e),
        benchmark=bool(period.benchmark),
    )


@dataclass(frozen=True)
class Serving:
    """How a ready server is doing at this moment."""

    health: Health
    reason: str
    traffic: Traffic | None = None
    """About the last minute's figures, with the gauges as they are now."""
    throughput: Throughput | None = None
    """The last few seconds' figures. None if the server cannot be polled."""
    is_in_doubt: bool = False
    """Work waits, and it is too early to say whether that is a stall."""
    has_keeper: bool = False
    source: Source | None = None
    error: str | None = None
    """Why its counters cannot be read."""
    lacks_metrics: bool = False
    """It has answered that its metrics are turned off."""
    has_unchecked_limits: bool = False
    """Its profile has latency limits, but the server does not report latencies."""
    limits: Limits | None = None
    """Its [slo], if that has a latency limit."""
    slot_wait_s: float | None = None
    """About how long a new request would wait for a slot. Set only if the engine's times leave out the queue."""
    models: tuple[tuple[str, str], ...] = ()
    """A router's models, each with its status."""
    prefill_tok_s: float | None = None
    """The prefill rate over the last few seconds."""
