"""The time that an experiment has left, and what its launches have cost so far."""

import statistics
import time
from collections.abc import Callable


class Budget:
    """Tracks the time left for tuning. Without `seconds`, there is always room."""

    def __init__(self, seconds: float | None, launch_s: float, now: Callable[[], float] = time.monotonic) -> None:
        """`launch_s` is the estimate that is used until a launch has been timed."""
        self._now = now
        self._deadline = now() + seconds if seconds else None
        self._launch_s = launch_s
        self._trials_s: list[float] = []
        self._answers_s = 0.0

    def record(self, launch_s: float, measuring_s: float, answers_s: float) -> None:
        """Notes one trial. `launch_s` is 0 if its server was running already. `measuring_s` includes `answers_s`."""
        self._answers_s = max(self._answers_s, answers_s)
        self._launch_s = launch_s or self._launch_s
        self._trials_s.append(self._launch_s + measuring_s - answers_s)

    def spend_all(self) -> None:
        self._deadline = self._now()

    @property
    def trial_s(self) -> float | None:
        """The mean time of one launch with its measurement. None until one has been timed."""
        return statistics.fmean(self._trials_s) if self._trials_s else None

    @property
    def left_s(self) -> float | None:
        """The time left, less what it takes to relaunch the original server. None without a budget."""
        if self._deadline is None:
            return None
        return self._deadline - self._launch_s - self._now()

    def has_room_for(self, trials: int = 0, confirming: int = 0) -> bool:
        """Whether these further launches fit. A trial also records its answers; a confirming launch does not."""
        needed_s = (trials + confirming) * (self.trial_s or 0) + trials * self._answers_s
        return self.left_s is None or self.left_s > needed_s
