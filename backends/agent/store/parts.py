"""The files in a run's folder, each with its type. The private ones never leave the node."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from servedeck.backends.protocol.alerts import Alerting
from servedeck.backends.protocol.codec import unknown_keys
from servedeck.backends.protocol.counts import Counts
from servedeck.backends.protocol.engines import EffectiveSettings
from servedeck.backends.protocol.facts import Facts
from servedeck.backends.protocol.records import Notes, ProcessId, ProcessRecord, RunRecord, RunStatus, StopRecord
from servedeck.backends.protocol.summary import Summary

T = TypeVar("T")


@dataclass(frozen=True)
class StoredSecrets:
    """secrets.json. Other users cannot read it, but its presence tells them that the log may hold a secret."""

    values: dict[str, str] = field(default_factory=dict)
    fingerprints: list[tuple[str, int, str]] = field(default_factory=list)
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class HiddenVariables:
    """variables.json: the variables that the record masks. Only those that a relaunch needs are `kept`."""

    kept: dict[str, str]
    digests: dict[str, str] = field(default_factory=dict)
    process_digests: dict[str, str] = field(default_factory=dict)
    """The digests of the values that the engine's own process got, which a wrapper may have changed."""
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class ExactCommand:
    argv: list[str]
    env: dict[str, str]
    cwd: str


@dataclass(frozen=True)
class ProcessSnapshot:
    """What a rollback needs of a server's process beyond its record."""

    cpus: list[int]
    nice: int
    limits: dict[str, tuple[int, int]]
    command: ExactCommand | None = None
    """The engine's own command. It is set only if the wrapper has changed since the launch."""


@dataclass(frozen=True)
class RecordingKeeper:
    """The process that records a run's traffic."""

    process: ProcessId
    boot: str
    is_watch: bool
    """`watch` started it, so it can be ended while the server runs on."""
    has_left: bool = False
    """It was ended before the server was."""


@dataclass(frozen=True)
class LogCursor:
    """How far a run's log has been copied from its owner's log."""

    time_ns: int
    lines: int = 0
    """How many of the copied lines have exactly that time."""
    size: int = 0
    ahead: int = 0
    """How many later lines the log has already, because an attached client wrote them."""
    markers: list[str] = field(default_factory=list)
    """The launch markers seen so far. If one comes a second time, the next launch has begun."""
    is_complete: bool = False


def is_watched(keeper: RecordingKeeper | None) -> bool:
    return keeper is not None and keeper.is_watch and not keeper.has_left


@dataclass(frozen=True)
class Part(Generic[T]):
    """One file in a run's folder."""

    name: str
    kind: type[T]
    private: bool = False
    required: tuple[str, ...] = ()
    """Keys that the file must have, although the type has a default for them."""


RUN = Part("run", RunRecord, required=("argv", "started"))
PROCESS = Part("process", ProcessRecord)
STATUS = Part("status", RunStatus)
STOP = Part("stop", StopRecord)
FACTS = Part("facts", Facts)
EFFECTIVE = Part("effective", EffectiveSettings)
SUMMARY = Part("summary", Summary)
NOTES = Part("notes", Notes)
SECRETS = Part("secrets", StoredSecrets, private=True)
VARIABLES = Part("variables", HiddenVariables, private=True)
SNAPSHOT = Part("snapshot", ProcessSnapshot, private=True)
ALERTING = Part("alerting", Alerting, private=True)
RECORDING = Part("recording", RecordingKeeper)
LOG_CURSOR = Part("log_cursor", LogCursor)
OWN_TRAFFIC = Part("own_traffic", Counts)
FINGERPRINT_PREFIX = "answers-"
"""A fingerprint's file is named with this and the id of its prompts."""
