"""The table of experiments: one row for each set-up that was tried on a server, under one load."""

import shlex
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from servedeck.backends.measure import stats
from servedeck.backends.measure.launches import PastLaunch
from servedeck.backends.measure.verdicts import HIGHER_IS_BETTER
from servedeck.backends.operations.command_line import command_of_run
from servedeck.backends.operations.setups import Setup
from servedeck.backends.protocol.answers import AnswersComparison
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.facts import Facts
from servedeck.backends.protocol.results import METRIC_NAMES, Level, Metric
from servedeck.backends.protocol.states import CauseId
from servedeck.backends.runs.run import Run
from servedeck.backends.runs.speeds import Load
from servedeck.profiles.edits import Edit
from servedeck.profiles.model import Profile
from servedeck.profiles.values import show_value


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


def gain_pct(row: Row, metric: Metric) -> float:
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
            elif row.change.verdict == "provisional" and gain_pct(row, self.metric) > stats.EQUIVALENT_PCT:
                provisional.append(row)
        return next(iter([*confirmed, *provisional]), None)

    def is_behind_profile(self, row: Row) -> bool:
        return gain_pct(row, self.metric) < 0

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
