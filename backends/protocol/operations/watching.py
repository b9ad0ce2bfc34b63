"""Operations on the node's present servers: following, asking and reading their logs."""

from __future__ import annotations

from dataclasses import dataclass, field

from servedeck.backends.protocol.engines import Metering, ReadyCheck
from servedeck.backends.protocol.messages import LogPiece, LogPosition
from servedeck.backends.protocol.operations.base import Query, Target
from servedeck.backends.protocol.readings import ProcessInfo


@dataclass(frozen=True)
class Refresh(Query[None]):
    """Asks only for a fresh sample."""

    samples_first = True


@dataclass(frozen=True)
class Recall(Query[None]):
    """Lists a server again that was stopped long ago."""

    samples_first = True
    name: str | None
    port: int | None


@dataclass(frozen=True)
class FollowRuns(Query[None]):
    """Keeps these runs in the samples even when others take their place."""

    samples_first = True
    runs: list[int]


@dataclass(frozen=True)
class WatchServer(Query[None]):
    """Has a server's log and figures sent as events. One with no keeper is also asked whether it is ready."""

    needs_shell = False
    target: Target
    ready: ReadyCheck
    metering: Metering
    log_command: list[str] = field(default_factory=list)
    resume: LogPosition | None = None


@dataclass(frozen=True)
class HttpAnswer:
    status: int
    text: str


@dataclass(frozen=True)
class HttpGet(Query[HttpAnswer]):
    """The agent adds the key, and masks the answer."""

    needs_shell = False
    target: Target
    path: str
    timeout: float


@dataclass(frozen=True)
class Verify(Query["str | None"]):
    """Sends a real request. Returns None on success and a message on a timeout; any other failure is an error."""

    needs_shell = False
    target: Target
    check: ReadyCheck
    timeout: float


@dataclass(frozen=True)
class LookAtServing(Query[None]):
    """Polls a watched server now. Its figures are sent as an event before the reply."""

    needs_shell = False
    server: str


@dataclass(frozen=True)
class LogSource:
    """A listed server by its id, or else a past run by its number."""

    server: str | None = None
    run: int | None = None


@dataclass(frozen=True)
class ReadLog(Query[LogPiece]):
    """Up to a megabyte of whole lines from the start of a range, or from its end."""

    source: LogSource
    start: int
    end: int | None = None
    backwards: bool = False


@dataclass(frozen=True)
class SearchLog(Query["list[LogPiece]"]):
    source: LogSource
    text: str
    start: int
    end: int


@dataclass(frozen=True)
class Stack:
    process: ProcessInfo
    text: str


@dataclass(frozen=True)
class DumpStacks(Query["list[Stack]"]):
    """Each rank's Python stack, through py-spy."""

    server: str
    python: str


@dataclass(frozen=True)
class CompletePath(Query["list[str]"]):
    """The node's paths that begin with this text."""

    typed: str
