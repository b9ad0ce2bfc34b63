"""Operations on run records."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from servedeck.backends.protocol.engines import EffectiveSettings
from servedeck.backends.protocol.facts import Facts
from servedeck.backends.protocol.messages import LogPiece
from servedeck.backends.protocol.operations.base import Change, Query
from servedeck.backends.protocol.records import Notes, ProcessRecord, RunRecord, RunStatus
from servedeck.backends.protocol.report import Report
from servedeck.backends.protocol.states import Role
from servedeck.backends.protocol.summary import Summary

TRIAL_SUFFIX = "+trial"
"""Appended to a profile's name, to name the server that runs its trials beside the live one."""


def trial_server_name(profile: str, port: int | None) -> str:
    return (profile or str(port)) + TRIAL_SUFFIX


@dataclass(frozen=True)
class StoredRun:
    """A run's record as it may leave the node. `record` is None where that part is damaged or from a newer release."""

    run: int
    record: RunRecord | None = None
    status: RunStatus = field(default_factory=RunStatus)
    process: ProcessRecord | None = None
    facts: Facts = field(default_factory=Facts)
    effective: EffectiveSettings | None = None
    summary: Summary | None = None
    notes: Notes = field(default_factory=Notes)
    secret_prints: dict[str, str] = field(default_factory=dict)
    """A salted hash of each secret and variable, by which one console can tell whether two runs differ."""
    log_bytes: int = 0
    withheld: bool = False
    fingerprints: list[str] = field(default_factory=list)
    """The ids of the sets of prompts that it has answers to."""


@dataclass(frozen=True)
class RunsOf:
    """Identifies one server across its runs."""

    name: str
    role: Role
    port: int | None

    def is_same_server(self, other: RunsOf) -> bool:
        """Profiles match by name and role, on any port. If either has no profile, the ports must match."""
        if self.name and other.name:
            return (other.name, other.role) == (self.name, self.role)
        return other.port is not None and other.port == self.port

    def includes(self, record: RunRecord, port: int | None) -> bool:
        return self.is_same_server(RunsOf(record.name, record.role, port))


@dataclass(frozen=True)
class RunFilter:
    """A run must meet every condition that is given."""

    name: str | None = None
    role: Role | None = None
    engine: str | None = None
    deployment: str | None = None
    port: int | None = None
    command: list[str] | None = None
    """The words that its command line begins with."""
    argument: str | None = None
    came_up: bool | None = None
    has: Literal["process", "facts"] | None = None
    of: RunsOf | None = None


@dataclass(frozen=True)
class RunPage:
    runs: list[StoredRun]
    total: int
    """The number of runs on the node, or of the server's runs if the filter names a server."""
    baseline: int | None


@dataclass(frozen=True)
class FindRuns(Query[RunPage]):
    """The newest runs that meet a filter, out of all that the node has."""

    salt: str
    limit: int
    before: int | None
    where: RunFilter


@dataclass(frozen=True)
class ReadRun(Query[StoredRun]):
    run: int
    salt: str


@dataclass(frozen=True)
class JudgedRun:
    report: Report
    log: list[LogPiece]
    """The beginning and the end of its log."""


@dataclass(frozen=True)
class JudgeRun(Query[JudgedRun]):
    """Reads a past run's log again, so that its diagnosis is this version's."""

    run: int


@dataclass(frozen=True)
class SkippedFiles(Query["dict[str, str]"]):
    """The stored files that this agent could not use, each with the reason."""


@dataclass(frozen=True)
class DiskUse(Query[int]):
    pass


@dataclass(frozen=True)
class StoreSummary(Change[None]):
    run: int
    summary: Summary


@dataclass(frozen=True)
class StoreEffective(Change[None]):
    run: int
    effective: EffectiveSettings


@dataclass(frozen=True)
class SetNote(Change[None]):
    run: int
    note: str


@dataclass(frozen=True)
class AcceptAnswers(Change[None]):
    """Lets the set-up of these runs win although its answers changed."""

    runs: list[int]


@dataclass(frozen=True)
class HideRuns(Change[None]):
    """Hides runs from the table of experiments, or shows them again."""

    runs: list[int]
    is_hidden: bool


@dataclass(frozen=True)
class CapLog(Change[None]):
    run: int
    keep_bytes: int


@dataclass(frozen=True)
class MarkImported(Change[None]):
    """From now on the profile of that name gets its secrets from this run, wherever it is launched on the node."""

    run: int
    name: str


@dataclass(frozen=True)
class ForgetInherited(Change[None]):
    """Deletes what was stored only so that a rollback could bring a run back, such as its inherited variables."""

    run: int


@dataclass(frozen=True)
class SetBaseline(Change[None]):
    run: int | None


@dataclass(frozen=True)
class Prune(Change["list[int]"]):
    """Returns the runs that could be deleted.

    Given those as `confirmed`, it deletes them and returns those that it did.
    """

    keep: int
    confirmed: list[int] | None = None
