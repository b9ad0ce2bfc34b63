"""Plans an experiment: which launches it still needs, how long they take, and what will be running at the end."""

import statistics
from dataclasses import dataclass, replace
from typing import Self

from servedeck.backends.measure import stats, storing
from servedeck.backends.measure.beside import Place, find_place
from servedeck.backends.measure.experiment import Experiment
from servedeck.backends.measure.launches import PastLaunch, past_launches
from servedeck.backends.measure.resuming import resume_key, reusable_part, why_it_cannot_resume
from servedeck.backends.measure.time_estimates import fingerprint_s, guessed_level_s, timed_level_s
from servedeck.backends.measure.verdicts import measured_launch
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.outcomes import Outcome
from servedeck.backends.operations.planning import check_launch, in_flight_warnings, with_current_load
from servedeck.backends.operations.plans import Plan
from servedeck.backends.operations.rollback_plans import with_relaunches, without_rollback
from servedeck.backends.operations.server_specs import port_of
from servedeck.backends.operations.setups import Setup, can_detect_changes, install_differences
from servedeck.backends.protocol.operations.measuring import FindComparisons
from servedeck.backends.protocol.operations.runs import RunsOf
from servedeck.backends.protocol.results import AbResult, MeasuredLaunch
from servedeck.backends.protocol.states import Role
from servedeck.backends.runs.run import FlagChange
from servedeck.backends.runs.speeds import Load, value_of
from servedeck.profiles.errors import RefusedError

STALE_AFTER_S = 86400
"""How long a stored measurement stands for the baseline where a change of code or model could not be detected."""
BETWEEN_LAUNCHES_S = 3


@dataclass(frozen=True)
class Schedule:
    """An experiment with its plans, ready to be confirmed."""

    experiment: Experiment
    plans: list[Plan]
    """One for each side, made before anything is stopped."""
    overall: Plan
    """One plan for the whole experiment: every server that any side stops, and the rollback to those."""
    result: AbResult
    """The result so far: the baseline's stored measurement, or the launches of an interrupted attempt."""
    running: Server | None = None
    """A server that is the baseline already, and is measured without a restart."""
    place: Place | None = None
    """Where the trials run, if that is beside the live server."""
    benchmark_s: float = 0
    is_timed: bool = False
    """Whether `benchmark_s` was measured under this load, and is not a guess."""
    answers_s: float = 0
    is_resumed: bool = False
    why_afresh: str = ""
    """Why an interrupted attempt, or a stored measurement of the baseline, is not used."""

    @property
    def is_trying(self) -> bool:
        """Whether it is still in the first stage, in which each trial gets one launch."""
        return self.experiment.tries_first and self.result.sweep is None

    @property
    def trial_launches(self) -> int:
        if not self.is_trying:
            return 0
        return len(self.result.remaining) - 1 if self.running else len(self.result.remaining)

    @property
    def confirming_launches(self) -> int:
        """Launches of each side in the confirmation."""
        return self.experiment.launches

    @property
    def confirming_order(self) -> tuple[int, ...]:
        return tuple(stats.abba(self.confirming_launches)) if self.is_trying else self.result.remaining

    @property
    def ends_stopped(self) -> bool:
        """Whether the server that the trials launch is stopped at the end."""
        return self.place is not None

    @property
    def may_combine(self) -> bool:
        """Whether one more trial may follow, which combines the edits that gained. Only tuning has one."""
        return False

    @property
    def goes_back(self) -> bool:
        """Whether it ends by relaunching what ran before. Unconfirmed trials would otherwise end on the last one."""
        return not self.place and not self.experiment.confirms and len(self.experiment.sides) > 2

    @property
    def launches(self) -> int:
        """All that are still to be made. For tuning it is an upper bound."""
        launches = self.trial_launches + self.may_combine + len(self.confirming_order)
        return launches + 1 if self.goes_back else launches

    @property
    def launch_s(self) -> float:
        """The expected time of one launch. 0 if nothing like it has been launched on this node."""
        to_ready_s = max((launch.expected_s or 0 for plan in self.plans for launch in plan.launches), default=0)
        return to_ready_s + BETWEEN_LAUNCHES_S if to_ready_s else 0

    @property
    def trial_s(self) -> float | None:
        """The expected time of one launch with its benchmark."""
        return self.launch_s + self.benchmark_s if self.launch_s else None

    @property
    def expected_s(self) -> float | None:
        if not self.launch_s:
            return None
        trials = len(self.result.remaining) + self.may_combine if self.is_trying else 0
        measuring_s = (trials + len(self.confirming_order)) * self.benchmark_s
        if self.experiment.answer_prompts:
            fingerprints = trials if self.experiment.tries_first else 2
            measuring_s += fingerprints * self.answers_s
        return self.launch_s * self.launches + measuring_s

    @property
    def dropped_changes(self) -> list[FlagChange]:
        """What the experiment undoes: how the baseline differs from the running server, as after `up --set`."""
        plan = self.plans[0]
        if self.goes_back or self.place or not any(server.alive for server in plan.stops):
            return []
        return [change for launch in plan.launches for change in launch.changes]

    def draft_of(self, side: int) -> Draft:
        draft = self.experiment.sides[side]
        return self.place.moved(draft) if self.place else draft.copy()

    def with_trial(self, trial: Draft) -> Self:
        """Adds a side. It borrows the baseline's plan, and gets its own checks just before its launch."""
        experiment = replace(self.experiment, sides=[*self.experiment.sides, trial])
        return replace(self, experiment=experiment, plans=[*self.plans, self.plans[0]])

    def without_rollback(self) -> Self:
        return replace(self, overall=without_rollback(self.overall))


