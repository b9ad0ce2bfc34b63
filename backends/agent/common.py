"""Types and limits that all of the agent shares."""

from __future__ import annotations

from typing import Any, Dict

Json = Dict[str, Any]

SCOPE_VARIABLE = "SERVEDECK_SCOPE"
"""An agent sees only the servers that have its own value of this variable. It keeps simulated nodes apart."""
CHANGING = {
    "change",
    *("annotate", "set_baseline", "prune", "mark_imported", "forget_inherited"),
}
"""The requests that a read-only console may not make."""


PAUSED = "stopped; it starts again after the probe"
WITHHELD = "its log is withheld, since it may hold secrets that only its owner can mask"
