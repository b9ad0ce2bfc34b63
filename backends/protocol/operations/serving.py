"""Operations on a server once it is ready: using it, and reading or starting its history."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Optional

from servedeck.backends.protocol.alerts import Alerting, ServerEvent
from servedeck.backends.protocol.engines import Metering, ReadyCheck, Route
from servedeck.backends.protocol.operations.base import Change, LongChange, Query, Target
from servedeck.backends.protocol.operations.watching import LogSource
from servedeck.backends.protocol.states import Role
from servedeck.backends.protocol.traffic import Period


@dataclass(frozen=True)
class ApiAddress:
    """Where a server's API is, as seen on its node."""

    host: str
    port: int
    is_loopback_only: bool
    is_on_every_address: bool
    tls: bool
    prefix: str
    needs_key: bool
    models: list[str]


@dataclass(frozen=True)
class FindApi(Query[ApiAddress]):
    needs_shell = False
    target: Target


@dataclass(frozen=True)
class AnswerPiece:
    text: str = ""
    reasoning: str = ""


@dataclass(frozen=True)
class CalledTool:
    name: str
    arguments: str


@dataclass(frozen=True)
class ModelAnswer:
    """A model's answer. Its fields have the names that the JSON interface uses."""

    text: str
    reasoning: str
    tool_calls: list[CalledTool]
    ttft_ms: float | None
    decode_tok_s: float | None
    finish_reason: str | None
    model: str
    output_tokens: int | None
    error: str | None
    """Why the answer broke off, or never began."""


@dataclass(frozen=True)
class AskModel(LongChange[ModelAnswer, AnswerPiece]):
    """One streamed chat request. The agent adds the model's name and the key."""

    needs_shell = False
    target: Target
    body: dict[str, Any]
    harmful_sleep: list[Route]
    patience_s: float
    """How long to wait for each token."""


@dataclass(frozen=True)
class OpenTunnel(Change[int]):
    """A connection to a server's port, whose bytes pass as they are. No key is added. The result is its number."""

    server: str


@dataclass(frozen=True)
class ReadTunnel(Change[str]):
    """Waits for the next bytes, which come as base64. They are empty at the end."""

    tunnel: int


@dataclass(frozen=True)
class WriteTunnel(Change[None]):
    """Sends bytes. An empty write closes the sending half of the connection."""

    tunnel: int
    base64: str


@dataclass(frozen=True)
class CloseTunnel(Change[None]):
    tunnel: int


@dataclass(frozen=True)
class RecordedSpan:
    periods: list[Period]
    events: list[ServerEvent]


@dataclass(frozen=True)
class ReadHistory(Query[RecordedSpan]):
    """Reads the history of one run, or else of all runs of a profile's name and role, or of a port."""

    since: float
    until: float
    most_periods: int
    run: int | None = None
    name: str = ""
    role: Role = ""
    port: int | None = None


@dataclass(frozen=True)
class FindInLog(Query[Optional[int]]):
    """The offset of the first line of that time or later, else the log's end. None where its lines have no times."""

    source: LogSource
    time: float


@dataclass(frozen=True)
class StartWatch(Change[bool]):
    """Gives a server a keeper, and returns False if it had one already. `alerting` replaces the run's settings."""

    server: str
    ready: ReadyCheck
    metering: Metering
    alerting: Alerting | None = field(default=None, repr=False)


@dataclass(frozen=True)
class StopWatch(Change[bool]):
    """Says whether there was a watch to stop."""

    server: str


@dataclass(frozen=True)
class SendTestAlert(Change[None]):
    server: str
