"""Alerts and other events as lines."""

from servedeck.backends.protocol.alerts import EventKind, ServerEvent
from servedeck.tui.render.text import Line, dim, wrapped

EVENT_STYLES: dict[EventKind, str] = {
    "failed": "bad",
    "stalled": "bad",
    "gpu_trouble": "bad",
    "limit_broken": "warn",
    "alert_failed": "warn",
    "xid": "warn",
    "recovered": "good",
}
_LABELS: dict[EventKind, str] = {
    "failed": "failed",
    "stalled": "stalled",
    "limit_broken": "limit broken",
    "gpu_trouble": "GPU trouble",
    "recovered": "recovered",
}
"""The message of any other kind says it by itself."""


def event_text(event: ServerEvent) -> str:
    return f"{_LABELS[event.kind]}: {event.message}" if event.kind in _LABELS else event.message


def event_lines(event: ServerEvent, when: str, width: int, server: str = "") -> list[Line]:
    return wrapped(server + event_text(event), width, EVENT_STYLES.get(event.kind, "accent"), dim(f" {when}  "))
