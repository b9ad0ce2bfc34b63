"""Queueing trials and running them, and the check of a running server's answers."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from servedeck.backends.measure.answer_prompts import built_in_prompts
from servedeck.backends.measure.answers import check_answers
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
from servedeck.backends.measure.progress import BenchProgress
from servedeck.backends.measure.schedule import Schedule, schedule
from servedeck.backends.measure.trial_runner import TrialRunner
from servedeck.backends.measure.tune_runner import TuneRunner
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.orders import require_shell
from servedeck.backends.protocol.results import AbResult
from servedeck.profiles.errors import RefusedError, ServedeckError
from servedeck.profiles.values import counted
from servedeck.tui.actions.changes import FORCE_KEY, confirming_keys, rollback_key
from servedeck.tui.actions.workloads import limits_in_use, load_on_screen, workload_in_use
from servedeck.tui.bench_state import Bench
from servedeck.tui.dialogs.text import TOGGLE_KEY
from servedeck.tui.render.answers import answers_check_lines
from servedeck.tui.render.schedules import schedule_lines
from servedeck.tui.render.text import wrapped
from servedeck.tui.session import Session

if TYPE_CHECKING:
    from servedeck.tui.app import Console

SEPARATE_KEY = "s"
CONFIRMATION_KEY = "c"
BESIDE_KEY = "b"
CHANGING_KEYS = (SEPARATE_KEY, CONFIRMATION_KEY, BESIDE_KEY, TOGGLE_KEY)
Planner = Callable[[Experiment], Awaitable[Schedule]]


def editable_draft(session: Session) -> Draft:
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
    archive = session.lead_archive
    if not archive.is_loaded:
        await archive.read(session.lead_server)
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


def _separated(experiment: Experiment) -> Experiment:
    baseline, trial = experiment.sides
    trials = trials_of(baseline, [[edit] for edit in trial.own_edits])
    return replace(experiment, sides=[baseline, *distinct_trials(baseline, trials)], launches=CONFIRMING_LAUNCHES)


def _verb(planned: Schedule) -> str:
    return "tune" if planned.experiment.tuner else "compare"


def _plan_keys(planned: Schedule) -> dict[str, str]:
    experiment = planned.experiment
    plans = [*planned.plans, planned.whole]
    keys = confirming_keys(_verb(planned), any(plan.refusal for plan in plans), any(plan.errors for plan in plans))
    beside_key = {}
    if experiment.is_beside or planned.whole.fallbacks:
        beside_key[BESIDE_KEY] = "in place" if experiment.is_beside else "beside"
    if experiment.tuner:
        return keys | beside_key
    if experiment.tries_first and len(experiment.sides) == 2 and len(experiment.sides[1].own_edits) > 1:
        keys[SEPARATE_KEY] = "each edit separately"
    elif experiment.tries_first:
        keys[CONFIRMATION_KEY] = "do not confirm" if experiment.confirms else "confirm too"
    keys |= beside_key
    if not experiment.is_beside:
        keys |= rollback_key(planned.whole.way_back.enabled)
    return keys


def _changed_by(key: str, experiment: Experiment) -> Experiment:
    if key == SEPARATE_KEY:
        return _separated(experiment)
    if key == CONFIRMATION_KEY:
        return replace(experiment, launches=0 if experiment.confirms else CONFIRMING_LAUNCHES)
    return replace(experiment, is_beside=not experiment.is_beside)


async def _changed_plan(app: "Console", planned: Schedule, key: str, plan_again: Planner) -> Schedule:
    """A change that is refused leaves the plan as it was."""
    try:
        with app.working("checking the trials of", cancellable=True):
            return await plan_again(_changed_by(key, planned.experiment))
    except RefusedError as error:
        await app.show("The plan stays as it was", functools.partial(wrapped, error.problem))
        return planned


async def _where_it_was_interrupted(session: Session, planned: Schedule, plan_again: Planner) -> Schedule:
    """One that ran beside the live server resumes there, and does not begin again in that server's place."""
    last = session.lead_archive.comparison
    if last and not (last.finished or planned.is_resumed):
        with contextlib.suppress(RefusedError):
            beside = await plan_again(replace(planned.experiment, is_beside=True))
            return beside if beside.is_resumed else planned
    return planned


async def _confirmed_plan(app: "Console", planned: Schedule, plan_again: Planner) -> tuple[str, Schedule] | None:
    """Asks again whenever the operator changes the plan."""
    rolls_back = True
    while True:
        shown = planned if rolls_back else planned.without_rollback()
        title = f"{_verb(planned).capitalize()} on {', '.join(planned.plans[0].nodes)}?"
        key = await app.confirm(title, functools.partial(schedule_lines, shown), _plan_keys(shown), CHANGING_KEYS)
        if key is None:
            return None
        if key not in CHANGING_KEYS:
            return key, shown
        if key == TOGGLE_KEY:
            rolls_back = not rolls_back
        elif key == CONFIRMATION_KEY and planned.is_trying:
            planned = replace(planned, experiment=_changed_by(key, planned.experiment))
        else:
            planned = await _changed_plan(app, planned, key, plan_again)


def _is_queue(experiment: Experiment) -> bool:
    """Whether its trials are the operator's own queue."""
    return experiment.tries_first and experiment.tuner is None


async def _run(app: "Console", bench: Bench, runner: TrialRunner) -> AbResult:
    doing, resuming_key = ("tuning", "T") if runner.experiment.tuner else ("comparing", "B")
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
        app.say(f"Cancelled {doing}. {runner.closing_words} Press {resuming_key} to resume.", "warn")
        raise
    except TakenOverError:
        raise
    except ServedeckError as error:
        raise ServedeckError(f"{error.problem} {runner.closing_words}", error.next_step) from None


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
        planned = await _where_it_was_interrupted(session, planned, plan_again)
    confirmed = await _confirmed_plan(app, planned, plan_again)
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
    runner = runner_type(session.fleet, planned, functools.partial(_show_progress, app), force=key == FORCE_KEY)
    result = await _run(app, bench, runner)
    if is_queue:
        bench.queue = []
        bench.trials_done = 0
    bench.latest = result
    bench.run_to_highlight = next((one.run for one in result.launches if one.side == result.best), None)
    archive.outdate()


def _show_progress(app: "Console", progress: BenchProgress) -> None:
    app.jobs.progress(progress.text, progress.done, progress.total)


async def check_running_answers(app: "Console") -> None:
    session = app.session
    server = session.require_server()
    with app.working("checking the answers of", cancellable=True):
        check = await check_answers(session.fleet, server, built_in_prompts(), functools.partial(_show_progress, app))
    session.archive.outdate()
    await app.show(f"Answers of {server.label}", lambda width: answers_check_lines(check, width))
