"""Run records on the node: one folder a launch, each part a JSON file that is replaced in one step."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import socket
import threading
import time
from typing import Iterator, TypeVar

from servedeck.backends.agent.common import Json
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store import shapes
from servedeck.backends.protocol.codec import DecodeError, decode

T = TypeVar("T")
PRIVATE_PARTS = ("secrets", "variables", "snapshot")


def read_json(path: str) -> Json | None:
    """None where the file is missing or damaged."""
    try:
        with open(path, "rb") as file:
            document = json.load(file, parse_constant=lambda _: None)
    except (OSError, ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


class Records:
    def __init__(self, state_dir: str = "") -> None:
        home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        base = os.path.expanduser(state_dir) or os.path.join(home, "servedeck")
        # A team's folder is shared by making it group-writable; records are private otherwise.
        self.shared = bool(state_dir) and os.path.isdir(base) and bool(os.stat(base).st_mode & 0o020)
        self.root = os.path.join(base, "machines", socket.gethostname())
        self._cache: dict[str, tuple[tuple[int, int], Json | None]] = {}
        self._numbers: tuple[tuple[int, int], list[int]] = ((0, 0), [])
        self.skipped: dict[str, str] = {}
        """The files that could not be used, each with the reason."""

    def path(self, *parts: object) -> str:
        return os.path.join(self.root, *map(str, parts))

    def log_path(self, run: int) -> str:
        return self.path("runs", run, "log")

    def make_folder(self, path: str) -> None:
        if not os.path.isdir(path):
            self.make_folder(os.path.dirname(path))
            with contextlib.suppress(FileExistsError):
                os.mkdir(path)
                os.chmod(path, 0o2770 if self.shared else 0o700)

    def open_file(self, path: str, flags: int, private: bool = False) -> int:
        self.make_folder(os.path.dirname(path))
        mode = 0o660 if self.shared and not private else 0o600
        handle = os.open(path, flags | os.O_CREAT, mode)
        with contextlib.suppress(PermissionError):
            os.fchmod(handle, mode)
        return handle

    def save(self, path: str, document: Json, private: bool = False) -> None:
        scratch = f"{path}.{os.getpid()}-{threading.get_ident()}.tmp"
        try:
            with os.fdopen(self.open_file(scratch, os.O_WRONLY | os.O_TRUNC, private), "w") as file:
                json.dump({**document, "format": shapes.FORMAT}, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(scratch, path)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(scratch)

    def write(self, run: int, part: str, document: Json) -> None:
        self.save(self.path("runs", run, f"{part}.json"), document, private=part in PRIVATE_PARTS)

    def try_write(self, run: int | None, part: str, document: Json) -> bool:
        """For bookkeeping that must not stop the work when the disk is full."""
        try:
            if run is not None:
                self.write(run, part, document)
        except OSError:
            return False
        return True

    def read_checked(self, path: str, shape: Json) -> Json | None:
        document = read_json(path)
        problem = shapes.why_unusable(document, shape)
        self.skipped.pop(path, None)
        if problem and os.access(path, os.R_OK):  # another user's private file is not damaged
            self.skipped[path] = problem
        return None if problem else document

    def read_as(self, path: str, kind: type[T]) -> T | None:
        """None where the file is missing, damaged or from a newer servedeck. The last two are noted in `skipped`."""
        document = self.read_checked(path, {})
        if document is None:
            return None
        try:
            return decode(kind, document)
        except (DecodeError, RecursionError):
            self.skipped[path] = "it is damaged"
            return None

    def read(self, run: int, part: str) -> Json | None:
        path = self.path("runs", run, f"{part}.json")
        try:
            status = os.stat(path)
        except OSError:
            return None
        stamp, cached = (status.st_ino, status.st_mtime_ns), self._cache.get(path)
        if cached is None or cached[0] != stamp:
            if len(self._cache) > 500:
                self._cache = {}
            cached = self._cache[path] = (stamp, self.read_checked(path, shapes.PARTS[part]))
        return cached[1]

    def is_skipped(self, run: int, part: str) -> bool:
        return self.read(run, part) is None and self.path("runs", run, f"{part}.json") in self.skipped

    def launch(self, run: int) -> Json | None:
        """What a run was asked to be; None where that part is damaged or from a newer format."""
        return self.read(run, "run")

    def port(self, run: int) -> int | None:
        """A wrapper may have moved it from the port that was asked for."""
        port: int | None = (self.read(run, "status") or {}).get("port") or (self.launch(run) or {}).get("port")
        return port

    def baseline(self) -> int | None:
        return (self.read_checked(self.path("baseline.json"), {"run": shapes.Nullable(int)}) or {}).get("run")

    def has_secrets(self, run: int) -> bool:
        return os.path.exists(self.path("runs", run, "secrets.json"))

    def open_log(self, run: int, flags: int) -> int:
        """A server may log its secrets, so a team's folder does not share the log of a run that has any."""
        return self.open_file(self.log_path(run), flags, private=self.has_secrets(run))

    def numbers(self) -> list[int]:
        """All runs, newest first."""
        try:
            status = os.stat(self.path("runs"))
        except OSError:
            return []
        stamp = (status.st_mtime_ns, status.st_nlink)
        if stamp != self._numbers[0] or time.time() - status.st_mtime < 2:
            names = procs.listing(self.path("runs"))
            self._numbers = (stamp, sorted((int(name) for name in names if name.isdigit()), reverse=True))
        return self._numbers[1]

    def active(self) -> list[int]:
        """Runs whose end is not recorded yet."""
        return [int(name) for name in procs.listing(self.path("active")) if name.isdigit()]

    def deactivate(self, run: int) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path("active", run))

    @contextlib.contextmanager
    def numbering(self) -> Iterator[None]:
        handle = self.open_file(self.path("numbering.lock"), os.O_RDWR)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX)
            yield
        finally:
            os.close(handle)

    def create(self, record: Json, parts: dict[str, Json]) -> int:
        """Call it inside `numbering`. The folder appears whole or not at all, and a number is never used twice."""
        import shutil

        last = self.read_checked(self.path("last.json"), {"run": int}) or {}
        run = max([last.get("run", 0), *self.numbers()[:1]]) + 1
        scratch = self.path("runs", f".{run}.new")
        try:
            for part, document in {"run": {**record, "run": run}, **parts}.items():
                self.save(os.path.join(scratch, f"{part}.json"), document, private=part in PRIVATE_PARTS)
            self.save(self.path("last.json"), {"run": run})
            os.close(self.open_file(self.path("active", run), os.O_WRONLY))
            os.rename(scratch, self.path("runs", run))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return run
