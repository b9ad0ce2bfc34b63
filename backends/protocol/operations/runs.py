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
"""After a profile's name, for the server that runs its trials beside the live one."""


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
    """For each secret and variable, a value that tells same from different within one console's salt."""
    log_bytes: int = 0
    withheld: bool = False
    fingerprints: list[str] = field(default_factory=list)
    """The ids of the sets of prompts that it has answers to."""


@dataclass(frozen=True)
class RunsOf:
    """One server, whose runs are wanted."""

    name: str
    role: Role
    port: int | None

    def is_same_server(self, other: RunsOf) -> bool:
        """A profile's runs are one server on whichever port. Where either has no profile, the port decides."""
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
    """Of all the node's runs, or of the server's where the filter names one."""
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
    """Its launch and its end."""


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
    """From the table of experiments."""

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
    """Once no rollback can follow, the node need not keep what a run had inherited."""

    run: int


@dataclass(frozen=True)
class SetBaseline(Change[None]):
    run: int | None


@dataclass(frozen=True)
class Prune(Change["list[int]"]):
    """The runs that would go; given those as `confirmed`, the runs that went."""

    keep: int
    confirmed: list[int] | None = None
