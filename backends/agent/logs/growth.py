"""Notices a log that is filling its disk, and frees the middle of one of our own just before it does."""

from __future__ import annotations

import collections
import contextlib
import os
import time

from servedeck.backends.agent.logs import files
from servedeck.backends.agent.store.disk import free_bytes
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.readings import LogGrowth

WINDOW_S = 10
FAST_BYTES_S = 1e6
SOON_S = 3600
LARGE_BYTES = 8 << 20
RESERVE_BYTES = 256 << 20
RESERVE_S = 3
MOST_KEPT_BYTES = 256 << 20
LEAST_KEPT_BYTES = 1 << 20
FASTEST_BYTES_S = 200e6
"""No server logs faster than this. With the free space, it gives the time until the next check."""


class Growth:
    """Measures how fast one log grows."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._samples: collections.deque[tuple[float, int]] = collections.deque()

    def _rate(self, size: int) -> float | None:
        now = time.monotonic()
        self._samples.append((now, size))
        while len(self._samples) > 2 and now - self._samples[1][0] > WINDOW_S:
            self._samples.popleft()
        then, earlier_size = self._samples[0]
        return max(0, size - earlier_size) / (now - then) if now - then > 0.3 else None

    def warning(self) -> LogGrowth | None:
        try:
            status = os.stat(self.path)
        except OSError:
            return None
        rate = self._rate(status.st_size)
        if rate is None:
            is_suspect = status.st_size > LARGE_BYTES and time.time() - status.st_mtime < 2
            return LogGrowth() if is_suspect else None
        free = free_bytes(self.path) if rate else None
        # One burst, such as a launch's argument dump, is no trend.
        if free is None or status.st_size < LARGE_BYTES or (rate < FAST_BYTES_S and free / rate > SOON_S):
            return None
        return LogGrowth(bytes_s=float(f"{rate:.2g}"), full_in_s=float(f"{free / rate:.2g}"))

    def make_room(self) -> float:
        """Returns how many seconds may pass until the next call."""
        with contextlib.suppress(AgentError, OSError):
            status = os.stat(self.path)
            disk = os.statvfs(self.path)
            rate = self._rate(status.st_size)
            free = disk.f_bavail * disk.f_frsize
            reserve = min(RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 20)
            if rate and free < reserve + rate * RESERVE_S:
                files.cap(self.path, max(LEAST_KEPT_BYTES, min(MOST_KEPT_BYTES, status.st_blocks * 512 // 4)))
            return max(0.1, min(5, free / FASTEST_BYTES_S))
        return 5
