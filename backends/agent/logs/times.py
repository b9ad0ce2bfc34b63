"""Finds a moment in a log, by the times on its lines."""

from __future__ import annotations

import math
import os
import re
import time
from typing import Iterator

from servedeck.backends.agent.logs import files
from servedeck.backends.agent.logs.following import last_launch
from servedeck.backends.engines.reading.entries import wall_clock
from servedeck.backends.engines.reading.reader import LogReader
from servedeck.backends.protocol.engines import EngineTraits

PROBE_BYTES = 256 << 10
ZONE_STEP_S = 900
DAY = 86400


class _LogClock:
    """Turns the times on one launch's lines into moments. A log names no zone, and some name no year or no day."""

    def __init__(self, reader: LogReader, launched: float) -> None:
        self._reader = reader
        self._launched = launched
        self._to_utc = -time.localtime(launched).tm_gmtoff

    def _as_written(self, clock: str) -> float | None:
        if re.fullmatch(r"\d\d-\d\d [\d:]+", clock):
            year = time.gmtime(self._launched - DAY).tm_year
            moment = wall_clock(f"{year}-{clock}")
            return moment if moment and moment >= self._launched - DAY else wall_clock(f"{year + 1}-{clock}")
        return self._reader.seconds(clock)

    def learn_zone(self, first_clock: str) -> None:
        """A container often logs in another zone than its node's. The launch's first line shows by how much."""
        written = self._as_written(first_clock)
        if written and written > DAY:
            self._to_utc = math.ceil((self._launched - written - 60) / ZONE_STEP_S) * ZONE_STEP_S

    def moment(self, clock: str) -> float | None:
        written = self._as_written(clock)
        if written is None:
            return None
        is_since_start = ":" not in clock
        return written + (self._launched if is_since_start else self._to_utc)


def _clocks(handle: int, start: int, end: int, reader: LogReader) -> Iterator[tuple[int, str]]:
    """The offset and the timestamp of each line that has a timestamp."""
    while start < end:
        data = os.pread(handle, min(PROBE_BYTES, end - start), start)
        if not data:
            return
        if data.startswith(files.HOLE):
            after_zeros = start + len(data) - len(data.lstrip(b"\0"))
            next_data, _ = next(files.blocks(handle, start, end), (end, b""))
            start = max(after_zeros, next_data)
            continue
        whole = data[: data.rfind(b"\n") + 1] or data
        for line in whole.splitlines(keepends=True):
            header = reader.header.search(line[:400].decode(errors="replace"))
            if header:
                yield start, reader.entry(header, "", "").clock
            start += len(line)


def find(path: str | None, wanted: float, launched: float, engine: EngineTraits, reader: LogReader) -> int | None:
    """The offset of the first line at or after a time, within the file's last launch.

    None if its lines have no times.
    """
    with files.opened(path) as (handle, size):
        low = last_launch(handle, size, [marker.encode() for marker in engine.launch_markers])
        head = os.pread(handle, PROBE_BYTES, low)
        starts = [head.rfind(marker.encode()) for marker in engine.launch_markers]
        low += head.rfind(b"\n", 0, max(0, *starts)) + 1
        clock = _LogClock(reader, launched)
        _, first = next(_clocks(handle, low, size, reader), (0, ""))
        if max(starts) >= 0:
            clock.learn_zone(first)
        if not first or clock.moment(first) is None:
            return None

        def is_late(line_clock: str) -> bool:
            return (clock.moment(line_clock) or 0) >= math.floor(wanted)  # most logs give whole seconds

        high = size
        while high - low > PROBE_BYTES:
            middle = files.next_line(handle, (low + high) // 2)
            _, found = next(_clocks(handle, middle, high, reader), (high, ""))
            if not found or is_late(found):
                high = middle
            else:
                low = middle
        return next((offset for offset, found in _clocks(handle, low, size, reader) if is_late(found)), size)
