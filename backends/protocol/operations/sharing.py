"""Operations by which the operators of one node keep out of each other's way."""

from __future__ import annotations

from dataclasses import dataclass

from servedeck.backends.protocol.operations.base import Change
from servedeck.backends.protocol.sharing import Hold, Presence


@dataclass(frozen=True)
class HoldServers(Change[Hold]):
    """Holds the servers on these ports, or renews one's own hold. Refused where another operator holds one."""

    samples_first = True
    ports: list[int]
    name: str
    """For the activity log."""
    reason: str
    seconds: float


@dataclass(frozen=True)
class ReleaseHold(Change["Hold | None"]):
    """Ends the hold of the operator who is named, and no other. The result is None where there is none."""

    samples_first = True
    ports: list[int]
    name: str
    holder: str


@dataclass(frozen=True)
class Announce(Change[None]):
    """Replaces what this connection shows to the node's others."""

    presences: tuple[Presence, ...]
