"""A workload like the traffic that a run's history holds."""

import contextlib
from dataclasses import dataclass, replace

from servedeck.backends.measure.workload import WorkloadOptions
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.orders import require_shell
from servedeck.backends.protocol.traffic import Period
from servedeck.backends.serving.history import joined, read_history
from servedeck.backends.serving.spans import TypedSpan
from servedeck.profiles.errors import InputError
from servedeck.profiles.values import counted

FEWEST_REQUESTS = 10
ASSUMED_SPREAD_PCT = 30
"""Assumed, since an engine's counters give only mean lengths."""
MOST_SHARED = 0.95
PERIODS = 10_000


def _rounded(value: float) -> float:
    """Rounds to two digits, so that a little more history still gives the same workload, with comparable results."""
    return float(f"{value:.2g}")


@dataclass(frozen=True)
class UsualTraffic:
    """A server's mean traffic over the time in which it had requests, benchmarks excluded."""

    source: str
    requests: int
    input_tokens: int | None
    output_tokens: int | None
    """Each is None where the server does not count them."""
    shared_tokens: int | None
    """None where the server does not count its cache's hits."""
    rate: float
    streams: int

    def fill_in(self, options: WorkloadOptions) -> WorkloadOptions:
        """Fills in the options that the operator has not given."""
        if options.prompts:
            raise InputError("A run's history holds no prompts, so it cannot be combined with --prompts.")
        input_tokens = options.input_tokens or self.input_tokens
        if input_tokens is None:
            raise InputError(f"{self.source} did not count the tokens of its prompts.", "Give --input-tokens.")
        if not (options.output_tokens or options.max_tokens or self.output_tokens):
            raise InputError(f"{self.source} did not count the tokens of its answers.", "Give --output-tokens.")
        shared = round((self.shared_tokens or 0) * input_tokens / (self.input_tokens or input_tokens))
        output_tokens = options.output_tokens
        if not (output_tokens or options.max_tokens):
            output_tokens = self.output_tokens
        return replace(
            options,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            spread_pct=ASSUMED_SPREAD_PCT if options.spread_pct is None else options.spread_pct,
            shared_prefix=shared if options.shared_prefix is None else options.shared_prefix,
        )

    def __str__(self) -> str:
        served = (
            f"{self.source} served {counted(self.requests, 'request')}, {self.rate:g} a second while it was in use."
        )
        if not (self.input_tokens and self.output_tokens):
            return served
        hits = "its cache's hits are not known"
        if self.shared_tokens is not None:
            hits = f"{self.shared_tokens:,} of them from the prefix cache"
        return f"{served} They had about {self.input_tokens:,} tokens in ({hits}) and {self.output_tokens:,} out."


def _mean_length(tokens: float | None, requests: int) -> int | None:
    return max(1, round(_rounded(tokens / requests))) if tokens else None


def usual_traffic(source: str, periods: list[Period]) -> UsualTraffic:
    in_use = [period for period in periods if not (period.is_idle or period.benchmark)]
    whole = joined(in_use) if in_use else Period(0, 0, 0)
    counts = whole.counts
    answered = (counts.requests or 0) - (counts.errors or 0)
    if answered < FEWEST_REQUESTS:
        raise InputError(
            f"{source} has {counted(max(0, answered), 'request')} on record apart from benchmarks, "
            f"and it takes {FEWEST_REQUESTS}.",
            "Choose another run, or give --input-tokens and --output-tokens in its place.",
        )
    prompt_tokens = counts.prefill_tokens + (counts.cached_tokens or 0) if counts.prefill_tokens else None
    input_tokens = _mean_length(prompt_tokens, answered)
    shared_tokens = None
    if prompt_tokens and input_tokens and counts.cached_tokens is not None:
        hit_share = min(MOST_SHARED, round(counts.cached_tokens / prompt_tokens * 20) / 20)
        shared_tokens = round(input_tokens * hit_share)
    return UsualTraffic(
        source,
        requests=answered,
        input_tokens=input_tokens,
        output_tokens=_mean_length(counts.decode_tokens, answered),
        shared_tokens=shared_tokens,
        rate=_rounded(answered / whole.seconds),
        streams=max(1, round((whole.running or 0) + (whole.queued or 0))),
    )


async def traffic_of_run(node: Node, run: int) -> UsualTraffic:
    history = await read_history(require_shell(node), run, TypedSpan(), most_periods=PERIODS)
    return usual_traffic(f"Run {run}", history.periods)


async def traffic_of_server(node: Node, server: Server) -> UsualTraffic:
    """The traffic of its present run, or of its last day if that run has had too few requests."""
    if server.run:
        with contextlib.suppress(InputError):
            return await traffic_of_run(node, server.run)
    history = await read_history(require_shell(node), server, TypedSpan(), most_periods=PERIODS)
    return usual_traffic("In the last day, this server", history.periods)
