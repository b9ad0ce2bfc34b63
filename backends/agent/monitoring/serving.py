"""Turns a monitor's findings into a server's health and its current figures."""

from __future__ import annotations

from dataclasses import dataclass, replace

from servedeck.backends.agent.monitoring.health import StallClock, broken_by_queue, broken_limits
from servedeck.backends.agent.monitoring.timeline import KEPT_S, Moment, Timeline, between
from servedeck.backends.engines.reading.meter import Gauges, Meter
from servedeck.backends.protocol.alerts import Limits
from servedeck.backends.protocol.counts import Counts
from servedeck.backends.protocol.limits import STALL_S
from servedeck.backends.protocol.report import Throughput
from servedeck.backends.protocol.traffic import Basis, Health, Period, Serving, Traffic, traffic_of

WINDOW_S = 60
RATE_S = 1.5
"""The shortest time over which a rate is worked out."""
LONGEST_RATE_S = 30
ENOUGH_REQUESTS = 10
NOTABLE_QUIET_S = 5


@dataclass(frozen=True)
class LaunchTotals:
    """What a monitor that starts late needs in order to show a server's totals since its launch."""

    age_s: float | None
    """The server's age at the monitor's first look. None for a URL."""
    own_traffic: Counts
    """What servedeck's readiness request added to the totals."""
    is_log_whole: bool = True
    is_valid: bool = True
    """False once the server's counters have been reset, or have changed their source."""


@dataclass(frozen=True)
class Findings:
    """All that a monitor knows at one moment."""

    meter: Meter
    timeline: Timeline
    stall: StallClock
    limits: Limits
    gauges: Gauges
    launch: LaunchTotals | None
    watched_s: float
    error: str | None
    unanswered_s: float
    """For how long our own polls have got no answer."""
    benchmarked_at: float | None
    was_degraded: bool


def _totals(findings: Findings) -> Period | None:
    """The totals since the launch, which are shown until a full window has been watched.

    None if they cannot be used.
    """
    launch = findings.launch
    last = findings.timeline.last
    if launch is None or not launch.is_valid or findings.watched_s >= WINDOW_S or not last.is_counted:
        return None
    if findings.meter.source == "log" and not launch.is_log_whole:
        return None
    seconds = 0 if launch.age_s is None else launch.age_s + findings.watched_s
    return Period(last.time - seconds, last.time, seconds, last.counts - launch.own_traffic)


def _traffic(findings: Findings, window: Period, totals: Period | None) -> Traffic:
    gauges = findings.gauges
    period = totals or window
    basis: Basis = "recorded"
    if findings.launch:
        basis = "since_launch" if totals else "watched"
    is_benchmarked = findings.benchmarked_at is not None and findings.benchmarked_at > period.start
    now = replace(period, running=gauges.running, queued=gauges.queued, kv_usage=gauges.kv_usage)
    if not (totals or window.seconds):
        now = replace(now, counts=Counts())
    traffic = traffic_of(replace(now, benchmark=is_benchmarked), basis)
    return replace(traffic, accept_length=traffic.accept_length or (gauges.accept_length if gauges.running else None))


def _rate_per_request(meter: Meter, first: Moment, last: Moment, total: float) -> float | None:
    """One request's tok/s. The time between tokens gives it, however many requests came and went meanwhile."""
    grown = last.counts - first.counts
    if grown.itl and grown.itl.mean_s:
        tokens_per_gap = (grown.accept_length or 1) if meter.itl_counts_steps else 1
        return round(tokens_per_gap / grown.itl.mean_s, 1)
    streams = max(first.gauges.running or 0, last.gauges.running or 0)
    return round(total / streams, 1) if total and streams else None


def _throughput(findings: Findings) -> Throughput | None:
    meter = findings.meter
    gauges = findings.gauges
    if gauges.running is None or meter.models or not meter.was_polled:
        return None
    has_uncounted_requests = findings.stall.signs.waiting and not (gauges.running or gauges.queued)
    running = None if has_uncounted_requests else gauges.running
    throughput = Throughput(gauges.tok_s, running, gauges.queued, gauges.kv_usage, gauges.accept_length, source="API")
    last = findings.timeline.last
    first = findings.timeline.at_least_back(RATE_S)
    if meter.has_live_tokens and first and first.is_counted and last.time - first.time <= LONGEST_RATE_S:
        grown = last.counts - first.counts
        total = round((grown.decode_tokens or 0) / (last.time - first.time), 1)
        return replace(
            throughput,
            total_tok_s=total,
            per_request_tok_s=_rate_per_request(meter, first, last, total) if total else None,
            accept_length=grown.accept_length or gauges.accept_length,
            source="counters",
        )
    return throughput if gauges.running else replace(throughput, total_tok_s=0.0)


