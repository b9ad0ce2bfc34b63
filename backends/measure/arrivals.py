"""The times at which a benchmark's requests start, in seconds from the start of their level."""

import itertools
import math
import random
from dataclasses import dataclass

STAGGER_S = 0.0005
MOST_DRAWS = 64
LONG_RUN = 30_000
"""The arrivals that approximate an endless run. It also bounds the arrivals in all candidate draws together."""


@dataclass(frozen=True)
class Queue:
    """A simple queueing model of a server, used to compare how bursty two arrival schedules are."""

    slots: int
    seconds_each: float
    target_pct: float

    def wait_at_target_s(self, arrivals_s: tuple[float, ...], measured: range) -> float:
        """The wait for a slot at the target percentile. Negative if the slot had been free for that long."""
        free_at_s = [-self.seconds_each] * self.slots
        waits_s = []
        for number, arrival_s in enumerate(arrivals_s):
            slot = number % self.slots
            waits_s.append(free_at_s[slot] - arrival_s)
            free_at_s[slot] = max(arrival_s, free_at_s[slot]) + self.seconds_each
        return sorted(waits_s[measured.start : measured.stop])[math.ceil(len(measured) * self.target_pct / 100) - 1]


def at_once(streams: int) -> tuple[float, ...]:
    return tuple(stream * STAGGER_S for stream in range(streams))


def spread_over(seconds: float, streams: int, seed: int) -> tuple[float, ...]:
    """Random start times. Streams that start together stay in step, and send their prompts in unrealistic waves."""
    chance = random.Random(seed)
    return (0.0, *sorted(chance.uniform(0, seconds) for _ in range(streams - 1)))


def poisson(rate: float, count: int, seed: int | str) -> tuple[float, ...]:
    """Poisson arrivals, with the gaps scaled to add up to `count / rate` so that the mean rate is exact."""
    chance = random.Random(seed)
    *times, end = itertools.accumulate((chance.expovariate(1) for _ in range(count)), initial=0.0)
    return tuple(round(time * count / rate / end, 6) for time in times)


def typical_poisson(rate: float, count: int, seed: int, queue: Queue, measured: range) -> tuple[float, ...]:
    """Of several Poisson draws, the one whose bursts are most like a long run's.

    A single short draw can be far calmer or burstier than real traffic at that rate.
    """
    usual_s = queue.wait_at_target_s(poisson(rate, LONG_RUN, seed), range(LONG_RUN))
    draws = (poisson(rate, count, f"{seed} {draw}") for draw in range(min(MOST_DRAWS, 1 + LONG_RUN // count)))
    return min(draws, key=lambda times_s: abs(queue.wait_at_target_s(times_s, measured) - usual_s))
