"""From one line of an engine's log to the messages in it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import ClassVar

from servedeck.backends.engines.reading.entries import LogEntry
from servedeck.backends.engines.reading.json_records import parse_record
from servedeck.backends.engines.reading.lines import unwrap

MAX_MESSAGE = 4000


class LineFormat:
    """The part of a reader that needs no memory of earlier lines."""

    header: ClassVar[re.Pattern[str]]
    """What the engine puts in front of each message."""
    names_processes: ClassVar[bool] = False
    """Whether a process name in front of a line, as in `(Worker_TP0 pid=7)`, gives its rank."""

    @classmethod
    def entry(cls, header: re.Match[str], text: str, process: str) -> LogEntry:
        raise NotImplementedError

    @staticmethod
    def is_rate_line(text: str) -> bool:
        """Whether this is one of the periodic lines in which the engine logs its rate."""
        return False

    @staticmethod
    def shows_tokens(text: str) -> bool:
        """Whether a rate line shows that tokens were generated."""
        return False

    @staticmethod
    def clock_of(time: str) -> str:
        """A JSON record's time, as the engine's own header would have it."""
        found = re.match(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)", time)
        return f"{found[1]} {found[2]}" if found else ""

    @classmethod
    def entries(cls, segment: str) -> Iterator[LogEntry]:
        """The messages in one segment of a line. There can be two, where another process wrote after a progress bar."""
        text, process = unwrap(segment)
        if not cls.names_processes:
            process = ""
        record = parse_record(text) if text.startswith('{"') else None
        if record:
            if cls.names_processes:
                process = process or record.process
            for line in record.lines:
                yield LogEntry(line, process, cls.clock_of(record.time), record.is_ordinary)
            return
        may_have_frames = "%" in text[:200]
        header = cls.header.search(text, 0, len(text) if may_have_frames else MAX_MESSAGE)
        if not header:
            yield LogEntry(text, process)
            return
        before = text[: header.start()]
        if before and ("%" in before or text.startswith("..")):
            yield LogEntry(before, process)
        yield cls.entry(header, text[header.end() :], process)
