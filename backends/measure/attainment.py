"""Holds a benchmark's requests to limits on their latency."""

import collections
import math
import re
import statistics
from dataclasses import replace

from servedeck.backends.operations.alerting import alerting_of
from servedeck.backends.protocol.alerts import Limits
from servedeck.backends.protocol.results import BenchResult, Level
from servedeck.backends.protocol.timings import LatencyLimits, LimitName, percentile
from servedeck.profiles.durations import parse_duration
from servedeck.profiles.errors import InputError
from servedeck.profiles.store import ProfileFile
from servedeck.profiles.values import number

LOWEST_TARGET_PCT = 50
HIGHEST_TARGET_PCT = 99.9
EXAMPLE = "ttft=500ms,tpot=40ms,e2e=10s"
_Z = statistics.NormalDist().inv_cdf(0.975)
_SPELLINGS = {"ttft": "ttft", "tpot": "tpot", "e2e": "e2e", "e2el": "e2e"}
_BETWEEN_LIMITS = re.compile(r"[,;\s]+(?=[A-Za-z]\w*\s*[=:<])")


def parse_limits(text: str, target_pct: float = LatencyLimits.target_pct) -> LatencyLimits:
    advice = f"Write any of {EXAMPLE}."
    times_ms: dict[str, float] = {}
    for part in _BETWEEN_LIMITS.split(text.strip(" ,;")):
        typed_name, typed_time = [*re.split(r"<=|[=:<]", part, maxsplit=1), ""][:2]
        name = _SPELLINGS.get(typed_name.strip().lower())
        if name is None:
            raise InputError(f"{part!r} is not a limit on ttft, tpot or e2e.", advice)
        if name in times_ms:
            raise InputError(f"The limit on {name} is given twice.")
        seconds = parse_duration(typed_time)
        if not seconds:
            raise InputError(f"The limit on {name} must be a time above 0 with its unit.", advice)
        times_ms[name] = round(seconds * 1000, 6)
    return LatencyLimits(times_ms.get("ttft"), times_ms.get("tpot"), times_ms.get("e2e"), target_pct)


def parse_limits_with_target(text: str) -> LatencyLimits:
    """For one line of text, in which `target=99` stands for --target."""
    found = re.search(r"target\s*[=:]\s*([^,;\s%]*)\s*%?", text, re.IGNORECASE)
    if found is None:
        return parse_limits(text)
    target_pct = number(found[1])
    if target_pct is None or not LOWEST_TARGET_PCT <= target_pct <= HIGHEST_TARGET_PCT:
        raise InputError(f"The target must be a percentage from {LOWEST_TARGET_PCT} to {HIGHEST_TARGET_PCT}.")
    return parse_limits(text.replace(found[0], ""), target_pct)


def limits_of_file(file: ProfileFile) -> LatencyLimits | None:
    return limits_of_slo(alerting_of(file).limits)


def limits_of_slo(slo: Limits) -> LatencyLimits | None:
    if not slo.limits_times:
        return None
    ttft, tpot, e2e = (seconds and round(seconds * 1000, 6) for seconds in (slo.ttft_s, slo.tpot_s, slo.e2e_s))
    return LatencyLimits(ttft, tpot, e2e, min(HIGHEST_TARGET_PCT, max(LOWEST_TARGET_PCT, slo.target_pct)))


def interval_pct(good: int, total: int) -> tuple[float, float]:
    """Wilson's, at 95%."""
    middle = good + _Z**2 / 2
    margin = _Z * math.sqrt(good * (total - good) / total + _Z**2 / 4)
    return max(0, 100 * (middle - margin) / (total + _Z**2)), min(100, 100 * (middle + margin) / (total + _Z**2))


def requests_to_show(target_pct: float) -> int:
    """The fewest whose interval lies above the target when none of them misses."""
    return math.ceil(_Z**2 * target_pct / (100 - target_pct))


def held_to(limits: LatencyLimits | None, level: Level) -> Level:
    if limits is None or not level.timings:
        return level
    missed = [limits.missed_by(request) for request in level.timings]
    good = missed.count([])
    return replace(
        level,
        attainment_pct=100 * good / len(missed),
        attainment_interval_pct=interval_pct(good, len(missed)),
        goodput_rps=good / level.seconds,
        misses=dict(collections.Counter(name for names in missed for name in names).most_common()),
    )


def attainment_text(level: Level) -> str:
    """Never rounded up to the target."""
    return "-" if level.attainment_pct is None else f"{math.floor(round(level.attainment_pct * 10, 6)) / 10:g}%"


def reaches_target(level: Level, limits: LatencyLimits) -> bool:
    return level.attainment_pct is not None and level.attainment_pct >= limits.target_pct


def time_at_target(level: Level, name: LimitName, limits: LatencyLimits) -> float | None:
    """The time within which the target's share of its requests stayed."""
    times = (request.time_ms(name) for request in level.timings or () if not request.failed)
    return percentile((time for time in times if time is not None), limits.target_pct)


def with_other_limits(result: BenchResult, limits: LatencyLimits | None) -> BenchResult:
    """A capacity was searched for under its own limits, and says nothing of others."""
    if limits is None or limits == result.slo:
        return result
    if not any(level.timings for level in result.levels):
        raise InputError("That benchmark has no timings of its requests to hold to other limits.", "Run it again.")
    return replace(result, levels=tuple(held_to(limits, level) for level in result.levels), slo=limits, capacity=None)
