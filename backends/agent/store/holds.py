"""The node's holds, one for each port."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Container, Iterable

from servedeck.backends.agent.store.shared_lists import SharedList, one_line
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.sharing import LONGEST_HOLD_S, LONGEST_REASON, Hold

CLOCK_STEP_S = 3600
_HOLDS = SharedList("holds", Hold)


def _in_force(holds: Iterable[Hold]) -> list[Hold]:
    now = time.time()
    latest = now + LONGEST_HOLD_S + CLOCK_STEP_S
    by_port = {hold.port: hold for hold in holds if 0 < hold.since < hold.until and now < hold.until < latest}
    return [
        replace(hold, user=one_line(hold.user), reason=one_line(hold.reason, LONGEST_REASON))
        for hold in by_port.values()
    ]


def current() -> tuple[Hold, ...]:
    return tuple(_in_force(_HOLDS.read()))


def is_of(hold: Hold, user: str) -> bool:
    return hold.user == one_line(user)


def take(hold: Hold, ports: list[int]) -> None:
    with _HOLDS.changing() as entries:
        holds = _in_force(entries)
        for other in holds:
            if other.port in ports and not is_of(other, hold.user):
                held = other.describe(time.time(), time.localtime().tm_gmtoff)
                raise AgentError(f"The server is {held.rstrip('.')}. Release that hold first.", "refused")
        entries[:] = [other for other in holds if other.port not in ports]
        entries += [replace(hold, port=port) for port in ports]


def extend_to(hold: Hold, ports: list[int]) -> None:
    """Extends a hold to more ports, unless it has been released meanwhile."""
    with _HOLDS.changing() as entries:
        entries[:] = _in_force(entries)
        taken = {other.port for other in entries}
        if hold in entries:
            entries += [replace(hold, port=port) for port in ports if port not in taken]


def release(ports: Container[int], holder: str) -> Hold | None:
    """Ends a user's hold on these ports, and on any other port that the same hold was extended to."""
    with _HOLDS.changing() as entries:
        holds = _in_force(entries)
        ended = [hold for hold in holds if hold.port in ports and is_of(hold, holder)]
        taken_at = {hold.since for hold in ended}
        entries[:] = [hold for hold in holds if not (is_of(hold, holder) and hold.since in taken_at)]
    return next(iter(ended), None)


def drop(port: int) -> None:
    with _HOLDS.changing() as entries:
        entries[:] = [hold for hold in _in_force(entries) if hold.port != port]
