"""The table of experiments: one row for each set-up that was tried on a server, under one load."""

import shlex
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from servedeck.backends.measure import drift, stats
from servedeck.backends.measure.launches import PastLaunch, past_launches
from servedeck.backends.measure.resuming import RESUMABLE_S
from servedeck.backends.measure.storing import last_comparison, stored_order
from servedeck.backends.measure.verdicts import HIGHER_IS_BETTER, Responses, why_no_capacity
from servedeck.backends.nodes.node import Node
from servedeck.backends.operations.command_line import command_of_run
from servedeck.backends.operations.setups import Setup, install_differences
from servedeck.backends.protocol.answers import AnswersComparison, Fingerprint
from servedeck.backends.protocol.cause_names import cause_name
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.facts import Facts
from servedeck.backends.protocol.operations.measuring import ReadFingerprint
from servedeck.backends.protocol.operations.runs import RunsOf
from servedeck.backends.protocol.results import METRIC_NAMES, Level, Metric
from servedeck.backends.protocol.states import CauseId
from servedeck.backends.runs.run import Run
from servedeck.backends.runs.speeds import Load, LoadChoice, loads_of, value_of
from servedeck.profiles.edits import Edit
from servedeck.profiles.model import Profile
from servedeck.profiles.values import counted, show_value

Compared = dict[tuple[int, int, str], AnswersComparison]
"""A cache of compared answers, by the two runs and the prompts' id. Fingerprints never change."""


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def edit_label(edit: Edit) -> str:
    if edit.value is None:
        return f"no {edit.key}"
    return edit.key if edit.value is True else f"{edit.key} {show_value(edit.value)}"


@dataclass(frozen=True)
class Measurement:
    """One launch's figures, in which no request failed."""

    launch: PastLaunch
    level: Level
    value: float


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


@dataclass(frozen=True)
class Row:
    """One set-up with its launches, newest first."""

    setup: Setup
    launches: tuple[PastLaunch, ...]
    edits: tuple[Edit, ...]
    """The edits that lead from the saved profile to this set-up."""
    other_differences: tuple[str, ...]
    """The differences that no edit can set: its command, its code, its model's files."""
    measurements: tuple[Measurement, ...]
    change: stats.Change | None = None
    answers: AnswersComparison | None = None
    problem: str = ""
    """Why it has no figure, or why its figure cannot win."""

    @property
    def levels(self) -> list[Level]:
        return [one.level for one in self.measurements]

    @property
    def values(self) -> list[float]:
        return [one.value for one in self.measurements]

    @property
    def was_beside(self) -> bool:
        return any(one.launch.was_beside for one in self.measurements)

    @property
    def is_profile(self) -> bool:
        return not (self.edits or self.other_differences)

    @property
    def label(self) -> str:
        edits = sorted(self.edits, key=lambda edit: edit.value is None)
        return ", ".join([*map(edit_label, edits), *self.other_differences]) or "(the profile)"

    @property
    def runs(self) -> list[int]:
        return sorted(launch.lead.number for launch in self.launches)

    @property
    def latest_run(self) -> Run | None:
        """The newest run that was measured, or else the newest that came up."""
        leads = [one.launch.lead for one in self.measurements] or [launch.lead for launch in self.launches]
        return max(leads, key=lambda run: (run.is_good, run.number), default=None)

    @property
    def value(self) -> float | None:
        return statistics.geometric_mean(self.values) if self.values else None

    @property
    def _failed_run(self) -> Run | None:
        return self.launches[0].failed_run if self.launches else None

    @property
    def cause(self) -> CauseId | None:
        """Why its newest launch failed. None if it did not."""
        if self._failed_run is None:
            return None
        return self._failed_run.summary.cause or "unknown"

    @property
    def error(self) -> str | None:
        """The line of its newest launch's log that shows the cause."""
        if self._failed_run is None:
            return None
        error: dict[str, str] = self._failed_run.summary.unknown.get("error") or {}
        return error.get("quote")

    @property
    def ttft_ms(self) -> float | None:
        return _median(level.ttft_ms.p50 for level in self.levels)

    @property
    def streams(self) -> int | None:
        """The lower median of its launches' streams. It differs between rows only at capacity."""
        streams = [level.concurrency for level in self.levels if level.concurrency]
        return statistics.median_low(streams) if streams else None

    @property
    def accept_length(self) -> float | None:
        return _median(level.accept_length for level in self.levels)

    @property
    def kv_tokens(self) -> int | None:
        pools = (run.summary.kv_tokens for launch in self.launches for run in launch.runs if run.is_good)
        return next(filter(None, pools), None)

    @property
    def memory_mib(self) -> int | None:
        held = (result.memory_mib for launch in self.launches for result in launch.benchmarks)
        return next(filter(None, held), None)

    @property
    def seconds_to_ready(self) -> float | None:
        return _median(launch.seconds_to_ready for launch in self.launches)

    @property
    def accepted_by(self) -> str | None:
        return next(filter(None, (launch.lead.stored.notes.answers_accepted_by for launch in self.launches)), None)

    @property
    def has_changed_answers(self) -> bool:
        """Whether its answers differ from the profile's, and nobody has accepted that."""
        return self.answers is not None and self.answers.verdict == "changed" and not self.accepted_by

    @property
    def is_hidden(self) -> bool:
        """Whether its newest launch was hidden. So launching the set-up again shows the row again."""
        return not self.is_profile and self.launches[0].lead.stored.notes.is_hidden

    @property
    def is_running(self) -> bool:
        leads = [launch.lead for launch in self.launches if not launch.was_beside]
        return any(run.summary.state == "ready" and not run.status.ended for run in leads)

    @property
    def command(self) -> str | None:
        """The command that launches it.

        For a deployment that is `servedeck up`, since each node has its own command.
        """
        run = self.latest_run
        if run is None:
            return None
        if len(run.record.deployment_servers) > 1:
            return shlex.join(["servedeck", "up", run.name, *(f"--set={edit}" for edit in self.edits)])
        return command_of_run(run)

    def document(self) -> dict[str, Any]:
        return {
            "edits": [str(edit) for edit in self.edits],
            "other_differences": list(self.other_differences),
            "runs": self.runs,
            "launches": len(self.values),
            "value": self.value,
            "change_pct": self.change.percent if self.change else None,
            "interval_pct": encode(self.change.interval) if self.change else None,
            "ttft_ms": self.ttft_ms,
            "kv_tokens": self.kv_tokens,
            "memory_mib": self.memory_mib,
            "seconds_to_ready": self.seconds_to_ready,
            "answers": self.answers.verdict if self.answers else None,
            "answers_accepted_by": self.accepted_by,
            "cause": self.cause,
            "problem": self.problem or None,
            "error": self.error,
            "beside": self.was_beside,
            "command": self.command,
            "concurrency": self.streams,
        }


