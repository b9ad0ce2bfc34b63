"""Chooses the trials of `tune`, and plans them as an experiment."""

from dataclasses import dataclass, replace
from typing import Any

from servedeck.backends.engines.bottlenecks import Launched
from servedeck.backends.engines.tuning import Candidate, Situation
from servedeck.backends.measure.experiment import Experiment, are_launched_alike, trial_with
from servedeck.backends.measure.launches import PastLaunch
from servedeck.backends.measure.schedule import Schedule, check_sides, launches_of_baseline, schedule_checked_sides
from servedeck.backends.measure.tune_schedule import TuneSchedule
from servedeck.backends.measure.tuner import FEWEST_LAUNCHES, Tuner, least_budget_text
from servedeck.backends.measure.verdicts import NOT_COMPARED
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.reports import engine_defaults
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.planning import check_launch
from servedeck.backends.operations.plans import Plan
from servedeck.backends.operations.setups import Setup
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.report import Report
from servedeck.backends.protocol.results import SkippedTrial
from servedeck.backends.runs.lookup import open_run
from servedeck.backends.runs.run import Run
from servedeck.profiles.errors import InputError

USUAL_STREAMS = 16
"""The concurrency to tune for if neither limits nor a concurrency are given."""
_OUT_OF_MEMORY = ("kv_budget_too_small", "oom_weights", "oom_graph_capture", "oom_runtime")


@dataclass(frozen=True)
class NothingToTry:
    """servedeck knows no set-up that could do better under this load."""

    skipped: tuple[SkippedTrial, ...]
    has_come_up: bool = True
    """Whether the profile has ever come up. Until then, the values to start from are unknown."""

    @property
    def sentence(self) -> str:
        if self.has_come_up:
            return "servedeck knows no set-up that could beat your profile under this load, so nothing was launched."
        return "The profile has never come up here as it is saved, so there are no values to start from."

    def document(self) -> dict[str, Any]:
        return {
            "verdict": "inconclusive",
            "sentence": self.sentence,
            "change_pct": None,
            "interval_pct": None,
            "launches": [],
            "edits": [],
            "answers": encode(NOT_COMPARED),
            "skipped": encode(self.skipped),
        }


@dataclass(frozen=True)
class _Trial:
    """A candidate that has passed the checks."""

    candidate: Candidate
    draft: Draft
    plan: Plan


def _last_good_run(baseline: Draft, plan: Plan, past: list[PastLaunch]) -> Run | None:
    wanted = Setup.of_profile(baseline.profile, plan.launches[0].facts)
    return next((one.lead for one in past if one.lead.is_good and one.setup.is_launched_like(wanted)), None)


async def _as_launched(fleet: Fleet, baseline: Draft, plan: Plan, run: Run | None) -> Launched:
    """The baseline's settings, with the effective values of `run` if there is one."""
    launch = plan.launches[0]
    node = fleet.node(launch.spec.node)
    if run is None:
        return Launched(launch.spec.settings, Report(baseline.engine.name))
    if server := next((one for one in node.state.servers if one.run == run.number and one.state == "ready"), None):
        server = await node.with_current_load(server)
        return Launched(server.settings, server.report)
    report = (await open_run(node, run.number)).report or Report(baseline.engine.name)
    return Launched({**baseline.engine.settings_of(run.process.argv), **report.effective}, report)


async def _situation(fleet: Fleet, experiment: Experiment, plan: Plan, good_run: Run | None) -> Situation:
    server = await _as_launched(fleet, experiment.sides[0], plan, good_run)
    state = fleet.node(plan.launches[0].spec.node).state
    workload = experiment.workload
    return Situation(
        server,
        streams=experiment.concurrency,
        input_tokens=workload.rough_input_tokens,
        output_tokens=workload.longest_answer,
        shares_prefix=bool(workload.shared_prefix) or workload.requests_each > 1,
        has_real_text=not workload.ignore_eos,
        has_gpus=bool(state.gpus) and server.settings.get("device") not in ("cpu", "none"),
        cpus=state.host.cpu_count if state.host else None,
        gpu_names=tuple(gpu.name or "" for gpu in state.gpus),
    )


def _why_ruled_out(plan: Plan, baseline: Plan) -> str:
    """Why the checks reject a trial. Errors that the baseline has too are left for the whole plan to report."""
    for problem in plan.errors:
        if problem not in baseline.errors:
            message = problem.message.removeprefix(f"{plan.launches[0].spec.label}: ")
            return message.partition(" Did you mean")[0]  # servedeck chose the flag, so it is no typo
    for launch, own in zip(plan.launches, baseline.launches, strict=False):
        if launch.memory and launch.memory.fails and not (own.memory and own.memory.fails):
            return f"It is not likely to fit. {launch.memory.why}"
    return ""


