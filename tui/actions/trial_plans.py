"""Shows the plan of a comparison or a tuning, and changes it as its keys ask, until it is confirmed."""

import contextlib
import functools
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from servedeck.backends.measure.experiment import (
    CONFIRMING_LAUNCHES,
    Experiment,
    distinct_trials,
    trials_of,
)
from servedeck.backends.measure.schedule import Schedule
from servedeck.profiles.errors import RefusedError
from servedeck.tui.actions.changes import confirming_keys, rollback_key
from servedeck.tui.dialogs.text import TOGGLE_KEY
from servedeck.tui.render.schedules import schedule_lines
from servedeck.tui.render.text import wrapped
from servedeck.tui.session import Session

if TYPE_CHECKING:
    from servedeck.tui.app import Console


SEPARATE_KEY = "s"
CONFIRMATION_KEY = "c"
BESIDE_KEY = "b"
ANSWERS_KEY = "a"
CHANGING_KEYS = (SEPARATE_KEY, CONFIRMATION_KEY, BESIDE_KEY, ANSWERS_KEY, TOGGLE_KEY)
"""They confirm nothing: the plan is changed and shown again."""
Planner = Callable[[Experiment], Awaitable[Schedule]]


def _separated(experiment: Experiment) -> Experiment:
    baseline, trial = experiment.sides
    trials = trials_of(baseline, [[edit] for edit in trial.own_edits])
    return replace(experiment, sides=[baseline, *distinct_trials(baseline, trials)], launches=CONFIRMING_LAUNCHES)


def _verb(planned: Schedule) -> str:
    return "tune" if planned.experiment.tuner else "compare"


def answers_key(experiment: Experiment) -> dict[str, str]:
    return {ANSWERS_KEY: "forbid changed answers" if experiment.allows_changed_answers else "allow changed answers"}


def _plan_keys(planned: Schedule) -> dict[str, str]:
    experiment = planned.experiment
    plans = [*planned.plans, planned.overall]
    keys = confirming_keys(_verb(planned), any(plan.refusal for plan in plans), any(plan.errors for plan in plans))
    beside_key = {}
    if experiment.is_beside or planned.overall.fallbacks:
        beside_key[BESIDE_KEY] = "in place" if experiment.is_beside else "beside"
    if experiment.tuner:
        return keys | beside_key | answers_key(experiment)
    if experiment.tries_first and len(experiment.sides) == 2 and len(experiment.sides[1].own_edits) > 1:
        keys[SEPARATE_KEY] = "each edit separately"
    elif experiment.tries_first:
        keys[CONFIRMATION_KEY] = "do not confirm" if experiment.confirms else "confirm too"
    keys |= beside_key
    if not experiment.is_beside:
        keys |= rollback_key(planned.overall.rollback.enabled)
    return keys


def _changed_by(key: str, experiment: Experiment) -> Experiment:
    if key == SEPARATE_KEY:
        return _separated(experiment)
    if key == CONFIRMATION_KEY:
        return replace(experiment, launches=0 if experiment.confirms else CONFIRMING_LAUNCHES)
    if key == ANSWERS_KEY:
        return replace(experiment, allows_changed_answers=not experiment.allows_changed_answers)
    return replace(experiment, is_beside=not experiment.is_beside)


async def _changed_plan(app: "Console", planned: Schedule, key: str, plan_again: Planner) -> Schedule:
    """A change that is refused leaves the plan as it was."""
    try:
        with app.working("checking the trials of", cancellable=True):
            return await plan_again(_changed_by(key, planned.experiment))
    except RefusedError as error:
        await app.show("The plan stays as it was", functools.partial(wrapped, error.problem))
        return planned


async def resumed_beside(session: Session, planned: Schedule, plan_again: Planner) -> Schedule:
    """A comparison that was interrupted beside the live server resumes there. Any other plan stays as it is."""
    last = session.lead_archive.comparison
    if last and not (last.finished or planned.is_resumed):
        with contextlib.suppress(RefusedError):
            beside = await plan_again(replace(planned.experiment, is_beside=True))
            return beside if beside.is_resumed else planned
    return planned


async def confirmed_plan(app: "Console", planned: Schedule, plan_again: Planner) -> tuple[str, Schedule] | None:
    """Returns the confirming key and the plan as it was on screen, or None if the operator cancels."""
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
