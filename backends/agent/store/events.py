"""The node's record of alerts, Xids and benchmarks: a file for each month, which every keeper appends to."""

from __future__ import annotations

import contextlib
import os
import re
import time

from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store.line_files import Appender
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol import wire
from servedeck.backends.protocol.alerts import ServerEvent
from servedeck.backends.protocol.limits import HISTORY_S

FOLDER = "events"
TAIL_BYTES = 64 << 10
_NAME = re.compile(r"\d{4}-\d\d\.jsonl")
_LAST_TIME = 1e11


def _name_at(moment: float) -> str:
    return time.strftime("%Y-%m.jsonl", time.gmtime(min(max(0, moment), _LAST_TIME)))


class EventLog:
    """Appends events and reads them back. Files older than `HISTORY_S` are deleted."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._appender = Appender(records)
        self._latest: list[ServerEvent] = []
        self._latest_sizes: object = None

    def _names(self) -> list[str]:
        return sorted(filter(_NAME.fullmatch, procs.listing(self._records.path(FOLDER))))

    def add(self, event: ServerEvent) -> None:
        for name in self._names():
            if name < _name_at(time.time() - HISTORY_S):
                with contextlib.suppress(OSError):
                    os.unlink(self._records.path(FOLDER, name))
        self._appender.append(self._records.path(FOLDER, _name_at(event.time)), wire.to_line(event))

    def catch_up(self) -> bool:
        return self._appender.catch_up()

    def _read(self, name: str, last_bytes: int | None = None) -> list[ServerEvent]:
        lines = []
        with contextlib.suppress(OSError), open(self._records.path(FOLDER, name), "rb") as file:
            if last_bytes:
                file.seek(max(0, os.fstat(file.fileno()).st_size - last_bytes))
            lines = file.readlines()
        events = (wire.from_line(ServerEvent, line) for line in lines)
        return [event for event in events if event and 0 < event.time < _LAST_TIME]

    def between(self, since: float, until: float) -> list[ServerEvent]:
        names = [name for name in self._names() if _name_at(since) <= name <= _name_at(until)]
        return [event for name in names for event in self._read(name) if since <= event.time <= until]

    def latest(self) -> list[ServerEvent]:
        """The last few hundred events, oldest first. Returns the same list for as long as nothing is added."""
        names = self._names()[-2:]
        with contextlib.suppress(OSError):
            sizes = [(name, os.path.getsize(self._records.path(FOLDER, name))) for name in names]
            if sizes != self._latest_sizes:
                self._latest_sizes = sizes
                self._latest = [event for name in names for event in self._read(name, TAIL_BYTES)]
        return self._latest
