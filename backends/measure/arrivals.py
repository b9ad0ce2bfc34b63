"""When a load's requests are sent."""

import itertools
import random

STAGGER_S = 0.0005


def at_once(streams: int) -> tuple[float, ...]:
    return tuple(stream * STAGGER_S for stream in range(streams))


def spread_over(seconds: float, streams: int, seed: int) -> tuple[float, ...]:
    """Streams that start together stay in step, and would send their prompts in waves as no users do."""
    chance = random.Random(seed)
    return (0.0, *sorted(chance.uniform(0, seconds) for _ in range(streams - 1)))


def poisson(rate: float, count: int, seed: int) -> tuple[float, ...]:
    """The gaps are scaled to add up to `count / rate`, so that chance does not change the rate itself."""
    chance = random.Random(seed)
    *times, end = itertools.accumulate((chance.expovariate(1) for _ in range(count)), initial=0.0)
    return tuple(round(time * count / rate / end, 6) for time in times)
