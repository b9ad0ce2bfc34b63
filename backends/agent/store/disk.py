"""Free space on a disk."""

from __future__ import annotations

import os

FULL_BYTES = 256 << 10


def free_bytes(path: str) -> int | None:
    try:
        disk = os.statvfs(path)
    except OSError:
        return None
    out_of_inodes = disk.f_files and not disk.f_favail
    return 0 if out_of_inodes else disk.f_bavail * disk.f_frsize


def is_full(path: str) -> bool:
    """Whether there is too little room left for a run's record."""
    free = free_bytes(path)
    return free is not None and free < FULL_BYTES