def _gain_pct(row: Row, metric: Metric) -> float:
    if row.change is None:
        return 0
    return row.change.percent if HIGHER_IS_BETTER[metric] else -row.change.percent


@dataclass(frozen=True)
class Table:
    """The rows of one server under one load, the best figure first."""

    name: str
    load: Load | None
    """None until something has been measured."""
    loads: tuple[Load, ...]
    metric: Metric
    all_rows: tuple[Row, ...]
    simulated: bool = False
    is_being_tuned: bool = False
    """An unfinished tuning has measured some of its rows. Their lead may be luck, so no row is the best yet."""

    @property
    def rows(self) -> tuple[Row, ...]:
        return tuple(row for row in self.all_rows if not row.is_hidden)

    @property
    def metric_text(self) -> str:
        name = METRIC_NAMES[self.metric]
        return f"{name} at capacity" if self.load and self.load.slo else name

    @property
    def profile_row(self) -> Row:
        return next(row for row in self.all_rows if row.is_profile)

    @property
    def best(self) -> Row | None:
        """The top row whose interval shows a gain, or else the top one with a provisional gain beyond noise."""
        if self.is_being_tuned:
            return None
        eligible = [row for row in self.rows if not (row.problem or row.has_changed_answers)]
        profile = self.profile_row
        if self.load and self.load.slo and profile.problem and not profile.values:
            return next((row for row in eligible if row.values), None)  # any capacity is more than none
        confirmed = []
        provisional = []
        for row in eligible:
            # A row that is the profile on older code or model files is nothing that an edit could bring back.
            if row.change is None or row.setup.is_launched_like(profile.setup):
                continue
            if row.change.verdict == "faster":
                confirmed.append(row)
            elif row.change.verdict == "provisional" and _gain_pct(row, self.metric) > stats.EQUIVALENT_PCT:
                provisional.append(row)
        return next(iter([*confirmed, *provisional]), None)

    def is_behind_profile(self, row: Row) -> bool:
        return _gain_pct(row, self.metric) < 0

    def is_for(self, saved_profile: Profile) -> bool:
        return self.profile_row.setup.is_launched_like(Setup.of_profile(saved_profile, Facts()))

    def document(self) -> dict[str, Any]:
        load = self.load
        return {
            "profile": self.name or None,
            "workload": {**encode(load.workload), "concurrency": load.concurrency} if load else None,
            "slo": encode(load.slo) if load else None,
            "workloads": [str(one) for one in self.loads],
            "metric": self.metric,
            "rows": [{**row.document(), "best": row is self.best} for row in self.rows],
            "simulated": self.simulated,
        }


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
    return row.value is None, -_gain_pct(row, metric), -value if HIGHER_IS_BETTER[metric] else value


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
