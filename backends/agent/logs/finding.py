"""Finds the file that a hand-started server writes its log to."""

from __future__ import annotations

import os
import stat

from servedeck.backends.agent.processes import procs


def _regular_file(pid: int, fd: int) -> str | None:
    handle = f"/proc/{pid}/fd/{fd}"
    try:
        status = os.stat(handle)
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    path = procs.link(handle)
    # A deleted file, or one inside a container, can still be read through the process.
    return path if os.path.exists(path) and os.path.samestat(status, os.stat(path)) else handle


def log_of(pid: int, hops: int = 3) -> str | None:
    """The file that a process writes to, directly or through `tee` at the end of a pipeline."""
    direct = _regular_file(pid, 2) or _regular_file(pid, 1)
    pipes = {target for target in (procs.link(f"/proc/{pid}/fd/{fd}") for fd in (1, 2)) if target.startswith("pipe:")}
    if direct or not pipes or not hops:
        return direct
    for reader in procs.pids():
        if procs.link(f"/proc/{reader}/fd/0") in pipes:
            copies = sorted(fd for fd in procs.open_files(reader) if fd > 2) if procs.title(reader) == "tee" else []
            found = next(filter(None, (_regular_file(reader, fd) for fd in copies)), None) or log_of(reader, hops - 1)
            if found:
                return found
    return None