def _fresh_result(node: Node, experiment: Experiment) -> AbResult:
    sides = len(experiment.sides)
    return AbResult(
        time=node.now(),
        node=node.name,
        run=None,
        hardware=storing.hardware_id(node),
        simulated=node.spec.simulated,
        key=resume_key(experiment),
        metric=experiment.metric,
        concurrency=experiment.concurrency,
        workload=experiment.workload.summary(),
        sides=tuple(experiment.labels()),
        order=tuple(range(sides) if experiment.tries_first else stats.abba(experiment.launches)),
        side_edits=experiment.side_edits(),
        side_answers=(None,) * sides,
        slo=experiment.slo,
        skipped=experiment.tuner.ruled_out if experiment.tuner else None,
    )


def _stored_baseline(planned: Schedule, own: list[PastLaunch], now: float) -> Schedule:
    """Uses the baseline's stored launches in place of a new one.

    They are pooled as in the table, so that both agree.
    """
    result = planned.result
    load = Load.of(result.workload, result.concurrency, result.hardware, result.slo)
    can_tell = can_detect_changes(planned.plans[0].launches[0].facts)
    levels = []
    for launch in own:
        level = launch.usable_level(load)
        is_current = (
            can_tell and can_detect_changes(launch.setup.facts)
        ) or now - launch.lead.record.started < STALE_AFTER_S
        if level and is_current:
            levels.append(level)
    values = tuple(value for level in levels if (value := value_of(level, result.metric)))
    prompts = planned.experiment.answer_prompts
    runs = [launch.lead for launch in own if launch.usable_level(load)] + [launch.lead for launch in own]
    with_answers = next((run for run in runs if prompts is None or prompts.id in run.stored.fingerprints), None)
    if not (values and with_answers):
        return planned
    pooled = measured_launch(0, with_answers.number, levels, result)
    newest = next(one for launch in own for one in launch.benchmarks if load.level_of(one))
    pooled = replace(pooled, value=statistics.geometric_mean(values), pooled_values=values)
    pooled = replace(pooled, capacity=newest.capacity, bottleneck=newest.bottleneck)
    return replace(planned, result=replace(result, launches=(pooled,)))


def _with_baseline(planned: Schedule, past: list[PastLaunch], now: float) -> Schedule:
    """Saves the baseline's launch if a stored measurement or the running server can be used in its place."""
    plan = planned.plans[0]
    wanted = Setup.of_profile(planned.experiment.sides[0].profile, plan.launches[0].facts)
    own = [launch for launch in past if launch.setup.is_same(wanted) and not launch.was_beside]
    planned = _stored_baseline(planned, own, now)
    if planned.result.launches:
        return planned
    for servers in plan.working_stops:
        lead = Outcome(servers).lead
        if Outcome(servers).ready and any(launch.lead.number == lead.run for launch in own):
            return replace(planned, running=lead)
    outdated = next((one for one in past if one.benchmarks and one.setup.is_launched_like(wanted)), None)
    if outdated and (differences := install_differences(outdated.setup.facts, wanted.facts)):
        return replace(planned, why_afresh=f"The profile is measured again: there is now {', '.join(differences)}.")
    return planned


async def _overall_plan(fleet: Fleet, plans: list[Plan], experiment: Experiment, place: Place | None) -> Plan:
    by_id = {server.full_id: server for plan in plans for server in plan.stops}
    stops = await with_current_load(fleet, list(by_id.values()))
    overall = replace(plans[0], stops=stops, findings=[], in_flight=in_flight_warnings(stops))
    if place is None:
        return await with_relaunches(fleet, overall, experiment.sides[0].profile)
    if other := next((server for server in overall.stops if server.name != place.name), None):
        raise RefusedError(f"{other.label} has taken port {place.port}.", "Try again.")
    return without_rollback(overall, "the trials' server is stopped, and the live one was never touched")


