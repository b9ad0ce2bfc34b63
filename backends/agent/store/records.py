"""Run records on the node: one folder for each launch, with a file for each part."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time
from dataclasses import dataclass, replace
from typing import Any, Iterator, TypeVar

from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store import parts
from servedeck.backends.agent.store.folder import StateFolder
from servedeck.backends.agent.store.parts import Part
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.operations.runs import RunsOf
from servedeck.backends.protocol.records import Notes, RunRecord, RunStatus

T = TypeVar("T")
MOST_CACHED_FILES = 500


@dataclass(frozen=True)
class RunNumber:
    """last.json and baseline.json."""

    run: int | None


class Records(StateFolder):
    """The node's run records. A file is cached until it changes."""

    def __init__(self, state_dir: str = "") -> None:
        super().__init__(state_dir)
        self._cache: dict[str, tuple[tuple[int, int], Any]] = {}
        self._servers: dict[int, RunsOf] = {}
        self._numbers: list[int] = []
        self._numbers_stamp = (0, 0)
        self._unwritten: dict[tuple[int, Part[Any]], Any] = {}
        self._writing = threading.Lock()

    def part_path(self, run: int, part: Part[Any]) -> str:
        return f"{self.root}/runs/{run}/{part.name}.json"

    def log_path(self, run: int) -> str:
        return self.path("runs", run, "log")

    def write(self, run: int, part: Part[T], value: T) -> None:
        self.save(self.part_path(run, part), encode(value, compact=True), part.private)

    def try_write(self, run: int, part: Part[T], value: T) -> bool:
        """For bookkeeping that must not stop the work when the disk is full."""
        try:
            self.write(run, part, value)
        except OSError:
            return False
        return True

    def write_eventually(self, run: int, part: Part[T], value: T) -> None:
        """What a full disk refuses is written by a later `catch_up`. This process reads it back meanwhile."""
        with self._writing:
            self._unwritten[run, part] = value
        self.catch_up()

    def catch_up(self) -> bool:
        """Returns whether all is written now."""
        with self._writing:
            for (run, part), value in list(self._unwritten.items()):
                if self.try_write(run, part, value):
                    del self._unwritten[run, part]
            return not self._unwritten

    def read(self, run: int, part: Part[T]) -> T | None:
        value: T | None = self._unwritten.get((run, part)) if self._unwritten else None
        if value is not None:
            return value
        path = self.part_path(run, part)
        try:
            status = os.stat(path)
        except OSError:
            return None
        stamp = (status.st_ino, status.st_mtime_ns)
        cached_stamp, value = self._cache.get(path, (None, None))
        if cached_stamp != stamp:
            if len(self._cache) > MOST_CACHED_FILES:
                self._cache = {}
            value = self.read_as(path, part.kind, part.required)
            self._cache[path] = (stamp, value)
        return value

    def is_skipped(self, run: int, part: Part[Any]) -> bool:
        return self.read(run, part) is None and self.part_path(run, part) in self.skipped

    def launch(self, run: int) -> RunRecord | None:
        """What a run was asked to be; None where that part is damaged or from a newer format."""
        return self.read(run, parts.RUN)

    def status(self, run: int) -> RunStatus:
        return self.read(run, parts.STATUS) or RunStatus()

    def notes(self, run: int) -> Notes:
        return self.read(run, parts.NOTES) or Notes()

    def port(self, run: int) -> int | None:
        """A run's real port. A wrapper may have changed it from the one that was asked for."""
        record = self.launch(run)
        return self.status(run).port or (record.port if record else None)

    def is_run_of(self, run: int | None, server: RunsOf) -> bool:
        """Whether a run is a server's. The answer for an ended run cannot change, so its record is read only once."""
        if run is None:
            return False
        own = self._servers.get(run)
        if own is None:
            record = self.launch(run)
            if record is None:
                return False
            own = RunsOf(record.name, record.role, self.port(run))
            if self.status(run).ended:
                self._servers[run] = own
        return server.is_same_server(own)

    def baseline(self) -> int | None:
        stored = self.read_as(self.path("baseline.json"), RunNumber)
        return stored.run if stored else None

    def set_baseline(self, run: int | None) -> None:
        self.save(self.path("baseline.json"), encode(RunNumber(run)))

    def open_log(self, run: int, flags: int) -> int:
        """A server may log its secrets, so a team's folder does not share the log of a run that has any."""
        has_secrets = os.path.exists(self.part_path(run, parts.SECRETS))
        return self.open_file(self.log_path(run), flags, private=has_secrets)

    def numbers(self) -> list[int]:
        """All runs, newest first."""
        try:
            status = os.stat(self.path("runs"))
        except OSError:
            return []
        stamp = (status.st_mtime_ns, status.st_nlink)
        if stamp != self._numbers_stamp or time.time() - status.st_mtime < 2:
            names = procs.listing(self.path("runs"))
            self._numbers = sorted((int(name) for name in names if name.isdigit()), reverse=True)
            self._numbers_stamp = stamp
        return self._numbers

    def active(self) -> list[int]:
        """Runs whose end is not recorded yet."""
        return [int(name) for name in procs.listing(self.path("active")) if name.isdigit()]

    def deactivate(self, run: int) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path("active", run))

    @contextlib.contextmanager
    def numbering(self) -> Iterator[None]:
        """A lock across processes, under which runs and results get their numbers."""
        handle = self.open_file(self.path("numbering.lock"), os.O_RDWR)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX)
            yield
        finally:
            os.close(handle)

    def create(self, record: RunRecord, status: RunStatus, private_parts: dict[Part[Any], Any]) -> int:
        """Call it inside `numbering`. The folder appears whole or not at all, and a number is never used twice."""
        import shutil

        last = self.read_as(self.path("last.json"), RunNumber) or RunNumber(0)
        run = max([last.run or 0, *self.numbers()[:1]]) + 1
        scratch = self.path("runs", f".{run}.new")
        files: dict[Part[Any], Any] = {parts.RUN: replace(record, run=run), parts.STATUS: status, **private_parts}
        try:
            for part, value in files.items():
                self.save(os.path.join(scratch, f"{part.name}.json"), encode(value, compact=True), part.private)
            self.save(self.path("last.json"), encode(RunNumber(run)))
            os.close(self.open_file(self.path("active", run), os.O_WRONLY))
            os.rename(scratch, self.path("runs", run))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return run
