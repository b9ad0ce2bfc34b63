"""A log's messages, and how a reader says which of them it handles."""

from __future__ import annotations

import calendar
import re
from dataclasses import dataclass
from typing import Any, Callable

from servedeck.backends.engines.reading.patterns import Patterns

HandlerMethod = Callable[[Any, "re.Match[str]", str], None]


@dataclass
class LogEntry:
    """One message of a log, without its header."""

    text: str
    rank: str = ""
    clock: str = ""
    is_ordinary: bool = False
    """True for a normal log record. False for output with no header, and for a record at the level of an error."""


@dataclass(frozen=True)
class Handler:
    """A reader's method, with the messages that it is called for."""

    patterns: Patterns
    method: HandlerMethod
    shows_progress: bool
    """Whether such a message shows that the server has outlived the errors before it."""


def on(
    *alternatives: str, shows_progress: bool = True, ignore_case: bool = False
) -> Callable[[HandlerMethod], Handler]:
    """Makes a method the handler of messages that begin with one of the patterns. It gets the match and the rank."""
    patterns = Patterns(*alternatives, ignore_case=ignore_case)
    return lambda method: Handler(patterns, method, shows_progress)


def captured(match: re.Match[str]) -> str:
    """The group of whichever pattern matched, where each has one."""
    return match[match.lastindex or 0]


def wall_clock(clock: str) -> float | None:
    """Seconds for `[YYYY-]MM-DD HH:MM:SS`, taken as UTC since the log names no zone."""
    parts = [int(part) for part in re.findall(r"\d+", clock)]
    if len(parts) == 5:
        parts.insert(0, 2024)  # a leap year, so that every date exists
    try:
        return calendar.timegm(tuple(parts))
    except ValueError:
        return None
