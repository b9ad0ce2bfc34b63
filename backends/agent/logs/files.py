"""Reads logs by range and by search, so that attaching never sends a whole log."""

from __future__ import annotations

import contextlib
import os
import re
import time
from typing import Iterable, Iterator

from servedeck.backends.agent.common import Json
from servedeck.backends.protocol.errors import AgentError

BLOCK = 4 << 20
LAUNCH_BYTES = 1 << 20
"""How much of a launch is sent whole. Of a longer one, only the landmark lines follow."""
TAIL_BYTES = 128 << 10
BURST_BYTES = 512 << 10
SCAN_BYTES = 32 << 20
MAX_LINE_BYTES = 1 << 20
COMPARED_BYTES = 4096
HOLE = bytes(64)
"""What a freed range reads as. A log has shorter runs of NUL by itself."""
TROUBLE = [b"Error", b"Traceback", b"Exception", b"timeout (", b"SIGTERM", b"sigquit", b"SIGQUIT"]
_FRAME_END = re.compile(rb"(?:it/s|s/it)\]\s*$")


def _blocks(handle: int, start: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Blocks of whole lines, passing over the hole that a cap left."""
    while start < end:
        with contextlib.suppress(OSError, AttributeError):
            start = os.lseek(handle, start, os.SEEK_DATA)
        data = os.pread(handle, max(0, min(BLOCK, end - start)), start)
        if not data:
            return
        cut = data.rfind(b"\n") + 1 if start + len(data) < end else 0
        yield start, data[:cut] if cut else data
        start += cut or len(data)


def matching_lines(
    handle: int, start: int, end: int, needles: Iterable[bytes], limit: int, fold_case: bool = False
) -> list[tuple[int, bytes]]:
    found: dict[int, bytes] = {}
    for offset, data in _blocks(handle, start, end):
        haystack = data.lower() if fold_case else data
        for needle in needles:
            position, count = haystack.find(needle), 0
            while position >= 0 and count < limit:
                first, last = data.rfind(b"\n", 0, position) + 1, data.find(b"\n", position) + 1 or len(data)
                found[offset + first] = data[first:last][:BURST_BYTES]
                position, count = haystack.find(needle, last), count + 1
        if len(found) >= limit:
            break
    return sorted(found.items())[:limit]


def _line_start(handle: int, position: int) -> int:
    before = max(0, position - MAX_LINE_BYTES)
    return before + os.pread(handle, position - before, before).rfind(b"\n") + 1


def _next_line(handle: int, position: int) -> int:
    return position + os.pread(handle, 65536, position).find(b"\n") + 1


def last_launch(handle: int, size: int, markers: list[bytes], seconds: float = 1.0) -> int:
    """Where the last launch begins. A search that runs out of time takes the file's start."""
    deadline, end = time.monotonic() + seconds, size
    while end > 0 and time.monotonic() < deadline:
        start = max(0, end - BLOCK)
        data = os.pread(handle, end - start + 256, start)
        if any(marker in data for marker in markers):
            position = start + max(data.rfind(marker) for marker in markers)
            return 0 if position < TAIL_BYTES else _line_start(handle, position)
        end = start
    return 0


def _count_lines(handle: int, start: int, end: int) -> int | None:
    if end - start > SCAN_BYTES:
        return None
    return sum(data.count(b"\n") for _, data in _blocks(handle, start, end))


def _piece(data: bytes, start: int) -> Json:
    return {"text": data.replace(b"\0", b"").decode(errors="replace"), "start": start, "end": start + len(data)}


def _gap(handle: int, start: int, end: int, needles: list[bytes]) -> Iterator[Json]:
    """A range that is not sent, apart from the lines that a reader needs."""
    kept = matching_lines(handle, start, min(end, start + SCAN_BYTES), needles, 400) if needles else []
    for offset, line in [*kept, (end, b"")]:
        if offset > start:
            yield {"gap": True, "start": start, "end": offset, "lines": _count_lines(handle, start, offset)}
        if line:
            yield _piece(line, offset)
        start = offset + len(line)


def bytes_before(handle: int, offset: int) -> bytes:
    return os.pread(handle, min(offset, COMPARED_BYTES), max(0, offset - COMPARED_BYTES))


def _continues(handle: int, offset: int, last: bytes) -> bool:
    if not last:
        return True
    now = bytes_before(handle, offset)
    return now == last or b"\0" in now  # a cap has freed that part


class Follower:
    """Follows a file through truncation, rotation and deletion. Each call gives the pieces since the last."""

    def __init__(self, path: str, engine: Json, resume: Json | None = None, appended: bool = True) -> None:
        self.path = path
        self.markers = [marker.encode() for marker in engine["launch_markers"]] if appended else []
        self.ready = [marker.encode() for marker in engine["landmarks"]["serving"]]
        self.needles = [n.encode() for group in engine["landmarks"].values() for n in group] + self.markers + TROUBLE
        self.resume = resume
        self.handle: int | None = None
        self.offset = 0
        self._last = b""
        """The bytes before the offset, which show a file that was written over and has grown past it."""

    def close(self) -> None:
        if self.handle is not None:
            os.close(self.handle)
            self.handle = None

    def read(self, finished: bool = False) -> list[Json]:
        pieces = self._open() if self.handle is None else []
        if self.handle is None:
            return []
        status = os.fstat(self.handle)
        if status.st_size < self.offset or not _continues(self.handle, self.offset, self._last):
            self.offset = 0
            pieces.append({"restarted": "truncated", "start": 0, "end": 0})
        if status.st_size > self.offset:
            pieces += self._new(self.handle, status.st_size, finished)
        elif self._was_replaced(status):
            self.close()
            self.offset, self.resume = 0, {"end": 0}
            pieces.append({"restarted": "rotated", "start": 0, "end": 0})
        if pieces:
            self._last = b"" if self.handle is None else bytes_before(self.handle, self.offset)
        return [{**piece, "inode": status.st_ino} for piece in pieces]

    def _was_replaced(self, status: os.stat_result) -> bool:
        """A server keeps writing to its old file after a rename, so move on only once the new one has content."""
        try:
            named = os.stat(self.path)
        except OSError:
            return False
        return named.st_ino != status.st_ino and named.st_size > 0

    def _open(self) -> list[Json]:
        try:
            self.handle = handle = os.open(self.path, os.O_RDONLY)
        except OSError:
            return []
        status = os.fstat(handle)
        if self.resume and self.resume.get("inode", status.st_ino) == status.st_ino:
            self.offset = self.resume["end"]
            return []
        pieces: list[Json] = [{"reset": True, "start": 0, "end": 0}]
        if status.st_size <= BURST_BYTES:
            return pieces
        start = last_launch(handle, status.st_size, self.markers) if self.markers else 0
        head = os.pread(handle, LAUNCH_BYTES, start)
        ready = [head.find(marker) for marker in self.ready if marker in head]
        head = head[: (head.find(b"\n", min(ready)) if ready else head.rfind(b"\n")) + 1]
        pieces += [*_gap(handle, 0, start, []), _piece(head, start)]
        self.offset = start + len(head)
        if ready and status.st_size - self.offset > BURST_BYTES:
            pieces += self._skip_to_tail(handle, status.st_size, [])
        return pieces

    def _skip_to_tail(self, handle: int, size: int, needles: list[bytes]) -> list[Json]:
        start, self.offset = self.offset, _next_line(handle, size - TAIL_BYTES)
        return list(_gap(handle, start, self.offset, needles))

    def _new(self, handle: int, size: int, finished: bool) -> list[Json]:
        pieces = self._skip_to_tail(handle, size, self.needles) if size - self.offset > BURST_BYTES else []
        data = os.pread(handle, size - self.offset, self.offset)
        # An unfinished line is held back, since half a secret cannot be masked. A whole progress frame is safe.
        if not (finished or _FRAME_END.search(data[-16:])):
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
        if data:
            pieces.append(_piece(data, self.offset))
            self.offset += len(data)
        return pieces


@contextlib.contextmanager
def opened(path: str | None) -> Iterator[tuple[int, int]]:
    try:
        handle = os.open(path or "", os.O_RDONLY)
    except OSError as error:
        raise AgentError(f"Its log cannot be read: {error.strerror if path else 'it goes to no file'}.") from None
    try:
        yield handle, os.fstat(handle).st_size
    finally:
        os.close(handle)


def read_range(path: str | None, start: int, end: int | None, backwards: bool, finished: bool) -> Json:
    """Up to a megabyte of whole lines from the start of a range, or from its end."""
    with opened(path) as (handle, size):
        end = size if end is None else min(end, size)
        start = 0 if start > size else start
        if backwards and end - start > LAUNCH_BYTES:
            start = _window_start(handle, start, end)
        data = os.pread(handle, min(end - start, LAUNCH_BYTES), start)
        if data.startswith(HOLE):
            return _missing(handle, start, end)
        data, hole, _ = data.partition(HOLE)
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        whole = hole or (finished and start + len(data) == size) or (not cut and len(data) == LAUNCH_BYTES)
        return _piece(data if whole else data[:cut], start)


def _window_start(handle: int, start: int, end: int) -> int:
    """Where the last megabyte of a range begins. A hole is taken whole, and by itself."""
    window = os.pread(handle, LAUNCH_BYTES, end - LAUNCH_BYTES)
    if window.endswith(HOLE):
        hole = os.lseek(handle, start, os.SEEK_HOLE)
        before = bytes_before(handle, hole)
        return max(start, hole - len(before) + len(before.rstrip(b"\0"))) if hole < end else end - LAUNCH_BYTES
    if HOLE in window:
        return end - LAUNCH_BYTES + window.rfind(HOLE) + len(HOLE)
    return _next_line(handle, end - LAUNCH_BYTES)


def _missing(handle: int, start: int, end: int) -> Json:
    """A line that stands for the range that was freed, or never copied."""
    position = start
    while position < end:
        with contextlib.suppress(OSError, AttributeError):
            position = os.lseek(handle, position, os.SEEK_DATA)
        data = os.pread(handle, 65536, position)
        text = data.lstrip(b"\0")
        position += len(data) - len(text)
        if text or not data:
            break
    end = min(end, position)
    mark = f"[servedeck: {(end - start) / 1e6:,.1f} MB of the log are missing here]\n"
    return {"text": mark, "start": start, "end": end}


def search(path: str | None, text: str, start: int, end: int) -> list[Json]:
    with opened(path) as (handle, size):
        found = matching_lines(handle, start, min(end, size), [text.encode().lower()], 200, fold_case=True)
    return [_piece(line, offset) for offset, line in found]


def cap(path: str, keep_bytes: int) -> int:
    """Free the middle of a log, keeping the launch and the latest part, and return the bytes left on disk.

    A hole keeps every offset valid and needs nothing of the server, which goes on appending.
    """
    import ctypes

    punch_hole_keeping_size, head = 3, 4 * LAUNCH_BYTES
    handle = os.open(path, os.O_RDWR)
    try:
        size = os.fstat(handle).st_size
        if size > keep_bytes + head:
            start, end = _next_line(handle, head), _next_line(handle, size - keep_bytes)
            span = ctypes.c_int64(start), ctypes.c_int64(max(1, end - start))
            if ctypes.CDLL(None, use_errno=True).fallocate(handle, punch_hole_keeping_size, *span):
                raise AgentError(f"This file system cannot free part of a file: {os.strerror(ctypes.get_errno())}.")
        return os.fstat(handle).st_blocks * 512
    finally:
        os.close(handle)
