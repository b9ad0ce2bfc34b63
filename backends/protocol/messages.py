"""What an agent is told when it starts, and the events that it then sends unasked."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, Union

from servedeck.backends.protocol.deltas import Delta
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.traffic import Serving

SAMPLE_S = 1.0


@dataclass(frozen=True)
class AgentSettings:
    engines: dict[str, EngineTraits]
    user: str
    state_dir: str = ""
    readonly: bool = False
    env: dict[str, str] = field(default_factory=dict)
    url_only: bool = False
    """For a URL, the agent runs beside the console, and only polls and generates load."""
    sample_s: float = SAMPLE_S
    """The time between two samples, unless a server is being launched."""


@dataclass(frozen=True)
class Hello:
    """The agent's first event, which describes the node."""

    hostname: str = ""
    login: str = ""
    python: str = ""
    utc_offset: int = 0
    has_proc: bool = True
    state_dir: str = ""
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Sample:
    """The changes since the last sample to the node's `NodeReading`, each `GpuReading` and each `ServerReading`."""

    time: float
    node: Delta
    gpus: list[Delta]
    servers: dict[str, Delta]


PieceKind = Literal["text", "gap", "reset", "restarted"]
"""A `gap` is a range that was not sent.

After a `reset` the log is read from scratch. `restarted` means that the file was rotated or truncated.
"""


@dataclass(frozen=True)
class LogPiece:
    kind: PieceKind
    start: int = 0
    end: int = 0
    text: str = ""
    lines: int | None = None
    """The number of lines in a gap, if they were counted."""


@dataclass(frozen=True)
class LogPosition:
    """Where to go on reading after a lost link."""

    end: int
    inode: int | None = None


@dataclass(frozen=True)
class LogGrew:
    server: str
    pieces: list[LogPiece]
    position: LogPosition


@dataclass(frozen=True)
class Polled:
    """Sent when a ready server's figures have changed."""

    server: str
    serving: Serving


@dataclass(frozen=True)
class Tick:
    """Stands in for a sample where the agent serves a URL."""


@dataclass(frozen=True)
class Trouble:
    """A sample could not be taken."""

    message: str


Event = Union[Hello, Sample, LogGrew, Polled, Tick, Trouble]
EVENTS: dict[str, type[Event]] = {kind.__name__: kind for kind in (Hello, Sample, LogGrew, Polled, Tick, Trouble)}
