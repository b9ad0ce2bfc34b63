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
class BenchState:
    workload: "Workload | None" = None
    """The one that the operator chose last."""
    has_new_workload: bool = False
    """Whether `workload` has been chosen, and nothing has been measured with it yet."""
    limits: "LatencyLimits | None" = None
    has_own_limits: bool = False
    """Whether the operator has typed `limits`, which may be none."""
    rates_text: str = "1,2,4 for 30s"
    shown_load: "Load | None" = None
    """The load that the table shows. None follows the newest measurement."""
    queue: "list[Draft]" = field(default_factory=list)
    trials_done: int = 0
    """How many trials of an interrupted queue have run. They stay in it, since any of them may be the best."""
    runner: "TrialRunner | None" = None
    levels_so_far: "tuple[Level, ...] | None" = None
    """None unless a benchmark is under way."""
    unfinished_levels: "tuple[Level, ...]" = ()
    """What the last benchmark had measured, if it was cancelled or has failed."""
    latest: "BenchResult | AbResult | None" = None
    """This console's last result, which it shows even if the node could not store it."""
    run_to_highlight: int | None = None
    """The run that has just been measured, until the table has been read again."""

    def measures_with(self, workload: "Workload") -> None:
        """The table then follows the new measurement."""
        self.workload = workload
        self.has_new_workload = False
        self.shown_load = None

    @property
    def waiting(self) -> "list[Draft]":
        return self.queue[self.trials_done :]
