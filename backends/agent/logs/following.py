"""Follows a growing log. Of a long stretch it gives only the lines that a reader needs."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass
from typing import Iterator

from servedeck.backends.agent.logs import files
from servedeck.backends.agent.logs.files import BLOCK, BURST_BYTES, LAUNCH_BYTES
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.messages import LogPiece, LogPosition

TAIL_BYTES = 128 << 10
SCAN_BYTES = 32 << 20
MAX_LINE_BYTES = 1 << 20
MARKER_BYTES = 256
LAUNCH_SEARCH_S = 1.0
TROUBLE = [b"Error", b"Traceback", b"Exception", b"timeout (", b"SIGTERM", b"sigquit", b"SIGQUIT"]
_FRAME_END = re.compile(rb"(?:it/s|s/it)\]\s*$")


def _line_start(handle: int, position: int) -> int:
    before = max(0, position - MAX_LINE_BYTES)
    return before + os.pread(handle, position - before, before).rfind(b"\n") + 1


@dataclass(frozen=True)
class _Search:
    """Where the last launch began when a log had this size and ended in these bytes."""

    size: int
    last_bytes: bytes
    launch: int


_searches: dict[tuple[int, int], _Search] = {}
"""The last search of each file, by device and inode. The judge and the console both follow a log, and share it."""


def last_launch(handle: int, size: int, markers: list[bytes]) -> int:
    """Where the last launch begins. A search that runs out of time takes the file's start."""
    status = os.fstat(handle)
    file = (status.st_dev, status.st_ino)
    earlier = _searches.get(file)
    if earlier is None or files.bytes_before(handle, earlier.size) != earlier.last_bytes:
        earlier = _Search(0, b"", 0)
    found = _search_backwards(handle, max(0, earlier.size - MARKER_BYTES), size, markers)
    launch = earlier.launch if found is None else found
    _searches[file] = _Search(size, files.bytes_before(handle, size), launch)
    return launch


def _search_backwards(handle: int, first: int, end: int, markers: list[bytes]) -> int | None:
    deadline = time.monotonic() + LAUNCH_SEARCH_S
    while end > first and time.monotonic() < deadline:
        start = max(first, end - BLOCK)
        data = os.pread(handle, end - start + MARKER_BYTES, start)
        if any(marker in data for marker in markers):
            position = start + max(data.rfind(marker) for marker in markers)
            return 0 if position < TAIL_BYTES else _line_start(handle, position)
        end = start
    return None


def _count_lines(handle: int, start: int, end: int) -> int | None:
    if end - start > SCAN_BYTES:
        return None
    return sum(data.count(b"\n") for _, data in files.blocks(handle, start, end))


def _gap(handle: int, start: int, end: int, markers: list[bytes]) -> Iterator[LogPiece]:
    """A range that is not sent, apart from the lines that hold one of the markers."""
    kept = files.matching_lines(handle, start, min(end, start + SCAN_BYTES), markers, 400) if markers else []
    for offset, line in [*kept, (end, b"")]:
        if offset > start:
            yield LogPiece("gap", start, offset, lines=_count_lines(handle, start, offset))
        if line:
            yield files.text_piece(line, offset)
        start = offset + len(line)


class Follower:
    """Follows a file through truncation, rotation and deletion. Each call gives the pieces since the last."""

    def __init__(
        self, path: str, engine: EngineTraits, resume: LogPosition | None = None, appended: bool = True
    ) -> None:
        """`appended` says that the file may hold earlier launches too."""
        self.path = path
        self.written: float | None = None
        """When the file was last written to."""
        self._launch_markers = [marker.encode() for marker in engine.launch_markers] if appended else []
        self._ready_markers = [marker.encode() for marker in engine.landmarks["serving"]]
        landmarks = [marker.encode() for group in engine.landmarks.values() for marker in group]
        self._markers = [*landmarks, *self._launch_markers, *TROUBLE]
        self._resume = resume
        self._handle: int | None = None
        self._inode: int | None = None
        self._offset = 0
        self._last = b""
        """The bytes before the offset. If they change, the file was overwritten and has grown past the offset again."""

    @property
    def position(self) -> LogPosition:
        return LogPosition(self._offset, self._inode)

    def close(self) -> None:
        if self._handle is not None:
            os.close(self._handle)
            self._handle = None

    def read(self, finished: bool = False) -> list[LogPiece]:
        pieces = self._open() if self._handle is None else []
        handle = self._handle
        if handle is None:
            return []
        status = os.fstat(handle)
        self._inode = status.st_ino
        self.written = status.st_mtime
        if status.st_size < self._offset or not self._continues(handle):
            self._offset = 0
            pieces.append(LogPiece("restarted"))
        if status.st_size > self._offset:
            pieces += self._new(handle, status.st_size, finished)
        elif self._was_replaced(status):
            self.close()
            self._offset = 0
            self._resume = LogPosition(0)
            pieces.append(LogPiece("restarted"))
        if pieces:
            self._last = b"" if self._handle is None else files.bytes_before(handle, self._offset)
        return pieces

    def _continues(self, handle: int) -> bool:
        if not self._last:
            return True
        now = files.bytes_before(handle, self._offset)
        return now == self._last or b"\0" in now  # a cap has freed that part

    def _was_replaced(self, status: os.stat_result) -> bool:
        """A server keeps writing to its old file after a rename, so move on only once the new one has content."""
        try:
            named = os.stat(self.path)
        except OSError:
            return False
        return named.st_ino != status.st_ino and named.st_size > 0

    def _open(self) -> list[LogPiece]:
        try:
            handle = os.open(self.path, os.O_RDONLY)
        except OSError:
            return []
        self._handle = handle
        status = os.fstat(handle)
        if self._resume and self._resume.inode in (None, status.st_ino):
            self._offset = self._resume.end
            return []
        if status.st_size <= BURST_BYTES:
            return [LogPiece("reset")]
        return [LogPiece("reset"), *self._launch_of_long_log(handle, status.st_size)]

    def _launch_of_long_log(self, handle: int, size: int) -> list[LogPiece]:
        start = last_launch(handle, size, self._launch_markers) if self._launch_markers else 0
        head = os.pread(handle, LAUNCH_BYTES, start)
        ready = [head.find(marker) for marker in self._ready_markers if marker in head]
        last_newline = head.find(b"\n", min(ready)) if ready else head.rfind(b"\n")
        head = head[: last_newline + 1]
        pieces = [*_gap(handle, 0, start, []), files.text_piece(head, start)]
        self._offset = start + len(head)
        if ready and size - self._offset > BURST_BYTES:
            pieces += self._skip_to_tail(handle, size, [])
        return pieces

    def _skip_to_tail(self, handle: int, size: int, markers: list[bytes]) -> list[LogPiece]:
        start = self._offset
        self._offset = files.next_line(handle, size - TAIL_BYTES)
        return list(_gap(handle, start, self._offset, markers))

    def _new(self, handle: int, size: int, finished: bool) -> list[LogPiece]:
        pieces = self._skip_to_tail(handle, size, self._markers) if size - self._offset > BURST_BYTES else []
        data = os.pread(handle, size - self._offset, self._offset)
        # An unfinished line is held back, since half a secret cannot be masked. A whole progress frame is safe.
        if not (finished or _FRAME_END.search(data[-16:])):
            data = files.whole_lines(data)
        if data:
            pieces.append(files.text_piece(data, self._offset))
            self._offset += len(data)
        return pieces
