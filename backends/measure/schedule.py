"""Plans an experiment: which launches it still needs, how long they take, and what will be running at the end."""

import statistics
from dataclasses import dataclass, replace

from servedeck.backends.measure import stats, storing
from servedeck.backends.measure.beside import Place, find_place
from servedeck.backends.measure.experiment import Experiment
from servedeck.backends.measure.launches import PastLaunch, past_launches
from servedeck.backends.measure.verdicts import measured_launch
from servedeck.backends.measure.workload import REQUESTS_PER_STREAM, short_digest
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.outcomes import Outcome
from servedeck.backends.operations.planning import plan_launch, requests_in_flight
from servedeck.backends.operations.plans import Plan
from servedeck.backends.operations.redaction import without_secrets
from servedeck.backends.operations.server_specs import port_of
from servedeck.backends.operations.setups import Setup, install_differences, is_known
from servedeck.backends.operations.way_back import turned_off, with_relaunches
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.operations.measuring import FindComparisons
from servedeck.backends.protocol.operations.runs import ReadRun, RunsOf
from servedeck.backends.protocol.results import AbResult, MeasuredLaunch
from servedeck.backends.protocol.states import Role
from servedeck.backends.runs.run import FlagChange
from servedeck.backends.runs.speeds import Load, value_of
from servedeck.profiles.errors import InputError, RefusedError

FIRST_TOKEN_S = 0.3
TOKEN_S = 0.02
SEARCH_LEVELS = 6
ANSWERS_S = 15
BETWEEN_LAUNCHES_S = 3
RECENT_S = 86400
"""An interrupted experiment resumes within this time. So long, too, a measurement counts whose code is not known."""


@dataclass(frozen=True)
class Schedule:
    """An experiment with its plans, ready to be confirmed."""

    experiment: Experiment
    plans: list[Plan]
    """One for each side, made before anything is stopped."""
    whole: Plan
    """All that the sides stop, with the way back to it."""
    result: AbResult
    """With the launches that it need not make: the baseline's stored one, or those of an interrupted attempt."""
    running: Server | None = None
    """A server that is the baseline already, and is measured without a restart."""
    place: Place | None = None
    benchmark_s: float = 0
    is_timed: bool = False
    """Whether that is from a measurement under this load, and no guess."""
    answers_s: float = ANSWERS_S
    is_resumed: bool = False
    why_afresh: str = ""
    """Why an interrupted attempt, or a stored measurement of the baseline, is not used."""

    @property
    def is_trying(self) -> bool:
        """Whether it has yet to finish its one launch for each trial."""
        return self.experiment.tries_first and self.result.sweep is None

    @property
    def trial_launches(self) -> int:
        if not self.is_trying:
            return 0
        return len(self.result.remaining) - 1 if self.running else len(self.result.remaining)

    @property
    def confirming_order(self) -> tuple[int, ...]:
        if not self.is_trying:
            return self.result.remaining
        tuner = self.experiment.tuner
        return tuple(stats.abba(tuner.launches_to_confirm(self.trial_s) if tuner else self.experiment.launches))

    @property
    def ends_stopped(self) -> bool:
        """Tuning leaves the server as it was, also where that is stopped."""
        was_running = any(server.alive for server in self.whole.stops)
        return self.place is not None or (self.experiment.tuner is not None and not was_running)

    @property
    def may_combine(self) -> bool:
        """Whether the gains of several trials may yet be tried together."""
        tuner = self.experiment.tuner
        if tuner is None or not self.is_trying or len(self.experiment.sides) > len(tuner.candidates) + 1:
            return False
        return tuner.can_combine

    @property
    def goes_back(self) -> bool:
        """Several trials without a confirmation would else end on whichever came last."""
        if self.experiment.tuner:
            return not self.ends_stopped
        return not self.place and not self.experiment.confirms and len(self.experiment.sides) > 2

    @property
    def launches(self) -> int:
        """For tuning, the most."""
        launches = self.trial_launches + self.may_combine + len(self.confirming_order)
        return launches + 1 if self.goes_back else launches

    @property
    def launch_s(self) -> float:
        """0 where nothing like it has been launched here."""
        to_ready_s = max((launch.expected_s or 0 for plan in self.plans for launch in plan.launches), default=0)
        return to_ready_s + BETWEEN_LAUNCHES_S if to_ready_s else 0

    @property
    def trial_s(self) -> float | None:
        """One launch with its benchmark."""
        return self.launch_s + self.benchmark_s if self.launch_s else None

    @property
    def expected_s(self) -> float | None:
        if not self.launch_s:
            return None
        trials = len(self.result.remaining) + self.may_combine if self.is_trying else 0
        fingerprints = trials if self.experiment.tries_first else 2
        answers_s = fingerprints * self.answers_s if self.experiment.answer_prompts else 0
        measuring_s = (trials + len(self.confirming_order)) * self.benchmark_s + answers_s
        return self.launch_s * self.launches + measuring_s

    @property
    def dropped_changes(self) -> list[FlagChange]:
        """How the baseline differs from the server that runs now, as after `up --set`."""
        plan = self.plans[0]
        if self.goes_back or self.place or not any(server.alive for server in plan.stops):
            return []
        return [change for launch in plan.launches for change in launch.changes]

    def draft_of(self, side: int) -> Draft:
        draft = self.experiment.sides[side]
        return self.place.moved(draft) if self.place else draft.copy()

    def with_trial(self, trial: Draft) -> "Schedule":
        """One more side, which stops what the profile does. It is checked when its turn comes."""
        experiment = replace(self.experiment, sides=[*self.experiment.sides, trial])
        return replace(self, experiment=experiment, plans=[*self.plans, self.plans[0]])

    def without_rollback(self) -> "Schedule":
        return replace(self, whole=turned_off(self.whole))


