"""One change to a server at a time. The lock is the kernel's, so it frees itself when its holder dies."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import time

from servedeck.backends.agent.processes.procs import SCOPE_VARIABLE
from servedeck.backends.protocol.errors import AgentError

# The node's own disk and the same for every Unix user, which rules out the home folder and $TMPDIR.
FOLDER = "/tmp"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def prefix(scope: str) -> str:
    return os.path.join(FOLDER, f".servedeck-{_digest(scope)}-")


def shared_path(name: str) -> str:
    return prefix(os.environ.get(SCOPE_VARIABLE, "")) + name


def open_shared(name: str, flags: int) -> int:
    """A file that every user may write. A link that one of them put in its place is not followed."""
    path = shared_path(name)
    with contextlib.suppress(FileExistsError):
        handle = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666)
        os.fchmod(handle, 0o666)
        return handle
    handle = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
    if os.fstat(handle).st_nlink != 1:
        os.close(handle)
        raise AgentError(f"{path} is a link to another file. Remove it.", "refused")
    return handle


def acquire(names: list[str], holder: str) -> list[int]:
    handles: list[int] = []
    try:
        for name in sorted(set(names)):
            handles.append(open_shared(f"{_digest(name)}.lock", os.O_RDWR))
            try:
                fcntl.flock(handles[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                other = os.pread(handles[-1], 300, 0).decode(errors="replace") or "another operator"
                raise AgentError(f"{name} is locked by {other}. Try again when that is done.", "refused") from None
            with contextlib.suppress(OSError):
                os.ftruncate(handles[-1], 0)
                os.pwrite(handles[-1], f"{holder} since {time.strftime('%H:%M:%S')}".encode(errors="replace"), 0)
    except BaseException:
        release(handles)
        raise
    return handles


def release(handles: list[int]) -> None:
    while handles:
        os.close(handles.pop())
