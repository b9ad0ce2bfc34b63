"""Queueing trials, and running them as a comparison."""

import asyncio
import functools
from dataclasses import replace
from typing import TYPE_CHECKING

from servedeck.backends.measure.answer_prompts import built_in_prompts
from servedeck.backends.measure.bench import TakenOverError
from servedeck.backends.measure.capacity_search import search_within
from servedeck.backends.measure.experiment import (
    CONFIRMING_LAUNCHES,
    Experiment,
    are_launched_alike,
    distinct_trials,
    trial_with,
    trials_of,
)
from servedeck.backends.measure.schedule import Schedule, schedule
from servedeck.backends.measure.trial_runner import TrialRunner
from servedeck.backends.measure.tune_runner import TuneRunner
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.orders import require_shell
from servedeck.backends.protocol.results import AbResult
from servedeck.profiles.errors import ServedeckError
from servedeck.profiles.values import counted
from servedeck.tui.actions.changes import FORCE_KEY
from servedeck.tui.actions.trial_plans import Planner, confirmed_plan, resumed_beside
from servedeck.tui.actions.workloads import limits_in_use, load_on_screen, workload_in_use
from servedeck.tui.bench_state import BenchState
from servedeck.tui.session import Session

if TYPE_CHECKING:
    from servedeck.tui.app import Console


def editable_draft(session: Session) -> Draft:
    """The profile in view, with its file read again if that has changed."""
    require_shell(session.node)
    draft = session.require_draft()
    if draft.file and draft.changed_on_disk:
        draft.reload()
    return draft


def queue_staged(app: "Console") -> None:
    session = app.session
    draft = editable_draft(session)
    bench = session.bench
    if not session.staged_count:
        raise ServedeckError("Stage an edit first, on the Profile pane. Q then queues it as a trial.")
    if bench.runner:
        raise ServedeckError("The queue is running. Your edits stay staged; press Q once it has ended.")
    trial = draft.own_trial()
    if any(are_launched_alike(trial, other) for other in bench.queue):
        raise ServedeckError("That trial is queued already.")
    bench.queue = distinct_trials(draft.copy(draft.saved), [*bench.queue, trial])
    draft.unstage()
    app.say(f"{counted(len(bench.waiting), 'trial')} queued. Stage the next one, or press B to run them.", "good")


def _rebased(trial: Draft, draft: Draft) -> Draft:
    """The profile may have been saved anew since the trial was queued."""
    if trial.saved == draft.saved:
        return draft.copy(trial.profile)
    return trials_of(draft.copy(draft.saved), [trial.copy().own_edits])[0]


def _experiment(session: Session, sides: list[Draft]) -> Experiment:
    """Under the load of the table on screen, which may be each launch's capacity."""
    workload = workload_in_use(session)
    load = load_on_screen(session)
    limits = limits_in_use(session) if load and load.slo else None
    search = search_within(limits, workload) if limits else None
    return Experiment(sides, workload, built_in_prompts(), search=search)


def _queue_of(session: Session, baseline: Draft, trials: list[Draft]) -> Experiment:
    """One trial gets a quick look. Of several, the best is confirmed."""
    trials = distinct_trials(baseline, trials)
    launches = CONFIRMING_LAUNCHES if len(trials) > 1 else 0
    return replace(_experiment(session, [baseline, *trials]), launches=launches)


def _interrupted(session: Session, baseline: Draft, last: AbResult | None) -> Experiment | None:
    """The experiment that would resume the last comparison, if that did not finish."""
    side_edits = (last.sweep or last).side_edits if last else None
    if last is None or last.finished or not side_edits:
        return None
    if last.is_tuning:
        raise ServedeckError("Stage an edit first. T on the Bench pane resumes the tuning that was interrupted.")
    trials = [trial_with(baseline, edits) for edits in side_edits[1:]]
    if last.sweep or len(last.order) == len(last.sides):
        return _queue_of(session, baseline, trials)
    return replace(_experiment(session, [baseline, *trials]), tries_first=False, launches=len(last.order) // 2)


async def run_queue(app: "Console") -> None:
    """The queued trials, with the staged edits as one more. With neither, an interrupted comparison."""
    session = app.session
    draft = editable_draft(session)
    baseline = draft.copy(draft.saved)
    trials = [_rebased(trial, draft) for trial in session.bench.queue]
    if session.staged_count:
        trials.append(draft.own_trial())
    archive = await session.loaded_lead_archive()
    experiment = _queue_of(session, baseline, trials) if trials else _interrupted(session, baseline, archive.comparison)
    if experiment is None:
        raise ServedeckError("Stage an edit first. F on the Bench pane measures launch noise without one.")
    await app.main.show_pane("Bench")
    await compare(app, experiment)


async def confirm_trial(app: "Console", trial: Draft | None, allows_changed_answers: bool) -> None:
    """With no trial, the staged edits; with none of those either, the profile against itself."""
    session = app.session
    draft = editable_draft(session)
    sides = [draft.copy(draft.saved), trial or draft.own_trial()]
    experiment = replace(_experiment(session, sides), tries_first=False, allows_changed_answers=allows_changed_answers)
    await compare(app, experiment)


def _is_queue(experiment: Experiment) -> bool:
    """Whether its trials are the operator's own queue."""
    return experiment.tries_first and experiment.tuner is None


async def _run(app: "Console", bench: BenchState, runner: TrialRunner) -> AbResult:
    doing = "tuning" if runner.experiment.tuner else "comparing"
    resuming_key = "T" if runner.experiment.tuner else "B"
    try:
        with app.working(doing, cancellable=True):
            bench.runner = runner
            bench.unfinished_levels = ()
            bench.measures_with(runner.experiment.workload)
            try:
                return await runner.run()
            finally:
                bench.runner = None
                if _is_queue(runner.experiment):
                    bench.trials_done = runner.trials_done
    except asyncio.CancelledError:
        app.say(f"Cancelled {doing}. {runner.what_is_running} Press {resuming_key} to resume.", "warn")
        raise
    except TakenOverError:
        raise
    except ServedeckError as error:
        raise ServedeckError(f"{error.problem} {runner.what_is_running}", error.next_step) from None


async def compare(app: "Console", experiment: Experiment) -> None:
    plan = functools.partial(schedule, app.session.fleet)
    with app.working("checking the trials of", cancellable=True):
        planned = await plan(experiment)
    await confirm_and_run(app, planned, plan)


async def confirm_and_run(app: "Console", planned: Schedule, plan_again: Planner) -> None:
    session = app.session
    bench = session.bench
    draft = session.require_draft()
    archive = session.lead_archive
    with app.working("checking the trials of", cancellable=True):
        planned = await resumed_beside(session, planned, plan_again)
    confirmed = await confirmed_plan(app, planned, plan_again)
    if confirmed is None:
        return
    key, planned = confirmed
    trials = planned.experiment.sides[1:]
    is_queue = _is_queue(planned.experiment)
    if is_queue:
        bench.queue = trials
    # The staged edits are a trial from here on, and are not to be launched again on top of another.
    if is_queue or (not planned.experiment.tuner and are_launched_alike(trials[0], draft.own_trial())):
        draft.unstage()
    runner_type = TuneRunner if planned.experiment.tuner else TrialRunner
    runner = runner_type(session.fleet, planned, app.jobs.show_progress, force=key == FORCE_KEY)
    result = await _run(app, bench, runner)
    if is_queue:
        bench.queue = []
        bench.trials_done = 0
    bench.latest = result
    bench.run_to_highlight = next((one.run for one in result.launches if one.side == result.best), None)
    archive.mark_outdated()
