"""The statistics of a comparison. The unit of evidence is a launch, never a request."""

import itertools
import math
import statistics
from bisect import bisect_left
from dataclasses import dataclass

from servedeck.backends.protocol.results import Verdict

EQUIVALENT_PCT = 3.0
CHANCE = 0.05


def t_quantile(freedom: float, confidence: float = 0.95) -> float:
    """Student's two-sided t quantile, integrated numerically.

    With t = sqrt(freedom) * tan(angle), the density is a power of the angle's cosine.
    """
    steps = 1500
    width = math.pi / 2 / steps
    areas = [0.0, *itertools.accumulate(math.cos((i + 0.5) * width) ** (freedom - 1) for i in range(steps))]
    wanted = confidence * areas[-1]
    step = bisect_left(areas, wanted)
    overshoot = (areas[step] - wanted) / (areas[step] - areas[step - 1])
    return math.sqrt(freedom) * math.tan((step - overshoot) * width)


@dataclass(frozen=True)
class Change:
    """How B differs from A, in percent."""

    verdict: Verdict
    percent: float
    interval: tuple[float, float] | None


def _percent(log_ratio: float) -> float:
    return math.expm1(min(log_ratio, 20)) * 100


def _verdict(low_pct: float, high_pct: float, higher_is_better: bool) -> Verdict:
    if low_pct > 0:
        return "faster" if higher_is_better else "slower"
    if high_pct < 0:
        return "slower" if higher_is_better else "faster"
    if low_pct > -EQUIVALENT_PCT and high_pct < EQUIVALENT_PCT:
        return "equivalent"
    return "inconclusive"


def compare(a: list[float], b: list[float], higher_is_better: bool = True) -> Change:
    """B against A: a 95% Welch interval on the logarithms of one value a launch."""
    sides = [[math.log(value) for value in side] for side in (a, b)]
    difference = statistics.fmean(sides[1]) - statistics.fmean(sides[0])
    if min(map(len, sides)) < 2:
        return Change("provisional", _percent(difference), None)
    errors = [statistics.variance(side) / len(side) for side in sides]
    spread = sum(error**2 / (len(side) - 1) for error, side in zip(errors, sides, strict=True))
    margin = t_quantile(sum(errors) ** 2 / spread) * math.sqrt(sum(errors)) if spread else 0
    low = _percent(difference - margin)
    high = _percent(difference + margin)
    return Change(_verdict(low, high, higher_is_better), _percent(difference), (low, high))


def launch_spread_pct(groups: list[list[float]]) -> float | None:
    """The pooled standard deviation between launches of the same set-up."""
    usable = [[math.log(value) for value in group] for group in groups if len(group) > 1]
    freedom = sum(len(group) - 1 for group in usable)
    if not freedom:
        return None
    squares = sum(statistics.variance(group) * (len(group) - 1) for group in usable)
    return _percent(math.sqrt(squares / freedom))


def is_more_frequent(count: int, total: int, other_count: int, other_total: int) -> bool:
    """Whether one share exceeds another by more than chance, by Fisher's exact test."""
    both = count + other_count
    if not count or count > total or other_count > other_total:
        return False
    ways = (math.comb(total, own) * math.comb(other_total, both - own) for own in range(count, min(both, total) + 1))
    return sum(ways) / math.comb(total + other_total, both) < CHANCE


def abba(launches: int) -> list[int]:
    """Sides in an order that cancels steady drift."""
    return [(0, 1, 1, 0)[position % 4] for position in range(2 * launches)]