def _prefill_rate(timeline: Timeline) -> float | None:
    first = timeline.at_least_back(RATE_S)
    last = timeline.last
    if not (first and first.is_counted and last.is_counted) or last.counts.prefill_tokens is None:
        return None
    tokens = max(0, last.counts.prefill_tokens - (first.counts.prefill_tokens or 0))
    return round(tokens / (last.time - first.time), 1)


def _broken(findings: Findings, window: Period, totals: Period | None) -> list[str]:
    counts = window.counts
    if totals and 0 < totals.seconds <= KEPT_S:  # so young a server's totals are recent
        counts = totals.counts
    elif 0 < (counts.requests or 0) < ENOUGH_REQUESTS and _looks_bad(counts, findings.limits):
        counts = findings.timeline.last.counts - findings.timeline.start_of_window(KEPT_S).counts
    broken = broken_limits(counts, findings.limits, findings.was_degraded)
    return broken or broken_by_queue(counts, findings.limits, _slot_wait_s(findings, counts))


def _slot_wait_s(findings: Findings, counts: Counts) -> float | None:
    """Each slot ends a request in about the mean time, and so takes the next one from the queue."""
    meter = findings.meter
    if not (meter.queues_silently and counts.e2e and counts.e2e.mean_s):
        return None
    slots = meter.slots or findings.gauges.running or 1
    return round((findings.gauges.queued or 0) * counts.e2e.mean_s / slots, 2)


def _has_unchecked_limits(findings: Findings) -> bool:
    meter = findings.meter
    is_known = bool(meter.metering.engine) and meter.was_polled and not (findings.error or meter.is_asleep)
    return is_known and meter.counts.ttft is None and findings.limits.limits_times


def _looks_bad(counts: Counts, limits: Limits) -> bool:
    """Whether a minute's few requests would break a limit if there were more like them."""
    return bool(broken_limits(counts + counts + counts, limits, was_broken=False))


def _why_it_is_ok(findings: Findings, window: Period) -> str:
    stall = findings.stall
    if stall.signs.waiting and stall.quiet_s >= NOTABLE_QUIET_S:
        doing = "it is computing, as in a long prefill" if stall.signs.is_computing else "that is not yet a stall"
        return f"No token has come for {stall.quiet_s:.0f} s; {doing}."
    if stall.signs.progress is None and findings.meter.source is None:
        return "It is running. It reports no token counts, so a stall cannot be detected."
    if findings.gauges.in_flight or stall.signs.waiting or window.counts.shows_work:
        return "It is answering requests."
    return "It is idle."


def _health(findings: Findings, window: Period, totals: Period | None) -> tuple[Health, str]:
    if findings.stall.reason:
        return "stalled", findings.stall.reason
    if findings.meter.is_asleep:
        return "asleep", "It is asleep. Watching it does not wake it."
    if findings.unanswered_s >= STALL_S and not findings.stall.signs.is_computing:
        return "degraded", f"It has not answered for {findings.unanswered_s:.0f} s: {findings.error}."
    broken = _broken(findings, window, totals)
    return ("degraded", " ".join(broken)) if broken else ("ok", _why_it_is_ok(findings, window))


def serving_of(findings: Findings) -> Serving:
    timeline = findings.timeline
    window = between(timeline.start_of_window(WINDOW_S), timeline.last)
    totals = _totals(findings)
    health, reason = _health(findings, window, totals)
    traffic = _traffic(findings, window, totals)
    if health == "degraded" and traffic.benchmark:
        reason += " These figures include a benchmark."
    signs = findings.stall.signs
    has_seen_progress = findings.watched_s > 0 and findings.stall.quiet_s == 0
    waits_idly = signs.waiting > 0 and signs.progress is not None and not signs.is_computing
    is_held_up = bool(signs.suspended) or waits_idly
    return Serving(
        health,
        reason,
        traffic,
        _throughput(findings),
        is_in_doubt=is_held_up and not has_seen_progress and health != "stalled",
        has_keeper=findings.launch is None,
        source=findings.meter.source,
        error=findings.error,
        lacks_metrics=findings.meter.lacks_metrics,
        has_unchecked_limits=_has_unchecked_limits(findings),
        limits=findings.limits if findings.limits.limits_times else None,
        slot_wait_s=_slot_wait_s(findings, (totals or window).counts),
        models=findings.meter.models,
        prefill_tok_s=_prefill_rate(timeline),
    )
