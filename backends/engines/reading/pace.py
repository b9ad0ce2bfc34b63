"""The time left on a progress bar. The bar's own guess is not used, since a first step that compiles spoils it."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

WARM_UP_STEPS = 2
SHORTEST_SPAN_S = 2
"""A bar shows whole seconds, so a shorter span gives no usable rate."""
MOST_FRAMES = 64
MOST_BARS = 16


class _Frame(NamedTuple):
    done: int
    elapsed_s: int


class Pace:
    """Estimates each bar's time left from the later half of its steps so far. Bars are told apart by their total."""

    def __init__(self) -> None:
        self._bars: dict[int, deque[_Frame]] = {}

    def left_s(self, done: int, total: int, elapsed_s: int) -> int | None:
        """Takes a bar's next frame, and returns the seconds left if they can be estimated.

        A repeated frame is ignored.
        """
        if len(self._bars) > MOST_BARS:
            self._bars.clear()
        frames = self._bars.setdefault(total, deque(maxlen=MOST_FRAMES))
        if done < WARM_UP_STEPS:  # it may be another bar of the same length
            frames.clear()
        if done < WARM_UP_STEPS or done >= total:
            return None
        if not frames or (done > frames[-1].done and elapsed_s > frames[-1].elapsed_s):
            frames.append(_Frame(done, elapsed_s))
        while len(frames) > 1 and frames[1].done <= done / 2 and elapsed_s - frames[1].elapsed_s >= SHORTEST_SPAN_S:
            frames.popleft()
        steps = done - frames[0].done
        seconds = elapsed_s - frames[0].elapsed_s
        if steps < 1 or seconds < SHORTEST_SPAN_S:
            return None
        return round((total - done) * seconds / steps)
