"""Reduces a load's timings to a benchmark's figures, and compares them with the baseline's."""

import collections
import statistics
from collections.abc import Sequence
from dataclasses import replace

from servedeck.backends.measure.storing import why_not_comparable
from servedeck.backends.protocol.operations.loading import LoadResult, TimedRequest
from servedeck.backends.protocol.results import BenchResult, Level
from servedeck.backends.protocol.timings import distribution_of
from servedeck.backends.runs.speeds import loads_of

KEPT_ERROR_MESSAGES = 3
KEPT_EXCERPTS = 3
STREAMED_TOKENS = 16


def is_buffered(load: LoadResult) -> bool:
    """Whether most answers that are long enough to be streamed came all at once."""
    long_enough = [one for one in load.requests if not one.error and (one.tokens or one.chunks) >= STREAMED_TOKENS]
    return 2 * sum(request.came_at_once for request in long_enough) > len(long_enough)


def reduce_level(concurrency: int | None, load: LoadResult, rate: float | None = None) -> Level:
    good = [request for request in load.requests if not request.error]
    errors = collections.Counter(request.error for request in load.requests if request.error)
    rates = [request.decode_tok_s for request in good if request.decode_tok_s]
    median_rate = statistics.median(rates) if rates and not is_buffered(load) else None
    tokens = sum(request.output_tokens for request in good)
    cached = [request.cached_tokens for request in good if request.cached_tokens is not None]
    suspects = [request.suspect for request in good if request.suspect]
    timings = sorted((request.timing() for request in load.requests), key=lambda timing: timing.start_s)
    answered = [timing for timing in timings if not timing.failed]
    late_ms = [request.late_s * 1000 for request in load.requests if request.late_s is not None]
    return Level(
        concurrency=concurrency,
        requests=len(load.requests),
        errors=errors.total(),
        suspect=len(suspects),
        output_tokens=tokens,
        total_tok_s=tokens / load.seconds if good else None,
        decode_tok_s=median_rate,
        tpot_ms=1000 / median_rate if median_rate else None,
        ttft_ms=distribution_of(timing.ttft_ms for timing in answered),
        chunk_gap_ms=load.gaps_ms,
        prompt_tokens=sum(request.prompt_tokens or 0 for request in good) or None,
        cached_tokens=sum(cached) if cached else None,
        tokens_estimated=any(request.tokens is None for request in good),
        seconds=load.seconds,
        client_cpu=load.client_cpu,
        error_messages=dict(errors.most_common(KEPT_ERROR_MESSAGES)),
        excerpts=tuple(suspects[:KEPT_EXCERPTS]),
        sample=load.sample,
        loops=sum(excerpt.reason == "loop" for excerpt in suspects),
        rate=rate,
        e2e_ms=distribution_of(timing.e2e_ms for timing in answered),
        request_tpot_ms=distribution_of(timing.tpot_ms for timing in answered if median_rate),
        late_ms=distribution_of(late_ms) if late_ms else None,
        timings=tuple(timings),
    )


def _tokens_between(since_s: float, until_s: float, request: TimedRequest) -> float:
    """The request's tokens within a time window, assuming that they came at an even pace."""
    if request.error or request.ttft_s is None or request.e2e_s is None:
        return 0
    first_s = request.start_s + request.ttft_s
    last_s = request.start_s + request.e2e_s
    if last_s <= first_s:
        return request.output_tokens if since_s <= first_s < until_s else 0
    return request.output_tokens * max(0, min(last_s, until_s) - max(first_s, since_s)) / (last_s - first_s)


def steady_level(
    concurrency: int | None, load: LoadResult, rate: float | None, measured: range, ramp_s: float = 0
) -> Level:
    """The figures of the `measured` conversations only, which ran under the full load.

    Failures during the ramp-up and ramp-down still count.
    """
    own = [request for request in load.requests if request.conversation in measured]
    later = [request for request in load.requests if request.conversation >= measured.stop]
    last_start_s = max(request.start_s for request in load.requests)
    until_s = min((request.start_s for request in later), default=last_start_s)
    since_s = max(ramp_s, min((request.start_s for request in own), default=0))
    if not own or until_s <= since_s:
        return reduce_level(concurrency, load, rate)
    tok_s = sum(_tokens_between(since_s, until_s, request) for request in load.requests) / (until_s - since_s)
    own_tokens = sum(request.output_tokens for request in own if not request.error)
    # Derive the duration from that speed, so that goodput and tok/s agree even for a few requests.
    seconds = own_tokens / tok_s if own_tokens and tok_s else until_s - since_s
    failed_beside = [request for request in load.requests if request.error and request.conversation not in measured]
    return reduce_level(concurrency, replace(load, requests=(*own, *failed_beside), seconds=seconds), rate)


def compare_to_baseline(result: BenchResult, stored: Sequence[BenchResult], baseline_run: int | None) -> str | None:
    """One sentence that compares a result with the baseline run's newest comparable one. `stored` is newest first."""
    candidates = [other for other in stored if baseline_run and other.run == baseline_run]
    loads = loads_of([result])
    if not (candidates and loads):
        return None
    alike = [other for other in candidates if not why_not_comparable(other, result)]
    with_same_load = [other for other in alike if set(loads) & set(loads_of([other]))]
    baseline = (with_same_load or alike or candidates)[0]
    if baseline.time == result.time:
        return None
    if reason := why_not_comparable(result, baseline):
        return f"Not comparable with baseline run {baseline.run}: {reason}."
    changes = []
    for load in reversed(loads):
        now = load.level_of(result)
        before = load.level_of(baseline)
        if now and before and now.total_tok_s and before.total_tok_s:
            changes.append(f"{now.total_tok_s / before.total_tok_s - 1:+.1%} at {load.concurrency or 'capacity'}")
    summary = ", ".join(changes) or "no level in common"
    return f"Total tok/s against baseline run {baseline.run} (one launch each): {summary}."
