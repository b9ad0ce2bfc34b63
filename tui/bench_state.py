"""What a console holds for one server's measurements: the workload, the queue of trials, and what is under way."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from servedeck.backends.measure.trial_runner import TrialRunner
    from servedeck.backends.measure.workload import Workload
    from servedeck.backends.operations.draft import Draft
    from servedeck.backends.protocol.results import AbResult, BenchResult, Level
    from servedeck.backends.protocol.timings import LatencyLimits
    from servedeck.backends.runs.speeds import Load


@dataclass
class Bench:
    workload: "Workload | None" = None
    """The one that the operator chose last."""
    has_new_workload: bool = False
    """It has been chosen, and nothing has been measured with it yet."""
    limits: "LatencyLimits | None" = None
    has_own_limits: bool = False
    """Whether the operator has typed `limits`, which may be none."""
    rates_text: str = "1,2,4 for 30s"
    shown_load: "Load | None" = None
    """None follows the newest measurement."""
    queue: "list[Draft]" = field(default_factory=list)
    trials_done: int = 0
    """So many at the head of an interrupted queue. They stay in it, since the best of all is to be confirmed."""
    runner: "TrialRunner | None" = None
    levels_so_far: "tuple[Level, ...] | None" = None
    """None unless a benchmark is under way."""
    unfinished_levels: "tuple[Level, ...]" = ()
    """Of the last benchmark, if it was cancelled or has failed."""
    latest: "BenchResult | AbResult | None" = None
    """This console's own, which it shows even if the node could not store it."""
    run_to_highlight: int | None = None
    """It has just been measured, and the table has yet to be read again."""

    def measures_with(self, workload: "Workload") -> None:
        """The table then follows the new measurement."""
        self.workload = workload
        self.has_new_workload = False
        self.shown_load = None

    @property
    def waiting(self) -> "list[Draft]":
        return self.queue[self.trials_done :]