def _with_expected_time(plan: Plan, past: list[PastLaunch]) -> Plan:
    """Fills in the launch's time from the profile's runs, since a server beside the live one has none of its own."""
    usual = next((launch.seconds_to_ready for launch in past if launch.lead.is_good), None)
    return replace(plan, launches=[replace(one, expected_s=one.expected_s or usual) for one in plan.launches])


async def _with_interrupted_attempt(fleet: Fleet, planned: Schedule, earlier: list[AbResult]) -> Schedule:
    """Takes over the launches of an interrupted attempt at the same experiment, or says why it cannot."""
    attempt = next((other for other in earlier if other.key == planned.result.key), None)
    if attempt is None or attempt.finished:
        return planned
    kept = reusable_part(attempt, planned.result, planned.experiment)
    if kept is None:
        return planned
    if reason := await why_it_cannot_resume(fleet, kept, planned.plans):
        return replace(planned, why_afresh=f"An interrupted attempt is not resumed: {reason}.")
    return replace(planned, result=replace(kept, left_running=None), is_resumed=True)


def _launch_noise_pct(result: AbResult, earlier: list[AbResult]) -> float | None:
    """How much launches of one set-up have differed on this hardware, under this workload."""
    alike = [other for other in earlier if other.time != result.time and not storing.why_not_comparable(other, result)]
    setups = [values for other in alike for values in other.values_by_side()]
    setups += [list(launch.pooled_values or ()) for launch in result.launches if isinstance(launch, MeasuredLaunch)]
    return stats.launch_spread_pct(setups)


async def check_sides(fleet: Fleet, experiment: Experiment) -> tuple[list[Plan], Place | None]:
    """A plan for each side, and where the sides run if that is beside the live server."""
    if not experiment.is_beside:
        return [await check_launch(fleet, side) for side in experiment.sides], None
    place = await find_place(fleet, experiment.sides)
    return [await check_launch(fleet, place.moved(side)) for side in experiment.sides], place


async def launches_of_baseline(fleet: Fleet, baseline: Draft, plan: Plan) -> list[PastLaunch]:
    role: Role = "router" if baseline.profile.roles else ""
    return await past_launches(fleet.node(plan.lead.spec.node), RunsOf(baseline.name, role, port_of(baseline.profile)))


async def schedule_checked_sides(
    fleet: Fleet,
    experiment: Experiment,
    plans: list[Plan],
    place: Place | None,
    past: list[PastLaunch],
    schedule_type: type[Schedule] = Schedule,
) -> Schedule:
    """The rest of `schedule`, for a caller that has the sides' plans and the past launches already."""
    node = fleet.node(plans[0].lead.spec.node)
    plans = [_with_expected_time(plans[0], past), *plans[1:]]
    result = _fresh_result(node, experiment)
    levels = (None,) if experiment.search else experiment.workload.concurrency
    loads = [Load.of(result.workload, streams, result.hardware, result.slo) for streams in levels]
    timed_s = [timed_level_s(past, load) for load in loads]
    planned = schedule_type(
        experiment,
        plans,
        await _overall_plan(fleet, plans, experiment, place),
        result,
        place=place,
        benchmark_s=sum(seconds or guessed_level_s(past, experiment) for seconds in timed_s),
        is_timed=all(timed_s),
        answers_s=fingerprint_s(past),
    )

    wanted = FindComparisons(hardware=result.hardware, metric=result.metric, concurrency=result.concurrency)
    earlier = [other for other in await node.ask(wanted) if other.slo == result.slo]
    planned = await _with_interrupted_attempt(fleet, planned, earlier)
    # Beside the live server, the baseline is measured in the same place as the trials.
    if experiment.tries_first and not (planned.is_resumed or place):
        planned = _with_baseline(planned, past, node.now())
    result = replace(
        planned.result,
        noise_pct=_launch_noise_pct(planned.result, earlier),
        allows_changed_answers=experiment.allows_changed_answers,
    )
    return replace(planned, result=result)


async def schedule(fleet: Fleet, experiment: Experiment) -> Schedule:
    plans, place = await check_sides(fleet, experiment)
    past = await launches_of_baseline(fleet, experiment.sides[0], plans[0])
    return await schedule_checked_sides(fleet, experiment, plans, place, past)
