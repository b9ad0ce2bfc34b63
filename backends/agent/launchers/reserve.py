"""Room on the disk for a rollback's records."""

from __future__ import annotations

import contextlib
import os
import tempfile

from servedeck.backends.agent.background import wait_until
from servedeck.backends.agent.store import disk
from servedeck.backends.agent.store.records import Records

RESERVED_BYTES = 1 << 20
RECORD_BYTES = 64 << 10
ROOM_S = 3600


class DiskReserve:
    """Holds back some of the disk, so that a rollback can write its record when the launch has filled it."""

    def __init__(self, records: Records) -> None:
        self.records = records
        self._held = contextlib.ExitStack()

    def take(self) -> None:
        with contextlib.suppress(OSError):
            file = self._held.enter_context(tempfile.TemporaryFile(dir=self.records.root))  # noqa: SIM115
            os.posix_fallocate(file.fileno(), 0, RESERVED_BYTES)

    def release(self) -> None:
        self._held.close()
        self.records.catch_up()

    def wait_for_room(self) -> None:
        """Waits until a record can be written. Whatever filled the disk may have taken the released space too."""
        wait_until(lambda: not self._is_full(), ROOM_S, pause_s=0.25)
        self.records.catch_up()

    def _is_full(self) -> bool:
        """Root can still write to a disk that shows no free space."""
        if not disk.is_full(self.records.root):
            return False
        try:
            with tempfile.TemporaryFile(dir=self.records.root) as file:
                os.posix_fallocate(file.fileno(), 0, RECORD_BYTES)
        except OSError:
            return True
        return False
