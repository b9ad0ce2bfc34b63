"""Parses latency limits, and works out which share of a level's requests met them (its attainment)."""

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
_OPERATOR = re.compile(r"<=|[=:<]")
_BETWEEN_LIMITS = re.compile(r"[,;\s]+(?=[A-Za-z]\w*\s*[=:<])")


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 6)


def parse_limits(text: str, target_pct: float = LatencyLimits.target_pct) -> LatencyLimits:
    advice = f"Write any of {EXAMPLE}."
    times_ms: dict[str, float | None] = {}
    for part in _BETWEEN_LIMITS.split(text.strip(" ,;")):
        typed_name, _, typed_time = _OPERATOR.sub("=", part, count=1).partition("=")
        name = _SPELLINGS.get(typed_name.strip().lower())
        if name is None:
            raise InputError(f"{part!r} is not a limit on ttft, tpot or e2e.", advice)
        if name in times_ms:
            raise InputError(f"The limit on {name} is given twice.")
        seconds = parse_duration(typed_time)
        if not seconds:
            raise InputError(f"The limit on {name} must be a time above 0 with its unit.", advice)
        times_ms[name] = _milliseconds(seconds)
    return LatencyLimits(times_ms.get("ttft"), times_ms.get("tpot"), times_ms.get("e2e"), target_pct)


def parse_limits_with_target(text: str) -> LatencyLimits:
    """Like `parse_limits`, but the text may also give the target, as in `target=99`."""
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
    target_pct = min(HIGHEST_TARGET_PCT, max(LOWEST_TARGET_PCT, slo.target_pct))
    return LatencyLimits(_milliseconds(slo.ttft_s), _milliseconds(slo.tpot_s), _milliseconds(slo.e2e_s), target_pct)


def interval_pct(good: int, total: int) -> tuple[float, float]:
    """The 95% Wilson interval of the share `good / total`."""
    middle = good + _Z**2 / 2
    margin = _Z * math.sqrt(good * (total - good) / total + _Z**2 / 4)
    return max(0, 100 * (middle - margin) / (total + _Z**2)), min(100, 100 * (middle + margin) / (total + _Z**2))


def requests_to_show(target_pct: float) -> int:
    """The fewest requests whose interval lies above the target if all of them meet the limits."""
    return math.ceil(_Z**2 * target_pct / (100 - target_pct))


def with_attainment(limits: LatencyLimits | None, level: Level) -> Level:
    """The level with its attainment, goodput and misses under these limits."""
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
    """Rounded down, so that a near miss never reads as the target."""
    if level.attainment_pct is None:
        return "-"
    tenths = math.floor(round(level.attainment_pct * 10, 6))
    return f"{tenths / 10:g}%"


def reaches_target(level: Level, limits: LatencyLimits) -> bool:
    return level.attainment_pct is not None and level.attainment_pct >= limits.target_pct


def time_at_target(level: Level, name: LimitName, limits: LatencyLimits) -> float | None:
    """The latency at the target percentile, in ms."""
    times = (request.time_ms(name) for request in level.timings or () if not request.failed)
    return percentile((time for time in times if time is not None), limits.target_pct)


def with_other_limits(result: BenchResult, limits: LatencyLimits | None) -> BenchResult:
    """Judges a stored result by other limits. Its capacity is dropped, since that holds only for the original ones."""
    if limits is None or limits == result.slo:
        return result
    if not any(level.timings for level in result.levels):
        raise InputError(
            "That benchmark has no timings of its requests, so other limits cannot be applied.", "Run it again."
        )
    return replace(
        result, levels=tuple(with_attainment(limits, level) for level in result.levels), slo=limits, capacity=None
    )
