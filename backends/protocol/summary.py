"""summary.json: the launch report of the JSON interface, cached once a run has ended."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from servedeck.backends.protocol.codec import unknown_keys
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.states import CauseId, Phase, State


@dataclass(frozen=True)
class Summary:
    """The report's other keys are only ever printed, so they are carried in `unknown`."""

    state: State
    phase: Phase | None = None
    cause: CauseId | None = None
    kv_tokens: int | None = None
    flags: Settings = field(default_factory=dict)
    phase_s: dict[str, float | None] = field(default_factory=dict)
    unknown: dict[str, Any] = unknown_keys()
