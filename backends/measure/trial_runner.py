"""Carries out a confirmed experiment, and leaves a working server behind however it ends."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace

from servedeck.backends.measure import drift, storing, verdicts
from servedeck.backends.measure.answers import stored_fingerprint
from servedeck.backends.measure.bench import TakenOverError, benchmark
from servedeck.backends.measure.capacity_search import SearchOptions
from servedeck.backends.measure.experiment import Experiment
from servedeck.backends.measure.progress import BenchProgress
from servedeck.backends.measure.schedule import Schedule
from servedeck.backends.measure.trial_server import CheckFailedError, TrialServer
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations import execution
from servedeck.backends.operations.outcomes import Outcome
from servedeck.backends.protocol.answers import AnswersComparison
from servedeck.backends.protocol.results import AbResult, BenchResult, FailedLaunch, MeasuredLaunch
from servedeck.profiles.errors import RefusedError, ServedeckError, UnreachableError


async def _wait_despite_cancellation(task: asyncio.Task[None]) -> None:
    """Waits for the task even if we are cancelled, so that a second Ctrl-C does not abort the rollback."""
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.shield(task)


def require_no_errors(planned: Schedule, force: bool) -> None:
    for plan in (*planned.plans, planned.overall):
        execution.require_no_errors(plan, force)


def _failure_text(outcome: Outcome) -> str:
    failure = outcome.lead.report.failure
    return f"{failure.summary} {failure.quote}".strip() if failure else outcome.lead.note


class TrialRunner:
    """One experiment in progress. Its result is stored after each launch, so that it can resume."""

    def __init__(
        self, fleet: Fleet, planned: Schedule, progress: Callable[[BenchProgress], None], force: bool = False
    ) -> None:
        self.fleet = fleet
        self.planned = planned
        self.result = planned.result
        self.progress = progress
        self.force = force
        self.server = TrialServer(fleet, planned, self._say, force)
        self.side_in_progress: int | None = None
        """The index in `experiment.sides` of the side that is being launched or measured."""
        self.step = ""
        self._heading = ""
        self._seed = os.urandom(6).hex()

    @property
    def experiment(self) -> Experiment:
        return self.planned.experiment

    @property
    def is_trying(self) -> bool:
        return self.experiment.tries_first and self.result.sweep is None

    @property
    def trials_done(self) -> int:
        return sum(launch.side > 0 for launch in (self.result.sweep or self.result).launches)

    def _say(self, text: str) -> None:
        self.step = text
        self.progress(BenchProgress(f"{self._heading}: {text}", len(self.result.launches), len(self.result.order)))

    def _side_name(self, side: int) -> str:
        if side == 0:
            return "A"
        return f"trial {side}" if self._has_several_trials else "B"

    @property
    def _has_several_trials(self) -> bool:
        return len(self.result.sides) > 2

    async def _store(self, activity: str = "") -> None:
        self.result = await storing.store(self.server.node, self.result, activity)

    async def _add_launch(self, launch: MeasuredLaunch | FailedLaunch, notes: tuple[str, ...] = ()) -> None:
        all_notes = dict.fromkeys((*(self.result.notes or ()), *notes))
        self.result = replace(self.result, launches=(*self.result.launches, launch), notes=tuple(all_notes))
        await self._compare_answers()
        await self._store()

    def _first_run_of(self, side: int) -> int | None:
        measured = (launch for launch in self.result.launches if isinstance(launch, MeasuredLaunch))
        return next((launch.run for launch in measured if launch.side == side), None)

    async def _answers_against_baseline(self, side: int) -> AnswersComparison:
        assert self.experiment.answer_prompts
        fingerprints = []
        for one in (0, side):
            node = self.fleet.node(self.planned.plans[one].lead.spec.node)
            fingerprint = await stored_fingerprint(node, self._first_run_of(one), self.experiment.answer_prompts)
            if fingerprint is None:
                return drift.unknown(f"those of {'B' if one else 'A'} could not be recorded")
            fingerprints.append(fingerprint)
        return drift.compare(fingerprints[0], fingerprints[1])

    async def _compare_answers(self) -> None:
        if not self.experiment.answer_prompts or self.result.side_answers is None or self.result.sweep:
            return
        compared = list(self.result.side_answers)
        for side in range(1, len(compared)):
            if compared[side] is None and self._first_run_of(0) and self._first_run_of(side):
                compared[side] = await self._answers_against_baseline(side)
        self.result = replace(self.result, side_answers=tuple(compared))

    def _search_for(self, side: int) -> SearchOptions | None:
        """The options of a side's capacity search. It starts near that side's last capacity, or else the baseline's."""
        search = self.experiment.search
        if search is None:
            return None
        trials = self.result.sweep or self.result
        similar = [launch for launch in reversed(self.result.launches) if launch.side == side]
        similar += [launch for launch in trials.launches if launch.side == self.result.side_in_experiment(side)]
        similar += [launch for launch in trials.launches if launch.side == 0]
        capacities = (one.capacity.concurrency for one in similar if isinstance(one, MeasuredLaunch) and one.capacity)
        return replace(search, finds_rate=False, expected_streams=next(filter(None, capacities), None))

    async def _measure(self, side: int, server: Server) -> BenchResult:
        """Benchmarks one launch.

        The sides' launches of one round get the same prompts; answers are recorded once a side.
        """
        earlier = sum(launch.side == side for launch in self.result.launches)
        part = "trial" if self.is_trying else "confirming"
        measured = await benchmark(
            self.fleet,
            server,
            self.experiment.workload,
            lambda step: self._say(f"{step.text}, {step.done}/{step.total}"),
            answer_prompts=None if earlier or self.result.sweep else self.experiment.answer_prompts,
            seed=f"{self._seed} {part} {earlier}",
            search=self._search_for(side),
        )
        # Of a search, only the level at capacity counts: those above it are expected to fail.
        judged = measured.levels
        if measured.capacity:
            judged = (measured.level_at_capacity,) if measured.level_at_capacity else ()
        launch = verdicts.measured_launch(side, server.run, judged, self.result)
        launch = replace(launch, capacity=measured.capacity, bottleneck=measured.bottleneck)
        if side == 0 and not (launch.value or launch.capacity):  # no trial could be compared with it
            reason = next((message for level in measured.levels for message in level.error_messages), "")
            raise ServedeckError(reason or " ".join(measured.notes) or "It gave no figure.")
        await self._add_launch(launch, measured.notes)
        return measured

    async def _measure_launch(self, side: int, server: Server, launch_s: float) -> None:
        """`launch_s` is 0 for a server that was running already."""
        await self._measure(side, server)

    async def _fail(self, side: int, run: int | None, problem: str) -> None:
        """Records a failed trial if there are several. Any other failure ends the experiment."""
        self._say(problem)
        if side and self._has_several_trials:
            await self._add_launch(FailedLaunch(side, run, value=None, errors=0, suspect=0, problem=problem))
        else:
            self.result = replace(self.result, failure=f"{self._side_name(side)} {problem}")

    async def _try(self, side: int) -> None:
        self.side_in_progress = self.result.side_in_experiment(side)
        running = self.planned.running if self.is_trying and side == 0 else None
        began = time.monotonic()
        try:
            outcome = Outcome([running]) if running else await self.server.launch(self.side_in_progress)
        except CheckFailedError as error:
            await self._fail(side, None, f"was not launched: {error.problem}")
            return
        if not outcome.ready:
            if side == 0:
                self.server.baseline_can_launch = False
            await self._fail(side, outcome.lead.run, f"failed to launch: {_failure_text(outcome)}")
            return
        try:
            await self._measure_launch(side, outcome.lead, 0 if running else time.monotonic() - began)
        except (TakenOverError, UnreachableError, RefusedError):
            raise
        except ServedeckError as error:
            self.server.require_not_taken_over()
            await self._fail(side, outcome.lead.run, f"could not be measured: {error.problem}")

    def _steer(self) -> None:
        """Called before each launch and after the last. TuneRunner changes the remaining launches here."""
        has_tried_all = len(self.result.sides) > 2 and not (self.result.remaining or self.result.failure)
        if has_tried_all and verdicts.best_trial(self.result) is None:
            self.result = replace(self.result, failure="No trial gave a figure.")

    def _trial_heading(self, side: int) -> str:
        return f"trial {side} of {len(self.result.sides) - 1}"

    async def _run_order(self) -> None:
        self._steer()
        while self.result.remaining and not self.result.failure:
            position = len(self.result.launches)
            side = self.result.order[position]
            if not self.is_trying:
                self._heading = f"launch {position + 1} of {len(self.result.order)} ({self._side_name(side)})"
            else:
                self._heading = self._trial_heading(side) if side else "the baseline"
            await self._try(side)
            self._steer()
        self.side_in_progress = None
        self.result = verdicts.with_verdict(self.result)

    def _launches_to_confirm(self) -> int:
        """Launches of each side in the confirmation. Asked once the trials have run."""
        return self.experiment.launches

    def _conclude(self) -> None:
        """Called after the last launch. TuneRunner rewords the verdict here."""

    def _activity(self, best_label: str) -> str:
        return f"compared {best_label}: {self.result.verdict}"

    async def _run_all(self) -> None:
        is_trying = self.is_trying
        await self._run_order()
        launches = self._launches_to_confirm() if is_trying and self.result.verdict != "invalid" else 0
        if launches:
            self.result = verdicts.confirmation_of(self.result, launches)
            await self._store()
            await self._run_order()
        self._conclude()
        self.result = replace(self.result, finished=True, updated=self.server.node.now())
        label = self.experiment.labels(execution.public_change)[self.result.side_in_experiment(self.result.best or 1)]
        await self._store(self._activity(label)[:160])

    async def _start_going_back(self) -> None:
        self.side_in_progress = None
        self._heading = "stopping the trials' server" if self.planned.ends_stopped else "rolling back"
        await _wait_despite_cancellation(asyncio.create_task(self.server.start_going_back()))

    @property
    def what_is_running(self) -> str:
        side = self.server.side
        is_b = side == self.result.side_in_experiment(self.result.best or 1)
        return self.server.what_runs_now("B" if is_b else self._side_name(side))

    async def run(self) -> AbResult:
        """If this raises or is cancelled, the rollback has been started, and `what_is_running` describes the result."""
        require_no_errors(self.planned, self.force)
        try:
            with contextlib.ExitStack() as announced:
                for node, port in [address for plan in self.planned.plans for address in plan.addresses]:
                    announced.enter_context(self.fleet.node(node).measuring("a comparison", port))
                await self._run_all()
        except TakenOverError as error:
            self.result = replace(self.result, left_running=error.problem)
            await self._store("ended a comparison, since its server was taken over")
            raise
        except (Exception, asyncio.CancelledError) as error:
            await self._start_going_back()
            if isinstance(error, UnreachableError):
                raise UnreachableError(error.problem, "Run the same comparison again to resume it.") from None
            raise
        is_invalid = self.result.verdict == "invalid"
        if is_invalid or self.planned.goes_back or self.planned.ends_stopped or not self.server.is_serving:
            await self._start_going_back()
            await self.server.finish_going_back()
        elif self.experiment.confirms:  # an unconfirmed trial keeps its rollback data, to be undone by hand
            await self.server.rollback.finish()
        side = self.server.running_side
        running_side = None if side is None else min(side, 1)
        self.result = replace(self.result, running_side=running_side, left_running=self.what_is_running)
        await self._store()
        return self.result