def _key(experiment: Experiment) -> str:
    """The same for an experiment that can resume an interrupted one. Its trials and their confirmation may differ."""
    workload = experiment.workload
    sides = experiment.sides
    if experiment.tries_first:
        sides = [sides[0], sides[1].copy(sides[1].saved)]
    search = experiment.search
    further = [encode(search)] if search else []
    further += ["tune"] if experiment.tuner else []
    return short_digest(
        [
            *further,
            [without_secrets(side.profile).document() for side in sides],
            [workload.summary().id, workload.concurrency, workload.requests],
            None if experiment.tries_first else experiment.launches,
            [experiment.metric, experiment.is_beside],
            experiment.answer_prompts.id if experiment.answer_prompts else None,
        ]
    )


def _fresh_result(node: Node, experiment: Experiment) -> AbResult:
    sides = len(experiment.sides)
    return AbResult(
        time=node.now(),
        node=node.name,
        run=None,
        hardware=storing.hardware_id(node),
        simulated=node.spec.simulated,
        key=_key(experiment),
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


async def _why_it_cannot_resume(fleet: Fleet, attempt: AbResult, plans: list[Plan]) -> str:
    if fleet.node(attempt.node).now() - attempt.time > RECENT_S:
        return "it began over a day ago"
    runs = [(attempt.side_in_experiment(launch.side), launch.run) for launch in attempt.launches]
    runs += [(launch.side, launch.run) for launch in attempt.sweep.launches] if attempt.sweep else []
    for side, run in runs:
        now = plans[min(side, len(plans) - 1)].launches[-1]
        node = fleet.node(now.spec.node)
        try:
            then = await node.ask(ReadRun(run, node.salt)) if run else None
        except InputError:
            return f"run {run} has been removed"
        if then and (differences := install_differences(then.facts, now.facts)):
            return f"there is now {', '.join(differences)}"
    return ""


def _continued(attempt: AbResult, fresh: AbResult, experiment: Experiment) -> AbResult | None:
    """What still holds of an interrupted attempt: all of it, or the trials that both begin with."""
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


def _stored_baseline(planned: Schedule, own: list[PastLaunch], now: float) -> Schedule:
    """Its launches are pooled as in the table, so that both give the same change."""
    result = planned.result
    load = Load.of(result.workload, result.concurrency, result.hardware, result.slo)
    can_tell = is_known(planned.plans[0].launches[0].facts)
    levels = []
    for launch in own:
        level = launch.sound_level(load)
        is_current = (can_tell and is_known(launch.setup.facts)) or now - launch.lead.record.started < RECENT_S
        if level and is_current:
            levels.append(level)
    values = tuple(value for level in levels if (value := value_of(level, result.metric)))
    prompts = planned.experiment.answer_prompts
    runs = [launch.lead for launch in own if launch.sound_level(load)] + [launch.lead for launch in own]
    with_answers = next((run for run in runs if prompts is None or prompts.id in run.stored.fingerprints), None)
    if not (values and with_answers):
        return planned
    pooled = measured_launch(0, with_answers.number, levels, result)
    newest = next(one for launch in own for one in launch.benchmarks if load.level_of(one))
    pooled = replace(pooled, value=statistics.geometric_mean(values), pooled_values=values)
    pooled = replace(pooled, capacity=newest.capacity, bottleneck=newest.bottleneck)
    return replace(planned, result=replace(result, launches=(pooled,)))


def _with_baseline(planned: Schedule, past: list[PastLaunch], now: float) -> Schedule:
    """Spares the baseline's launch where a stored measurement, or the running server, can stand for it."""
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


def _guessed_s(past: list[PastLaunch], experiment: Experiment) -> float:
    """One level or search that has never been timed, from the pace of any benchmark that has."""
    paces_ms = [level.tpot_ms for launch in past for one in launch.benchmarks for level in one.levels if level.tpot_ms]
    token_s = statistics.median(paces_ms) / 1000 if paces_ms else TOKEN_S
    level_s = REQUESTS_PER_STREAM * (FIRST_TOKEN_S + experiment.workload.longest_answer * token_s)
    return level_s * SEARCH_LEVELS if experiment.search else level_s


def _timed_s(past: list[PastLaunch], load: Load) -> float | None:
    """How long measuring a launch has taken. A level's warm-up adds about a quarter, and a trial looks for no rate."""
    timed = []
    for result in (result for launch in past for result in launch.benchmarks if load.is_measured_by(result)):
        if result.capacity:
            timed.append((result.seconds or 0) - sum(level.seconds for level in result.levels if level.rate))
        elif level := load.level_of(result):
            timed.append(level.seconds * 1.25)
    return statistics.median(timed) if timed else None


async def _whole_plan(fleet: Fleet, plans: list[Plan], experiment: Experiment, place: Place | None) -> Plan:
    stops = list({server.full_id: server for plan in plans for server in plan.stops}.values())
    whole = replace(plans[0], stops=stops, findings=[], in_flight=await requests_in_flight(fleet, stops))
    if place is None:
        return await with_relaunches(fleet, whole, experiment.sides[0].profile)
    if stranger := next((server for server in whole.stops if server.name != place.name), None):
        raise RefusedError(f"{stranger.label} has taken port {place.port}.", "Try again.")
    return turned_off(whole, "the trials' server is stopped, and the live one was never touched")


def _with_expected_time(plan: Plan, past: list[PastLaunch]) -> Plan:
    """The trials' own server has no earlier launch to go by."""
    usual = next((launch.seconds_to_ready for launch in past if launch.lead.is_good), None)
    return replace(plan, launches=[replace(one, expected_s=one.expected_s or usual) for one in plan.launches])


async def schedule(fleet: Fleet, experiment: Experiment, plans_in_place: list[Plan] | None = None) -> Schedule:
    """`plans_in_place` are those of its sides, where the caller has made them already."""
    baseline = experiment.sides[0]
    place = await find_place(fleet, experiment.sides) if experiment.is_beside else None
    if place:
        plans = [await plan_launch(fleet, place.moved(side)) for side in experiment.sides]
    else:
        plans = plans_in_place or [await plan_launch(fleet, side) for side in experiment.sides]
    plans = [replace(plan, in_flight=[]) for plan in plans]  # the whole plan warns of those, once
    node = fleet.node(plans[0].lead.spec.node)
    role: Role = "router" if baseline.profile.roles else ""
    past = await past_launches(node, RunsOf(baseline.name, role, port_of(baseline.profile)))
    plans[0] = _with_expected_time(plans[0], past)
    result = _fresh_result(node, experiment)
    levels = (None,) if experiment.search else experiment.workload.concurrency
    timed_s = [_timed_s(past, Load.of(result.workload, streams, result.hardware, result.slo)) for streams in levels]
    planned = Schedule(
        experiment,
        plans,
        await _whole_plan(fleet, plans, experiment, place),
        result,
        place=place,
        benchmark_s=sum(seconds or _guessed_s(past, experiment) for seconds in timed_s),
        is_timed=all(timed_s),
        answers_s=next((one.answers_s for launch in past for one in launch.benchmarks if one.answers_s), ANSWERS_S),
    )
    wanted = FindComparisons(hardware=result.hardware, metric=result.metric, concurrency=result.concurrency)
    earlier = [other for other in await node.ask(wanted) if other.slo == result.slo]
    attempt = next((other for other in earlier if other.key == result.key), None)
    continued = _continued(attempt, result, experiment) if attempt and not attempt.finished else None
    if continued:
        if reason := await _why_it_cannot_resume(fleet, continued, plans):
            planned = replace(planned, why_afresh=f"An interrupted attempt is not resumed: {reason}.")
        else:
            planned = replace(planned, result=replace(continued, left_running=None), is_resumed=True)
    # Beside the live server, the baseline is measured in the same place as the trials.
    if experiment.tries_first and not (planned.is_resumed or place):
        planned = _with_baseline(planned, past, node.now())
    alike = [one for one in earlier if one.time != planned.result.time and not storing.why_not_comparable(one, result)]
    setups = [values for other in alike for values in other.values_by_side()]
    setups += [list(one.pooled_values or ()) for one in planned.result.launches if isinstance(one, MeasuredLaunch)]
    noise_pct = stats.launch_spread_pct(setups)
    allowed = experiment.allows_changed_answers
    return replace(planned, result=replace(planned.result, noise_pct=noise_pct, allows_changed_answers=allowed))
