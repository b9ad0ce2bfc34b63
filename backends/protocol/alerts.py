"""A server's limits, its alert command, and the events that a node records."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from servedeck.backends.protocol.codec import unknown_keys

EventKind = Literal[
    "launched",
    "ready",
    "stopped",
    "failed",
    "stalled",
    "limit_broken",
    "gpu_trouble",
    "recovered",
    "xid",
    "benchmark",
    "alert_failed",
    "test",
]
ALERT_KINDS: tuple[EventKind, ...] = ("failed", "stalled", "limit_broken", "gpu_trouble", "recovered")
"""These run a profile's on_alert. An Xid on one of the server's own GPUs is `gpu_trouble`, and `xid` on any other."""


@dataclass(frozen=True)
class Limits:
    """A profile's [slo]."""

    ttft_s: float | None = None
    tpot_s: float | None = None
    e2e_s: float | None = None
    target_pct: float = 95
    """The share of requests that must meet each limit."""
    errors_pct: float = 5

    @property
    def limits_times(self) -> bool:
        return bool(self.ttft_s or self.tpot_s or self.e2e_s)


@dataclass(frozen=True)
class Alerting:
    """alerting.json. The command can hold a pager's key, so the file is private and never leaves the node."""

    limits: Limits = Limits()
    command: list[str] = field(default_factory=list, repr=False)
    profile: str = ""
    """The name of the profile that these settings came from."""
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class ServerEvent:
    """Something that happened to a server or its GPUs."""

    time: float
    kind: EventKind
    message: str
    run: int | None = None
    port: int | None = None
    profile: str | None = None
    recovered_from: EventKind | None = None
    cause: str | None = None
    gpu: int | None = None
    xid: int | None = None
