"""The periodic lines in which a serving engine logs its rate. They are stored raw, and parsed only for a report."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator

from servedeck.backends.engines.reading.entries import LogEntry
from servedeck.backends.engines.reading.line_format import LineFormat
from servedeck.backends.engines.reading.lines import Lines
from servedeck.backends.engines.reading.numbers import parse_number

MAX_RATE_LINE = 2000
_MAX_LINES = 256


class RateLines:
    """The latest rate lines of one launch."""

    def __init__(self, line_format: type[LineFormat]) -> None:
        self.lines: deque[tuple[int, str]] = deque(maxlen=_MAX_LINES)
        """Each with its line number, oldest first."""
        self._format = line_format

    def newest_first(self) -> Iterator[tuple[int, LogEntry]]:
        """Yields each line's number and its message."""
        for number, line in reversed(self.lines):
            for segment in reversed(Lines().segments(line)):
                for entry in self._format.entries(segment):
                    if self._format.is_rate_line(entry.text):
                        yield number, entry

    def with_tokens(self) -> Iterator[tuple[int, LogEntry]]:
        """Only the lines that show generated tokens, newest first."""
        return ((number, entry) for number, entry in self.newest_first() if self._format.shows_tokens(entry.text))

    def last_token_line(self) -> int:
        """The number of the last line that shows generated tokens, or 0."""
        return next((number for number, _ in self.with_tokens()), 0)

    def rate_per_request(self, total: float | None, latest: list[LogEntry], running_label: str) -> float | None:
        """Divides the total rate by the running requests, whose count follows `running_label` in each rank's line.

        A line's rate covers the time since the line before, when more requests may have been running. So the larger
        count of those two lines is taken.
        """
        streams = 0.0
        for entry in latest:
            same_rank = (
                other for _, other in self.with_tokens() if other.rank == entry.rank and running_label in other.text
            )
            last_two = itertools.islice(same_rank, 2)
            streams += max(parse_number(line.text, running_label) or 0 for line in (entry, *last_two))
        return total / streams if total and streams else None
