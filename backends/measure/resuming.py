"""Decides whether an interrupted experiment can resume, and which of its launches are kept."""

from dataclasses import replace

from servedeck.backends.measure.experiment import Experiment
from servedeck.backends.measure.workload import short_digest
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations.plans import Plan
from servedeck.backends.operations.redaction import without_secrets
from servedeck.backends.operations.setups import install_differences
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.operations.runs import ReadRun
from servedeck.backends.protocol.results import AbResult
from servedeck.profiles.errors import InputError

RESUMABLE_S = 86400
"""How long after its start an interrupted experiment can resume."""


def resume_key(experiment: Experiment) -> str:
    """Identifies an experiment, to find an interrupted attempt at it. With `tries_first`, its trials may differ."""
    workload = experiment.workload
    sides = experiment.sides
    if experiment.tries_first:
        sides = [sides[0], sides[1].copy(sides[1].saved)]
    optional_parts = [encode(experiment.search)] if experiment.search else []
    if experiment.tuner:
        optional_parts.append("tune")
    return short_digest(
        [
            *optional_parts,
            [without_secrets(side.profile).document() for side in sides],
            [workload.summary().id, workload.concurrency, workload.requests],
            None if experiment.tries_first else experiment.launches,
            [experiment.metric, experiment.is_beside],
            experiment.answer_prompts.id if experiment.answer_prompts else None,
        ]
    )


async def why_it_cannot_resume(fleet: Fleet, attempt: AbResult, plans: list[Plan]) -> str:
    if fleet.node(attempt.node).now() - attempt.time > RESUMABLE_S:
        return "it began over a day ago"
    runs = [(attempt.side_in_experiment(launch.side), launch.run) for launch in attempt.launches]
    if attempt.sweep:
        runs += [(launch.side, launch.run) for launch in attempt.sweep.launches]
    for side, run in runs:
        planned = plans[min(side, len(plans) - 1)].launches[-1]
        node = fleet.node(planned.spec.node)
        try:
            stored = await node.ask(ReadRun(run, node.salt)) if run else None
        except InputError:
            return f"run {run} has been removed"
        if stored and (differences := install_differences(stored.facts, planned.facts)):
            return f"there is now {', '.join(differences)}"
    return ""


def reusable_part(attempt: AbResult, fresh: AbResult, experiment: Experiment) -> AbResult | None:
    """What can be kept of an interrupted attempt: all of it, the trials that both begin with, or nothing."""
    if not experiment.tries_first:
        return attempt
    trials = attempt.sweep or attempt
    assert fresh.side_edits and fresh.side_answers
    if experiment.tuner:
        return attempt if (trials.side_edits or ())[: len(fresh.side_edits)] == fresh.side_edits else None
    if trials.side_edits == fresh.side_edits and (not attempt.sweep or len(attempt.order) == 2 * experiment.launches):
        return attempt
    kept = 0
    for _, old, new in zip(trials.launches, trials.side_edits or (), fresh.side_edits, strict=False):
        if old != new:
            break
        kept += 1
    if kept < 2:  # the baseline alone is found among the stored measurements
        return None
    side_answers = (*(trials.side_answers or ())[:kept], *fresh.side_answers[kept:])
    return replace(fresh, time=attempt.time, launches=trials.launches[:kept], side_answers=side_answers)
