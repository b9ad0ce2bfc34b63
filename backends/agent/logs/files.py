"""Reads a log by range and by search, so that attaching never sends a whole log; and frees its middle."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from typing import Iterable, Iterator

from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.masking import Mask, mask_text
from servedeck.backends.protocol.messages import LogPiece

BLOCK = 4 << 20
LAUNCH_BYTES = 1 << 20
"""How much of a launch is sent whole. Of a longer one, only the landmark lines follow."""
BURST_BYTES = 512 << 10
COMPARED_BYTES = 4096
HOLE = bytes(64)
"""What a freed range reads as. A log has shorter runs of NUL by itself."""


def blocks(handle: int, start: int, end: int) -> Iterator[tuple[int, bytes]]:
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
    handle: int, start: int, end: int, markers: Iterable[bytes], limit: int, fold_case: bool = False
) -> list[tuple[int, bytes]]:
    """The first lines that hold one of the markers, each with its offset."""
    found: dict[int, bytes] = {}
    for offset, data in blocks(handle, start, end):
        searched = data.lower() if fold_case else data
        for marker in markers:
            position = searched.find(marker)
            count = 0
            while position >= 0 and count < limit:
                line_start = data.rfind(b"\n", 0, position) + 1
                line_end = data.find(b"\n", position) + 1 or len(data)
                found[offset + line_start] = data[line_start:line_end][:BURST_BYTES]
                position = searched.find(marker, line_end)
                count += 1
        if len(found) >= limit:
            break
    return sorted(found.items())[:limit]


def next_line(handle: int, position: int) -> int:
    return position + os.pread(handle, 65536, position).find(b"\n") + 1


def whole_lines(data: bytes) -> bytes:
    return data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]


def text_piece(data: bytes, start: int) -> LogPiece:
    return LogPiece("text", start, start + len(data), data.replace(b"\0", b"").decode(errors="replace"))


def masked(pieces: list[LogPiece], masks: list[Mask]) -> list[LogPiece]:
    return [replace(piece, text=mask_text(piece.text, masks)) for piece in pieces]


def bytes_before(handle: int, offset: int) -> bytes:
    return os.pread(handle, min(offset, COMPARED_BYTES), max(0, offset - COMPARED_BYTES))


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


def unnamed_file() -> tuple[int, str]:
    """A temporary file that lasts as long as this process: its handle, and a path that opens it again."""
    import tempfile

    with tempfile.TemporaryFile() as file:
        handle = os.dup(file.fileno())
    return handle, f"/proc/{os.getpid()}/fd/{handle}"


def read_range(path: str | None, start: int, end: int | None, backwards: bool, finished: bool) -> LogPiece:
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
        lines = whole_lines(data)
        is_the_end = finished and start + len(data) == size
        is_one_long_line = not lines and len(data) == LAUNCH_BYTES
        return text_piece(data if hole or is_the_end or is_one_long_line else lines, start)


def _window_start(handle: int, start: int, end: int) -> int:
    """Where the last megabyte of a range begins. A hole is taken whole, and by itself."""
    window = os.pread(handle, LAUNCH_BYTES, end - LAUNCH_BYTES)
    if window.endswith(HOLE):
        hole = os.lseek(handle, start, os.SEEK_HOLE)
        before = bytes_before(handle, hole)
        return max(start, hole - len(before) + len(before.rstrip(b"\0"))) if hole < end else end - LAUNCH_BYTES
    if HOLE in window:
        return end - LAUNCH_BYTES + window.rfind(HOLE) + len(HOLE)
    return next_line(handle, end - LAUNCH_BYTES)


def _missing(handle: int, start: int, end: int) -> LogPiece:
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
    return LogPiece("text", start, end, mark)


def search(path: str | None, text: str, start: int, end: int) -> list[LogPiece]:
    with opened(path) as (handle, size):
        found = matching_lines(handle, start, min(end, size), [text.encode().lower()], 200, fold_case=True)
    return [text_piece(line, offset) for offset, line in found]


def cap(path: str, keep_bytes: int) -> int:
    """Frees the middle of a log, keeping the launch and the latest part.

    Returns the bytes left on disk. Punching a hole keeps every offset valid and needs nothing of the server, which goes
    on appending.
    """
    import ctypes

    punch_hole_keeping_size = 3
    head = 4 * LAUNCH_BYTES
    handle = os.open(path, os.O_RDWR)
    try:
        size = os.fstat(handle).st_size
        if size > keep_bytes + head:
            start = next_line(handle, head)
            end = next_line(handle, size - keep_bytes)
            span = ctypes.c_int64(start), ctypes.c_int64(max(1, end - start))
            if ctypes.CDLL(None, use_errno=True).fallocate(handle, punch_hole_keeping_size, *span):
                raise AgentError(f"This file system cannot free part of a file: {os.strerror(ctypes.get_errno())}.")
        return os.fstat(handle).st_blocks * 512
    finally:
        os.close(handle)
