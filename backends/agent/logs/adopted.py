"""Keeps a hand-started server's log in its record, since the next launch usually overwrites the file.

The copy has the first and the last 32 MiB at their own offsets, so that several agents can write the same one.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import time

from servedeck.backends.agent.logs import files
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.records import LogMark, RunStatus

COPIED_BYTES = 32 << 20
REMEMBERED_BYTES = 256 << 10
YOUNG_S = 60
"""A server that is restarted in a loop dies young, and its log is written over a moment later."""


def _digest(handle: int, end: int) -> str:
    return hashlib.sha256(files.bytes_before(handle, end)).hexdigest()[:16]


def mark(path: str | None) -> LogMark | None:
    """A mark by which `is_intact` can tell later whether the file has been overwritten."""
    with contextlib.suppress(AgentError), files.opened(path) as (handle, size):
        return LogMark(size, _digest(handle, size)) if size else None
    return None


def _before_next_launch(handle: int, start: int, size: int, markers: tuple[str, ...]) -> int:
    appended = files.matching_lines(handle, start, size, [marker.encode() for marker in markers], 1)
    return appended[0][0] if appended else size


def _own_end(handle: int, size: int, status: RunStatus, engine: EngineTraits) -> int | None:
    """Where a launch's part of a file ends; None if the file has been written over."""
    marked = status.log_mark
    if not marked or _digest(handle, marked.size) != marked.digest:
        return None
    return _before_next_launch(handle, marked.size, size, engine.launch_markers if status.ready_at else ())


def _write(records: Records, run: int, offset: int, data: bytes) -> None:
    with os.fdopen(records.open_log(run, os.O_WRONLY), "wb") as kept:
        kept.seek(offset)
        kept.write(data)


def _copy(records: Records, run: int, handle: int, end: int) -> None:
    head = min(end, COPIED_BYTES)
    tail = max(head, end - COPIED_BYTES)
    _write(records, run, 0, os.pread(handle, head, 0))
    _write(records, run, tail, os.pread(handle, end - tail, tail))


def is_intact(path: str | None, status: RunStatus, engine: EngineTraits) -> bool:
    with contextlib.suppress(AgentError), files.opened(path) as (handle, size):
        return _own_end(handle, size, status, engine) is not None
    return False


def copy_after_end(records: Records, run: int, path: str, status: RunStatus, engine: EngineTraits) -> bool:
    """Copies the log of a server that ended while no agent was there. Returns whether the record has its end now."""
    with contextlib.suppress(AgentError, OSError), files.opened(path) as (handle, size):
        end = _own_end(handle, size, status, engine)
        if end is not None:
            _copy(records, run, handle, end)
            return True
    return False


class LiveCopy:
    """Remembers the end of a running server's log, and writes it to the record when the server ends."""

    def __init__(self, records: Records, run: int, path: str, status: RunStatus, engine: EngineTraits) -> None:
        self.records = records
        self.run = run
        self.status = status
        self.markers = engine.launch_markers
        self.handle = os.open(path, os.O_RDONLY)
        self.offset = 0
        self.recent = b""
        """The bytes before the offset."""
        self.shift = 0
        """Where the file begins in the copy, once it has been truncated under the running server."""
        self.finished = False
        self._lock = threading.RLock()
        if self.status.log_mark and not is_intact(path, status, engine):
            with contextlib.suppress(OSError):
                self.shift = os.path.getsize(records.log_path(self.run))

    def _continues(self) -> bool:
        return files.bytes_before(self.handle, self.offset) == self.recent[-files.COMPARED_BYTES :]

    def _read_to(self, end: int) -> bytes:
        start = max(self.offset, end - REMEMBERED_BYTES)
        data = os.pread(self.handle, max(0, end - start), start)
        return (self.recent + data)[-REMEMBERED_BYTES:] if start == self.offset else data

    def step(self) -> None:
        """Reads what is new.

        That is kept only if the server is still alive afterwards: else it may be the next launch's.
        """
        with self._lock, contextlib.suppress(OSError):
            if self.finished:
                return
            size = os.fstat(self.handle).st_size
            continues = self._continues()
            recent = self._read_to(size) if continues else b""
            if not procs.is_running(self.status.pid, self.status.start):
                self._finish()
            elif not continues:
                self.save()
                self.shift += self.offset
                self.offset = 0
                self.recent = b""
            elif self._continues():
                self.offset = size
                self.recent = recent

    def save(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if not self.finished:
                if not self.shift and self._continues():
                    _write(self.records, self.run, 0, os.pread(self.handle, min(self.offset, COPIED_BYTES), 0))
                _write(self.records, self.run, self.shift + self.offset - len(self.recent), self.recent)

    def _finish(self) -> None:
        try:
            has_begun = self.offset > len(self.recent) or any(marker.encode() in self.recent for marker in self.markers)
            size = os.fstat(self.handle).st_size
            end = _before_next_launch(self.handle, self.offset, size, self.markers if has_begun else ())
            recent = self._read_to(end)
            if end >= self.offset and self._continues():
                self.offset = end
                self.recent = recent
                if not self.shift and end > COPIED_BYTES:
                    _copy(self.records, self.run, self.handle, end)
            self.save()
        finally:
            self.finished = True
            os.close(self.handle)

    def follow(self) -> None:
        self.step()
        self.save()
        while not self.finished:
            is_young = time.time() - (self.status.launched or 0) < YOUNG_S
            time.sleep(0.05 if is_young else 0.5)
            self.step()
