"""Each request's timings, and the limits that they must meet. The node and the operator judge them alike."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Iterable, Literal

from servedeck.backends.protocol.codec import unknown_keys

LimitName = Literal["ttft", "tpot", "e2e", "errors"]
LIMIT_NAMES: dict[LimitName, str] = {
    "ttft": "first token",
    "tpot": "time per token",
    "e2e": "whole answer",
    "errors": "failed requests",
}


@dataclass(frozen=True)
class RequestTiming:
    """One request, as it is kept with its benchmark."""

    start_s: float
    """Seconds from the start of its level. In an open loop, this is its scheduled time."""
    ttft_ms: float | None
    tpot_ms: float | None
    """None where all of the answer came at once."""
    e2e_ms: float | None
    input_tokens: int | None
    output_tokens: int
    failed: bool

    def time_ms(self, name: LimitName) -> float | None:
        return {"ttft": self.ttft_ms, "tpot": self.tpot_ms, "e2e": self.e2e_ms}.get(name)


@dataclass(frozen=True)
class LatencyLimits:
    """The limits for each request of a benchmark, and the share of requests that must meet them."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None
    target_pct: float = 95
    unknown: dict[str, Any] = unknown_keys()

    @property
    def given(self) -> dict[LimitName, float]:
        limits: dict[LimitName, float | None] = {"ttft": self.ttft_ms, "tpot": self.tpot_ms, "e2e": self.e2e_ms}
        return {name: limit for name, limit in limits.items() if limit}

    def missed_by(self, request: RequestTiming) -> list[LimitName]:
        if request.failed:
            return ["errors"]
        missed: list[LimitName] = []
        for name, limit in self.given.items():
            time_ms = request.time_ms(name)
            never_came = time_ms is None and name == "ttft"
            if never_came or (time_ms or 0) > limit:
                missed.append(name)
        return missed

    def __str__(self) -> str:
        """As `--slo` takes them."""
        return ",".join(f"{name}={time_text(limit)}" for name, limit in self.given.items())


def time_text(milliseconds: float) -> str:
    return f"{milliseconds / 1000:g}s" if milliseconds >= 1000 else f"{milliseconds:g}ms"


@dataclass(frozen=True)
class Distribution:
    """A set of timings. Results of the first release lack the last three figures."""

    p50: float | None
    p99: float | None
    samples: int
    mean: float | None = None
    p95: float | None = None
    std: float | None = None
    unknown: dict[str, Any] = unknown_keys()


def percentile(values: Iterable[float], percent: float) -> float | None:
    """Interpolated linearly between the two nearest values, as NumPy does by default."""
    ordered = sorted(values)
    if not ordered:
        return None
    position = (len(ordered) - 1) * percent / 100
    below = ordered[math.floor(position)]
    above = ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


def distribution_of(values: Iterable[float | None]) -> Distribution:
    known = sorted(value for value in values if value is not None)
    if not known:
        return Distribution(None, None, 0)
    mean = math.fsum(known) / len(known)
    return Distribution(
        p50=percentile(known, 50),
        p99=percentile(known, 99),
        samples=len(known),
        mean=mean,
        p95=percentile(known, 95),
        std=math.sqrt(math.fsum((value - mean) ** 2 for value in known) / len(known)),
    )
