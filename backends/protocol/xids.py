"""The errors that NVIDIA's driver reports by number."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable

MOST_KEPT = 8
_WORST_FIRST = {
    79: "fallen off the bus",
    48: "uncorrectable memory error",
    95: "uncontained memory error",
    64: "memory could not be remapped",
    119: "firmware timeout",
    120: "firmware error",
    74: "NVLink error",
    94: "contained memory error",
    63: "memory was remapped",
    92: "many corrected memory errors",
}
_OF_THE_PROGRAM = {
    13: "a kernel's exception",
    31: "an illegal memory access",
    43: "a program's fault",
    45: "clean-up after an earlier error or a killed process",
}


@dataclass(frozen=True)
class Xid:
    code: int
    time: float
    """When it was last reported."""

    @property
    def meaning(self) -> str:
        return _WORST_FIRST.get(self.code) or _OF_THE_PROGRAM.get(self.code) or "see NVIDIA's list of Xids"

    @property
    def rank(self) -> int:
        """Lower is worse. An unknown code ranks after the hardware errors, and before those that a program causes."""
        known = [*_WORST_FIRST, None, *_OF_THE_PROGRAM]
        return known.index(self.code if self.code in known else None)


def worst_first(xids: Iterable[Xid]) -> tuple[Xid, ...]:
    """Each number once, with its latest time."""
    latest = {xid.code: xid for xid in sorted(xids, key=lambda xid: xid.time)}
    return tuple(sorted(latest.values(), key=lambda xid: xid.rank))[:MOST_KEPT]
