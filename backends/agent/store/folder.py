"""The node's state folder: JSON files that are checked when they are read, and replaced in one step."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import socket
import threading
from typing import Any, TypeVar

from servedeck.backends.protocol.codec import DecodeError, decode

T = TypeVar("T")
FORMAT = 1
DAMAGED = "it is damaged"
TOO_NEW = "it is from a newer servedeck"


def read_json(path: str) -> dict[str, Any] | None:
    """None where the file is missing or damaged."""
    try:
        with open(path, "rb") as file:
            document = json.load(file, parse_constant=lambda _: None)
    except (OSError, ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


def _decode_file(path: str, kind: type[T], required: tuple[str, ...]) -> T:
    document = read_json(path)
    if document is None:
        raise DecodeError(DAMAGED)
    version = document.pop("format", FORMAT)
    if isinstance(version, int) and version > FORMAT:
        raise DecodeError(TOO_NEW)
    if version != FORMAT or any(document.get(key) is None for key in required):
        raise DecodeError(DAMAGED)
    try:
        return decode(kind, document)
    except DecodeError:
        raise DecodeError(DAMAGED) from None


def nearest_existing(path: str) -> str:
    """The path itself, or the one above it in which it would be made."""
    existing = os.path.abspath(path)
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    return existing


def write_file(path: str, text: str, mode: int) -> None:
    """Replaces a file in one step."""
    scratch = f"{path}.{os.getpid()}-{threading.get_ident()}.tmp"
    try:
        handle = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
        with os.fdopen(handle, "wb") as file:
            with contextlib.suppress(PermissionError):
                os.fchmod(handle, mode)
            file.write(text.encode(errors="surrogateescape"))
            file.flush()
            os.fsync(handle)
        os.replace(scratch, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(scratch)


class StateFolder:
    """Reads and writes the files of one node. An unusable file is skipped and left as it is."""

    def __init__(self, state_dir: str = "") -> None:
        home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        base = os.path.expanduser(state_dir) or os.path.join(home, "servedeck")
        # A team's folder is shared by making it group-writable; records are private otherwise.
        self.shared = bool(state_dir) and os.path.isdir(base) and bool(os.stat(base).st_mode & 0o020)
        self.root = os.path.join(base, "machines", socket.gethostname())
        self.skipped: dict[str, str] = {}
        """The files that could not be used, each with the reason."""

    def path(self, *parts: object) -> str:
        return os.path.join(self.root, *map(str, parts))

    def cache_path(self, kind: str, inputs: object) -> str:
        """The file that caches a result. `inputs` is JSON of all that the result depends on."""
        key = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:24]
        return self.path("cache", f"{kind}-{key}.json")

    def make_folder(self, path: str) -> None:
        if not os.path.isdir(path):
            self.make_folder(os.path.dirname(path))
            with contextlib.suppress(FileExistsError):
                os.mkdir(path)
                os.chmod(path, 0o2770 if self.shared else 0o700)

    def _mode(self, private: bool) -> int:
        return 0o660 if self.shared and not private else 0o600

    def open_file(self, path: str, flags: int, private: bool = False) -> int:
        self.make_folder(os.path.dirname(path))
        mode = self._mode(private)
        handle = os.open(path, flags | os.O_CREAT, mode)
        with contextlib.suppress(PermissionError):
            os.fchmod(handle, mode)
        return handle

    def save(self, path: str, document: dict[str, Any], private: bool = False) -> None:
        self.make_folder(os.path.dirname(path))
        write_file(path, json.dumps({**document, "format": FORMAT}), self._mode(private))

    def read_as(self, path: str, kind: type[T], required: tuple[str, ...] = ()) -> T | None:
        self.skipped.pop(path, None)
        try:
            return _decode_file(path, kind, required)
        except DecodeError as problem:
            if os.access(path, os.R_OK):  # another user's private file is not damaged
                self.skipped[path] = str(problem)
            return None
