"""Tuning the profile in view."""

from dataclasses import replace
from typing import TYPE_CHECKING

from servedeck.backends.measure.answer_prompts import built_in_prompts
from servedeck.backends.measure.capacity_search import search_within
from servedeck.backends.measure.experiment import Experiment
from servedeck.backends.measure.schedule import Schedule
from servedeck.backends.measure.tune_plan import USUAL_STREAMS, NothingToTry, plan_tuning
from servedeck.profiles.durations import parse_duration
from servedeck.profiles.errors import InputError, RefusedError
from servedeck.tui.actions import trials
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
    await session.loaded_lead_archive()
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
        search=search_within(limits, workload) if limits else None,
    )
    budget_s = _budget_s(typed)

    async def plan_again(changed: Experiment) -> Schedule:
        moved = await plan_tuning(session.fleet, replace(experiment, is_beside=changed.is_beside), budget_s)
        if isinstance(moved, NothingToTry):
            raise RefusedError(moved.sentence)
        return moved

    with app.working("choosing the trials of", cancellable=True):
        planned = await plan_tuning(session.fleet, experiment, budget_s)
    if isinstance(planned, NothingToTry):
        await app.show("Nothing to try", lambda width: nothing_to_try_lines(planned, width))
    else:
        await trials.confirm_and_run(app, planned, plan_again)
