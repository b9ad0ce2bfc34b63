"""The lines on a link: one JSON document each. An empty request is a heartbeat."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, TypeVar

from servedeck.backends.protocol.codec import decode, encode
from servedeck.backends.protocol.errors import ErrorKind
from servedeck.backends.protocol.messages import Event

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """From the operator: an operation by its name, or the cancellation of an earlier request."""

    id: int | None = None
    op: str | None = None
    args: Any = None
    cancel: int | None = None


@dataclass(frozen=True)
class Reply:
    """From the agent: an event by its name, or a request's progress, error or result."""

    id: int | None = None
    event: str | None = None
    body: Any = None
    is_progress: bool | None = None
    error: str | None = None
    error_kind: ErrorKind | None = None

    @classmethod
    def of_event(cls, event: Event) -> Reply:
        return cls(event=type(event).__name__, body=event)


def to_line(message: object) -> bytes:
    """Encodes as UTF-8, since JSON's escapes triple the size of non-Latin text. Only a lone surrogate is escaped."""
    text = json.dumps(encode(message, compact=True), ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace") + b"\n"


def from_line(kind: type[T], line: bytes | bytearray) -> T | None:
    """None if the line is not a `kind`. A login script's background job may write to the same stream."""
    try:
        return decode(kind, json.loads(line))
    except (ValueError, RecursionError):
        return None
