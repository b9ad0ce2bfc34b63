"""Carries out an experiment of `tune`: its tuner steers the trials, and its budget ends them."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from servedeck.backends.measure import tuner
from servedeck.backends.measure.budget import Budget
from servedeck.backends.measure.capacity_search import SearchOptions
from servedeck.backends.measure.experiment import trial_with
from servedeck.backends.measure.progress import BenchProgress
from servedeck.backends.measure.schedule import Schedule
from servedeck.backends.measure.trial_runner import TrialRunner
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server


class TuneRunner(TrialRunner):
    def __init__(
        self, fleet: Fleet, planned: Schedule, progress: Callable[[BenchProgress], None], force: bool = False
    ) -> None:
        super().__init__(fleet, planned, progress, force)
        assert planned.experiment.tuner
        self._tuner = planned.experiment.tuner
        self._budget = Budget(self._tuner.budget_s, planned.launch_s)

    @property
    def _has_several_trials(self) -> bool:
        return self.is_trying

    def _trial_heading(self, side: int) -> str:
        """Counts launches and not sides, since trials are reordered and dropped."""
        return f"trial {len(self.result.launches)} of {len(self.result.order) - 1} ({self.result.sides[side]})"

    def _search_for(self, side: int) -> SearchOptions | None:
        search = super()._search_for(side)
        baseline = self.result.values_by_side()[0]
        if search and self.is_trying and baseline:
            return replace(search, give_up_below_tok_s=tuner.CLEARLY_SLOWER * baseline[0])
        return search

    async def _measure_launch(self, side: int, server: Server, launch_s: float) -> None:
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._budget.left_s) as limit:
                measured = await self._measure(side, server)
        except TimeoutError:
            if not limit.expired():
                raise
            self._budget.spend_all()
        else:
            self._budget.record(launch_s, time.monotonic() - began, measured.answers_s or 0)

    def _steer(self) -> None:
        if self.result.failure:
            return
        self.result = self._tuner.steered(self.result, self._budget)
        if edits := self._tuner.to_try_together(self.result, self._budget):
            self.planned = self.server.planned = self.planned.with_trial(trial_with(self.experiment.sides[0], edits))
            self.result = tuner.with_side(self.result, self.experiment.labels()[-1], self.experiment.side_edits()[-1])

    def _launches_to_confirm(self) -> int:
        if not tuner.has_a_trial_ahead(self.result):
            return 0
        return self._tuner.launches_to_confirm(self._budget.trial_s)

    def _conclude(self) -> None:
        self.result = tuner.with_conclusion(self.result, self._budget.trial_s)

    def _activity(self, best_label: str) -> str:
        if self.result.best:
            return f"tuned it, with the best trial {best_label}: {self.result.verdict}"
        return "tuned it, and kept it as it is"

    @property
    def what_is_running(self) -> str:
        if self.server.side and not self.server.returning:
            return super().what_is_running
        words = self.server.what_runs_now("The profile")
        differs = self.server.returning and any(launch.changes for launch in self.planned.plans[0].launches)
        return f"{words} Its flags differ from the saved profile's." if differs else words