async def _check_candidates(
    fleet: Fleet, experiment: Experiment, plan: Plan, candidates: list[Candidate]
) -> tuple[list[_Trial], list[SkippedTrial]]:
    """Returns the candidates that pass the checks, and the others with their reasons."""
    baseline = experiment.sides[0]
    kept = []
    skipped = []
    ended_knobs = set()
    for candidate in candidates:
        trial = trial_with(baseline, candidate.edits)
        if are_launched_alike(trial, baseline):
            continue
        if candidate.knob in ended_knobs:
            why = "a smaller step was ruled out"
        elif candidate.changes_answers and not experiment.allows_changed_answers:
            why = "it changes the answers, which --allow-changed-answers permits"
        elif experiment.concurrency and experiment.concurrency <= candidate.needs_streams:
            continue
        else:
            trial_plan = await check_launch(fleet, trial)
            why = _why_ruled_out(trial_plan, plan)
            if not why:
                kept.append(_Trial(candidate, trial, trial_plan))
                continue
        ended_knobs.add(candidate.knob)
        skipped.append(SkippedTrial(replace(experiment, sides=[baseline, trial]).labels()[1], why))
    return kept, skipped


def _earlier_failures(sides: list[Draft], plan: Plan, past: list[PastLaunch]) -> dict[int, str]:
    """The trials whose newest launch, on the same code and model, ran out of GPU memory."""
    failures = {}
    for side, trial in enumerate(sides[1:], 1):
        wanted = Setup.of_profile(trial.profile, plan.launches[0].facts)
        failed = next((launch.failed_run for launch in past if launch.setup.is_same(wanted)), None)
        if failed and failed.summary.cause in _OUT_OF_MEMORY:
            failures[side] = f"it ran out of memory in run {failed.number}"
    return failures


def _require_enough_time(planned: Schedule, budget_s: float | None) -> None:
    """Refuses a budget that the launches alone would exceed.

    The measuring time is a guess, so the plan only warns of it.
    """
    if budget_s and planned.trial_s and planned.is_trying and budget_s < (FEWEST_LAUNCHES - 1) * planned.launch_s:
        raise InputError(
            "The budget is too short for one trial and its confirmation.",
            f"Give it {least_budget_text(planned.trial_s)} or more.",
        )


async def plan_tuning(fleet: Fleet, experiment: Experiment, budget_s: float | None) -> Schedule | NothingToTry:
    """`experiment` has the profile as its only side."""
    baseline = experiment.sides[0]
    if baseline.profile.roles:
        raise InputError("tune chooses no trials for a prefill/decode deployment.", "Name your own with `ab --try`.")
    plan = await check_launch(fleet, baseline)
    past = await launches_of_baseline(fleet, baseline, plan)
    good_run = _last_good_run(baseline, plan, past)
    situation = await _situation(fleet, experiment, plan, good_run)
    if good_run:
        process = good_run.process
        defaults = engine_defaults(baseline.engine, process.argv, process.env, situation.server.report)
        experiment = replace(experiment, engine_defaults=defaults)
    candidates = baseline.engine.advisor.tuning.candidates(situation)
    kept, skipped = await _check_candidates(fleet, experiment, plan, candidates)
    if not kept:
        return NothingToTry(tuple(skipped), has_come_up=good_run is not None)
    sides = [baseline, *(trial.draft for trial in kept)]
    chosen = tuple(trial.candidate for trial in kept)
    tuner = Tuner(chosen, experiment.launches, tuple(skipped), budget_s, _earlier_failures(sides, plan, past))
    experiment = replace(experiment, sides=sides, tuner=tuner)
    plans = [plan, *(trial.plan for trial in kept)]
    place = None
    if experiment.is_beside:
        plans, place = await check_sides(fleet, experiment)
    planned = await schedule_checked_sides(fleet, experiment, plans, place, past, TuneSchedule)
    trials = planned.result.sweep or planned.result
    for edits in (trials.side_edits or ())[len(sides) :]:  # the combined trial of an interrupted attempt
        planned = planned.with_trial(trial_with(baseline, edits))
    if planned.is_trying:
        planned = replace(planned, result=tuner.with_next_trials(planned.result))
        if not planned.result.remaining and len(planned.result.launches) == 1:
            return NothingToTry(planned.result.skipped or ())
    _require_enough_time(planned, budget_s)
    return planned
