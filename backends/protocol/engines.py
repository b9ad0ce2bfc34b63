"""What an agent is told about an engine, and what it reads from that engine's API."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Dict, Sequence

from servedeck.backends.protocol.codec import unknown_keys
from servedeck.backends.protocol.states import Phase

Settings = Dict[str, Any]
"""An engine's own flags, by the names that it gives them."""


def is_title(argv: Sequence[str]) -> bool:
    """Whether a process has written a title, such as `sglang::router`, over its command line."""
    return len(argv) == 1 and "::" in argv[0] and "/" not in argv[0]


@dataclass(frozen=True)
class EngineTraits:
    """All that an agent knows of an engine, beside its log reader."""

    process: str
    """A pattern for the words before the flags, joined by NUL as in /proc."""
    port: int
    package: str
    launch_markers: tuple[str, ...]
    landmarks: dict[Phase, tuple[str, ...]]
    """The phases that it has, in order, each with the text that begins it."""
    traffic_markers: tuple[str, ...]
    """Log text that shows it serves requests."""
    worker: str
    """A pattern for the names of its essential worker processes. /proc has only their first 15 characters."""
    port_variable: str
    key_variable: str
    key_separator: str
    prefix_flag: str
    model_flags: dict[str, tuple[str, ...]]
    drains_on_term: bool


@dataclass(frozen=True)
class TrialRequest:
    """A request whose answer proves that a server works. With no body it is a GET."""

    path: str
    body: dict[str, Any] | None = None
    expect: str = ""


@dataclass(frozen=True)
class Route:
    """A route whose answer matches `pattern` while the server is in some state, such as asleep."""

    path: str
    pattern: str


@dataclass(frozen=True)
class ReadyCheck:
    """How to tell that a server is ready. One with no `requests` is a follower, which takes none."""

    requests: tuple[TrialRequest, ...] = ()
    """It is enough that one of them is answered."""
    gate: str = ""
    """A route that answers 503 during the warm-up."""
    resting: tuple[Route, ...] = ()
    """Conditions in which it counts as ready, since a request would load or wake a model."""
    otherwise: str = ""
    """The route to try if the model supports none of the `requests`."""
    markers: tuple[str, ...] = ()
    """Log text that shows a follower has joined."""
    announced: tuple[str, ...] = ()
    """Log text that shows a follower's log level is verbose enough for its `markers` to appear."""
    listens: bool = False
    """Whether a follower opens its port once it has joined."""


@dataclass(frozen=True)
class Metering:
    """What a server's meter must know of its flags."""

    engine: str = ""
    """Empty for a server that counts no tokens of its own, such as a router."""
    may_sleep: bool = False
    steps_per_line: int = 1
    """Decode steps between two lines of its log."""


@dataclass(frozen=True)
class EffectiveSettings:
    """What a server runs with, from its API or its log. A run's record keeps it as effective.json."""

    flags: Settings = field(default_factory=dict)
    derived: Settings = field(default_factory=dict)
    kv_tokens: int | None = None
    version: str | None = None
    unknown: dict[str, Any] = unknown_keys()
