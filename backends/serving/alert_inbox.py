"""The alerts that an operator has not seen: those raised since their last console closed, and those that come now."""

import contextlib
import hashlib
from dataclasses import dataclass
from pathlib import Path

from servedeck.backends.nodes.node import Node
from servedeck.backends.protocol.alerts import ServerEvent
from servedeck.profiles import locations

FIRST_TIME_S = 86400
"""How far back a console looks on a node that it has never seen."""


@dataclass(frozen=True)
class NewAlerts:
    node: str
    events: list[ServerEvent]
    were_missed: bool
    """Whether they were raised before this console opened."""


def _mark_of(node: Node) -> Path:
    """The file with the time of the last seen alert.

    It goes by host and state folder, since a node can have several names.
    """
    key = f"{node.hello.hostname}\n{node.hello.state_dir}".encode(errors="replace")
    return locations.state_dir() / "seen" / hashlib.sha256(key).hexdigest()[:16]


def _seen_until(node: Node) -> float:
    if not node.spec.simulated:
        with contextlib.suppress(OSError, ValueError):
            return min(node.now(), float(_mark_of(node).read_text()))
    return node.now() - FIRST_TIME_S


def _mark_seen(node: Node, moment: float) -> None:
    if not node.spec.simulated:
        with contextlib.suppress(OSError):  # the next console then shows them again
            _mark_of(node).parent.mkdir(parents=True, exist_ok=True)
            _mark_of(node).write_text(repr(moment))


class AlertInbox:
    """Hands out each alert once. The operator's later consoles do not get it again."""

    def __init__(self) -> None:
        self._told: dict[str, tuple[ServerEvent, ...]] = {}

    def take(self, node: Node) -> NewAlerts | None:
        alerts = node.snapshot.node.alerts
        told = self._told.get(node.name)
        if alerts is told or not node.snapshot.time:
            return None
        self._told[node.name] = alerts
        if not alerts:
            return None
        if told is None:
            seen_until = _seen_until(node)
            events = [event for event in alerts if event.time > seen_until]
        else:
            events = [event for event in alerts if event not in told]
        if not events:
            return None
        _mark_seen(node, max(event.time for event in alerts))
        return NewAlerts(node.name, events, were_missed=told is None)
