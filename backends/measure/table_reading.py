"""Builds the table of experiments from a node's runs and stored results."""

from collections.abc import Iterable
from dataclasses import replace

from servedeck.backends.measure import drift, stats
from servedeck.backends.measure.launches import PastLaunch, past_launches
from servedeck.backends.measure.resuming import RESUMABLE_S
from servedeck.backends.measure.storing import last_comparison, stored_order
from servedeck.backends.measure.table import Measurement, Row, Table, gain_pct
from servedeck.backends.measure.verdicts import HIGHER_IS_BETTER, Responses, why_no_capacity
from servedeck.backends.nodes.node import Node
from servedeck.backends.operations.setups import Setup, install_differences
from servedeck.backends.protocol.answers import AnswersComparison, Fingerprint
from servedeck.backends.protocol.cause_names import cause_name
from servedeck.backends.protocol.facts import Facts
from servedeck.backends.protocol.operations.measuring import ReadFingerprint
from servedeck.backends.protocol.operations.runs import RunsOf
from servedeck.backends.protocol.results import Metric
from servedeck.backends.runs.speeds import Load, LoadChoice, loads_of, value_of
from servedeck.profiles.model import Profile
from servedeck.profiles.values import counted

Compared = dict[tuple[int, int, str], AnswersComparison]
"""A cache of compared answers, by the two runs and the prompts' id. Fingerprints never change."""


def _from_one_place(measurements: list[Measurement], is_beside: bool) -> tuple[Measurement, ...]:
    """Figures from beside the live server are never pooled with the others. `is_beside` says which are preferred."""
    preferred = [one for one in measurements if one.launch.was_beside == is_beside]
    return tuple(preferred or measurements)


def _measurements(launches: Iterable[PastLaunch], load: Load | None, metric: Metric) -> list[Measurement]:
    found = []
    for launch in launches:
        level = launch.usable_level(load) if load else None
        value = value_of(level, metric) if level else None
        if level and value:
            found.append(Measurement(launch, level, value))
    return found


def _by_setup(launches: list[PastLaunch]) -> list[list[PastLaunch]]:
    """Groups launches by set-up.

    A launch that failed at once has no facts, and so matches any install. It must not join two that differ.
    """
    groups: list[list[PastLaunch]] = []
    for launch in launches:
        for group in groups:
            if all(launch.setup.is_same(other.setup) for other in (group[0], _launch_with_facts(group))):
                group.append(launch)
                break
        else:
            groups.append([launch])
    return groups


def _launch_with_facts(group: list[PastLaunch]) -> PastLaunch:
    return max(group, key=lambda launch: launch.setup.facts.code is not None)


def _problem_under_load(row: Row, load: Load) -> str:
    if not load.slo:  # at capacity, failed requests have already counted against the limits
        newest_levels = [level for launch in row.launches for level in launch.levels(load)[:1]]
        errors = sum(level.errors for level in newest_levels)
        return counted(errors, "failed request") if errors else ""
    searches = [result for launch in row.launches for result in launch.benchmarks if load.is_measured_by(result)]
    reason = why_no_capacity(searches[0].capacity) if searches else ""
    return reason.removeprefix("it ").removeprefix("was ")


def _problem(row: Row, profile: Row, load: Load | None) -> str:
    if row.cause:
        return "failed" if row.cause == "unknown" else cause_name(row.cause)
    if load and (problem := _problem_under_load(row, load)):
        return problem
    responses = Responses.of(row.levels)
    if row is not profile and profile.levels and responses.has_excess_over(Responses.of(profile.levels)):
        return counted(responses.suspect, "suspect response")
    return ""


def _row(group: list[PastLaunch], saved: Setup, load: Load | None, metric: Metric) -> Row:
    setup = _launch_with_facts(group).setup
    keys = [f"other {key}" for key in setup.launch_differences(saved)]
    return Row(
        setup,
        tuple(group),
        edits=tuple(setup.edits_from(saved)),
        other_differences=(*keys, *install_differences(saved.facts, setup.facts)),
        measurements=_from_one_place(_measurements(group, load, metric), is_beside=False),
    )


async def _answers(node: Node, profile: Row, row: Row, compared: Compared) -> AnswersComparison | None:
    """Compares the row's answers with the profile's, using the newest two launches that had the same prompts."""
    for launch in row.launches:
        for earlier in profile.launches:
            for prompts_id in sorted(set(launch.lead.stored.fingerprints) & set(earlier.lead.stored.fingerprints)):
                key = (earlier.lead.number, launch.lead.number, prompts_id)
                if key not in compared:
                    a = await node.ask(ReadFingerprint(earlier.lead.number, prompts_id))
                    b = await node.ask(ReadFingerprint(launch.lead.number, prompts_id))
                    compared[key] = _comparison(a, b)
                return compared[key]
    return None


def _comparison(profile: Fingerprint | None, own: Fingerprint | None) -> AnswersComparison:
    if profile is None or own is None:
        return drift.unknown("a stored fingerprint cannot be read")
    return drift.compare(profile, own, ("the profile", "this set-up"))


def _rank(row: Row, metric: Metric) -> tuple[bool, float, float]:
    """Sorts by change before value, since a row that ran beside the live server has a baseline of its own."""
    value = row.value or 0
    return row.value is None, -gain_pct(row, metric), -value if HIGHER_IS_BETTER[metric] else value


async def _runs_of_unfinished_tuning(node: Node, server: RunsOf) -> set[int | None]:
    """Empty unless the server's last comparison is a tuning that is still running, or can be resumed."""
    last = await last_comparison(node, server)
    if last is None or last.finished or not last.is_tuning or node.now() - last.time > RESUMABLE_S:
        return set()
    trials = last.sweep or last
    return {launch.run for launch in (*trials.launches, *last.launches)}


async def read_table(
    node: Node,
    server: RunsOf,
    saved_profile: Profile,
    wanted: LoadChoice | None = None,
    compared: Compared | None = None,
) -> Table:
    wanted = wanted or LoadChoice()
    compared = {} if compared is None else compared
    launches = await past_launches(node, server)
    benchmarks = [result for launch in launches for result in launch.benchmarks]
    loads = loads_of(sorted(benchmarks, key=stored_order, reverse=True))
    load = wanted.among(loads)
    metric = wanted.metric or (load.usual_metric if load else "decode_tok_s")
    groups = _by_setup(launches)
    saved = Setup.of_profile(saved_profile, Facts())
    own = next((group for group in groups if group[0].setup.is_launched_like(saved)), None)
    if own:
        saved = replace(saved, facts=_launch_with_facts(own).setup.facts)
    profile = _row(own, saved, load, metric) if own else Row(saved, (), (), (), ())
    rows = [replace(profile, problem=_problem(profile, profile, load))]
    for group in groups:
        row = _row(group, saved, load, metric)
        row = replace(row, problem=_problem(row, profile, load))
        if group is own or row.is_profile or not (row.values or row.problem):
            continue
        against = _from_one_place(_measurements(profile.launches, load, metric), row.was_beside)
        if row.values and against:
            change = stats.compare([one.value for one in against], row.values, HIGHER_IS_BETTER[metric])
            row = replace(row, change=change)
        rows.append(replace(row, answers=await _answers(node, profile, row, compared)))
    rows.sort(key=lambda row: _rank(row, metric))
    tuning_runs = await _runs_of_unfinished_tuning(node, server)
    is_being_tuned = any(one.launch.lead.number in tuning_runs for row in rows for one in row.measurements)
    return Table(server.name, load, tuple(loads), metric, tuple(rows), node.spec.simulated, is_being_tuned)
