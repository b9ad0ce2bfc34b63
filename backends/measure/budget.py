"""The time that an experiment has left, and what its launches have cost so far."""

import statistics
import time
from collections.abc import Callable


class Budget:
    """It has room for anything where no time was set."""

    def __init__(self, seconds: float | None, launch_s: float, now: Callable[[], float] = time.monotonic) -> None:
        """`launch_s` is an estimate, until one has been timed."""
        self._now = now
        self._deadline = now() + seconds if seconds else None
        self._launch_s = launch_s
        self._trials_s: list[float] = []
        self._answers_s = 0.0

    def record(self, launch_s: float, measuring_s: float, answers_s: float) -> None:
        """A `launch_s` of 0 is a server that was running already. `measuring_s` includes `answers_s`."""
        self._answers_s = max(self._answers_s, answers_s)
        self._launch_s = launch_s or self._launch_s
        self._trials_s.append(self._launch_s + measuring_s - answers_s)

    def spend_all(self) -> None:
        self._deadline = self._now()

    @property
    def trial_s(self) -> float | None:
        """One launch with its measurement. Until one has been timed, the next gets its chance."""
        return statistics.fmean(self._trials_s) if self._trials_s else None

    @property
    def left_s(self) -> float | None:
        """Until what ran before has to be launched again. None with no budget."""
        return self._deadline and self._deadline - self._launch_s - self._now()

    def has_room_for(self, trials: int = 0, confirming: int = 0) -> bool:
        """Only a trial has its answers recorded."""
        needed_s = (trials + confirming) * (self.trial_s or 0) + trials * self._answers_s
        return self.left_s is None or self.left_s > needed_s
