"""Reduces a load's timings to a benchmark's figures, and sets them beside the baseline's."""

import collections
import statistics
from collections.abc import Sequence

from servedeck.backends.measure.stats import percentile
from servedeck.backends.measure.storing import why_not_comparable
from servedeck.backends.protocol.operations.measuring import LoadResult, TimedRequest
from servedeck.backends.protocol.results import BenchResult, Distribution, Level

KEPT_ERROR_MESSAGES = 3
KEPT_EXCERPTS = 3
STREAMED_TOKENS = 16
SHORTEST_STEP_S = 0.0005
"""Chunks that follow a long wait faster than this were not sent as they were made."""


def _came_at_once(request: TimedRequest) -> bool:
    later_chunks = request.chunks - request.first_chunks
    if later_chunks < 1 or not request.decode_s:
        return True
    return request.decode_s / later_chunks < SHORTEST_STEP_S and request.decode_s < (request.ttft_s or 0) / 10


def is_buffered(load: LoadResult) -> bool:
    """Whether most answers that are long enough to be streamed came all at once."""
    long_enough = [one for one in load.requests if not one.error and (one.tokens or one.chunks) >= STREAMED_TOKENS]
    return 2 * sum(map(_came_at_once, long_enough)) > len(long_enough)


def decode_rate(request: TimedRequest) -> float | None:
    """Tokens after the first chunk over the time after it. Undefined where all came at once."""
    if _came_at_once(request) or not request.decode_s:
        return None
    tokens = request.tokens or request.chunks
    if request.first_chunks > 1:
        in_first_chunk = round(tokens * request.first_chunks / request.chunks)
    elif request.first_tokens:
        in_first_chunk = request.first_tokens
    elif tokens % request.chunks == 0:
        in_first_chunk = tokens // request.chunks
    else:
        in_first_chunk = 1
    return (tokens - in_first_chunk) / request.decode_s if tokens > in_first_chunk else None


def _distribution(values: Sequence[float]) -> Distribution:
    return Distribution(p50=percentile(values, 50), p99=percentile(values, 99), samples=len(values))


def reduce_level(concurrency: int, load: LoadResult, accept_length: float | None = None) -> Level:
    good = [request for request in load.requests if not request.error]
    errors = collections.Counter(request.error for request in load.requests if request.error)
    rates = [rate for rate in map(decode_rate, good) if rate]
    median_rate = statistics.median(rates) if rates and not is_buffered(load) else None
    tokens = sum(request.chunks if request.tokens is None else request.tokens for request in good)
    cached = [request.cached_tokens for request in good if request.cached_tokens is not None]
    suspects = [request.suspect for request in good if request.suspect]
    return Level(
        concurrency=concurrency,
        requests=len(load.requests),
        errors=errors.total(),
        suspect=len(suspects),
        output_tokens=tokens,
        total_tok_s=tokens / load.seconds if good else None,
        decode_tok_s=median_rate,
        tpot_ms=1000 / median_rate if median_rate else None,
        ttft_ms=_distribution([request.ttft_s * 1000 for request in good if request.ttft_s is not None]),
        chunk_gap_ms=_distribution(load.gaps_ms),
        prompt_tokens=sum(request.prompt_tokens or 0 for request in good) or None,
        cached_tokens=sum(cached) if cached else None,
        tokens_estimated=any(request.tokens is None for request in good),
        seconds=load.seconds,
        client_cpu=load.client_cpu,
        error_messages=dict(errors.most_common(KEPT_ERROR_MESSAGES)),
        excerpts=tuple(suspects[:KEPT_EXCERPTS]),
        sample=load.sample,
        accept_length=accept_length,
        loops=sum(excerpt.reason == "loop" for excerpt in suspects),
    )


def compare_to_baseline(result: BenchResult, stored: Sequence[BenchResult], baseline_run: int | None) -> str | None:
    """One sentence on a result beside the newest like it of the baseline run. `stored` is newest first."""
    candidates = [other for other in stored if baseline_run and other.run == baseline_run]
    if not candidates:
        return None
    baseline = next((other for other in candidates if not why_not_comparable(other, result)), candidates[0])
    if baseline.time == result.time:
        return None
    if reason := why_not_comparable(result, baseline):
        return f"Not comparable with baseline run {baseline.run}: {reason}."
    baseline_speeds = {level.concurrency: level.total_tok_s for level in baseline.levels}
    changes = []
    for level in result.levels:
        before = baseline_speeds.get(level.concurrency)
        if level.total_tok_s and before:
            changes.append(f"{level.total_tok_s / before - 1:+.1%} at {level.concurrency}")
    summary = ", ".join(changes) or "no level in common"
    return f"Total tok/s against baseline run {baseline.run} (one launch each): {summary}."
