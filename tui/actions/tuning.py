"""Tuning the profile in view."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

from servedeck.backends.measure.answer_prompts import built_in_prompts
from servedeck.backends.measure.capacity_search import search_within
from servedeck.backends.measure.experiment import Experiment
from servedeck.backends.measure.schedule import Schedule
from servedeck.backends.measure.tune_plan import USUAL_STREAMS, NothingToTry, plan_tuning
from servedeck.backends.protocol.results import AbResult
from servedeck.profiles.durations import parse_duration
from servedeck.profiles.errors import InputError, RefusedError
from servedeck.tui.actions import trials
from servedeck.tui.actions.trial_plans import answers_key
from servedeck.tui.actions.workloads import limits_in_use, workload_in_use, workload_text
from servedeck.tui.render.schedules import nothing_to_try_lines
from servedeck.tui.render.text import Line, wrapped

if TYPE_CHECKING:
    from servedeck.tui.app import Console


def _budget_s(text: str) -> float | None:
    if text.strip() and not parse_duration(text):
        raise InputError("Write a time with its unit, as in 45m or 2h, or nothing for no budget.")
    return parse_duration(text)


async def tune(app: "Console") -> None:
    session = app.session
    app.jobs.require_idle()
    draft = trials.editable_draft(session)
    last = (await session.loaded_lead_archive()).comparison
    limits = limits_in_use(session)
    workload = workload_in_use(session)
    if workload.concurrency == (1,):
        workload = workload.at((USUAL_STREAMS,))
    goal = f"the most tok/s within {limits}" if limits else f"total tok/s at {max(workload.concurrency)} streams"
    about = (
        f"It tunes for {goal}, with {workload_text(workload)}. "
        "To change that, press esc, then L for the limits or i for the workload. You see the plan next."
    )
    if draft.staged:
        about += " It starts from the profile as it is saved, without the edits that are staged or running."

    def advise(text: str, width: int) -> list[Line]:
        _budget_s(text)
        return wrapped(about, width, "dim")

    typed = await app.ask_text("Time for tuning, as in 90m; empty for no limit", "", advise)
    if typed is None:
        return
    experiment = Experiment(
        [draft.copy(draft.saved)],
        workload,
        built_in_prompts(),
        allows_changed_answers=_was_interrupted_with_changed_answers(last),
        search=search_within(limits, workload) if limits else None,
    )
    await _plan_and_run(app, experiment, _budget_s(typed))


def _was_interrupted_with_changed_answers(last: AbResult | None) -> bool:
    """It resumes only with the same trials, and so with the same choice about answers."""
    return last is not None and last.is_tuning and not last.finished and bool(last.allows_changed_answers)


async def _plan_and_run(app: "Console", experiment: Experiment, budget_s: float | None) -> None:
    fleet = app.session.fleet

    async def plan_again(changed: Experiment) -> Schedule:
        """The trials are chosen anew, since both choices bear on them."""
        wanted = replace(experiment, is_beside=changed.is_beside, allows_changed_answers=changed.allows_changed_answers)
        replanned = await plan_tuning(fleet, wanted, budget_s)
        if isinstance(replanned, NothingToTry):
            raise RefusedError(replanned.sentence)
        return replanned

    with app.working("choosing the trials of", cancellable=True):
        planned = await plan_tuning(fleet, experiment, budget_s)
    if isinstance(planned, Schedule):
        await trials.confirm_and_run(app, planned, plan_again)
        return
    keys = answers_key(experiment) if planned.skipped and not experiment.allows_changed_answers else {}
    if await app.show("Nothing to try", functools.partial(nothing_to_try_lines, planned), keys):
        await _plan_and_run(app, replace(experiment, allows_changed_answers=True), budget_s)
