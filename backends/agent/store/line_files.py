"""Files with one JSON document a line. A crash or a full disk can spoil a line, and never more than that line."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque

from servedeck.backends.agent.store.folder import StateFolder

MOST_UNWRITTEN = 1000
"""While the disk is full, this many lines wait in memory: over two hours of a busy server."""


class Appender:
    """Appends lines to files. A line that a full disk refuses is kept, and written by a later call."""

    def __init__(self, folder: StateFolder) -> None:
        self._folder = folder
        self._unwritten: deque[tuple[str, bytes]] = deque(maxlen=MOST_UNWRITTEN)
        self._lock = threading.Lock()

    def append(self, path: str, line: bytes) -> bool:
        with self._lock:
            self._unwritten.append((path, line))
        return self.catch_up()

    def catch_up(self) -> bool:
        """Returns whether all is written now."""
        with self._lock, contextlib.suppress(OSError):
            while self._unwritten and self._write(*self._unwritten[0]):
                self._unwritten.popleft()
        return not self._unwritten

    def _write(self, path: str, line: bytes) -> bool:
        handle = self._folder.open_file(path, os.O_RDWR | os.O_APPEND)
        try:
            size = os.fstat(handle).st_size
            if size and os.pread(handle, 1, size - 1) != b"\n":  # the last line was cut short
                line = b"\n" + line
            return os.write(handle, line) >= len(line) - 1  # all but the newline can be read
        finally:
            os.close(handle)
