"""Short lists that every Unix user of the node reads and rewrites. Any of them may have put anything there."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import time
from typing import Any, Generic, Iterator, TypeVar

from servedeck.backends.agent.store import locks
from servedeck.backends.protocol.codec import decode, encode
from servedeck.backends.protocol.errors import AgentError

T = TypeVar("T")
MOST_BYTES = 1 << 18
MOST_ENTRIES = 256
READ_PATIENCE_S = 0.1
WRITE_PATIENCE_S = 2
LONGEST_NAME = 64


def one_line(text: str, length: int = LONGEST_NAME) -> str:
    return "".join(character if character.isprintable() else " " for character in text[:length])


def _lock(handle: int, kind: int, patience_s: float) -> bool:
    deadline = time.monotonic() + patience_s
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(handle, kind | fcntl.LOCK_NB)
            return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)


@functools.lru_cache(maxsize=4)
def _entries(kind: type, content: bytes) -> tuple[Any, ...]:
    entries: list[Any] = []
    for line in content.splitlines()[:MOST_ENTRIES]:
        with contextlib.suppress(ValueError, RecursionError):
            entries.append(decode(kind, json.loads(line)))
    return tuple(entries)


class SharedList(Generic[T]):
    """One JSON entry a line. It is rewritten in place, since in /tmp only its owner could replace it."""

    def __init__(self, name: str, kind: type[T]) -> None:
        self.name = name
        self.kind: type = kind

    def read(self) -> tuple[T, ...]:
        with contextlib.suppress(OSError):
            handle = os.open(locks.shared_path(self.name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                _lock(handle, fcntl.LOCK_SH, READ_PATIENCE_S)  # a writer that hangs must not hide the list
                return self._read(handle)
            finally:
                os.close(handle)
        return ()

    def _read(self, handle: int) -> tuple[T, ...]:
        return _entries(self.kind, os.pread(handle, min(os.fstat(handle).st_size, MOST_BYTES), 0))

    @contextlib.contextmanager
    def changing(self) -> Iterator[list[T]]:
        """What is in the list at the end is written."""
        path = locks.shared_path(self.name)
        try:
            with open(locks.open_shared(self.name, os.O_RDWR), "r+b") as file:
                if not _lock(file.fileno(), fcntl.LOCK_EX, WRITE_PATIENCE_S):
                    raise AgentError(f"Another process keeps {path} locked.", "refused")
                entries = list(self._read(file.fileno()))
                yield entries
                content = b"".join(json.dumps(encode(entry)).encode() + b"\n" for entry in entries)
                if len(entries) > MOST_ENTRIES or len(content) > MOST_BYTES:
                    raise AgentError(f"{path} is full.")
                file.write(content)
                file.truncate()
        except OSError as error:
            raise AgentError(f"{path} cannot be written: {error.strerror or error}.") from None
