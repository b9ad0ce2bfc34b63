"""Recorded traffic on disk. Each period is written at three resolutions, so thinning only ever deletes whole files.

A file holds one run's periods of one resolution over a fixed stretch of time, and is compressed when that is over.
"""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from dataclasses import dataclass, replace

from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store.folder import StateFolder
from servedeck.backends.agent.store.line_files import Appender
from servedeck.backends.protocol import wire
from servedeck.backends.protocol.limits import HISTORY_S
from servedeck.backends.protocol.traffic import Period

FOLDER = "history"
HOUR = 3600
DAY = 24 * HOUR
IDLE_PERIOD_S = 55
SHORTEST_PAUSE_S = 5
"""A pause shorter than this is counted with the load before it."""
JOINED_WITHIN_S = 1
WORTH_COMPRESSING_BYTES = 32 << 10
_GZIP = 31
_NAME = re.compile(r"(\d+)-(\d+)s-(\d+)\.jsonl(\.gz)?")


@dataclass(frozen=True)
class Resolution:
    """Periods of about `step_s`, in files that each cover `file_s`, and that are kept for `kept_s`."""

    step_s: int
    file_s: int
    kept_s: int


RESOLUTIONS = (Resolution(10, HOUR, DAY), Resolution(120, DAY, 7 * DAY), Resolution(1800, 7 * DAY, HISTORY_S))
"""Finest first."""


@dataclass(frozen=True)
class PeriodFile:
    path: str
    run: int
    resolution: Resolution
    start: int

    @property
    def end(self) -> int:
        """A period is filed by its start, so the last one reaches past the file's own time."""
        return self.start + self.resolution.file_s + max(self.resolution.step_s, 2 * IDLE_PERIOD_S)

    def lines(self) -> list[bytes]:
        with contextlib.suppress(OSError, zlib.error), open(self.path, "rb") as file:
            data = file.read()
            return (zlib.decompressobj(_GZIP).decompress(data) if self.path.endswith(".gz") else data).split(b"\n")
        return []


def period_files(folder: StateFolder) -> list[PeriodFile]:
    by_step = {resolution.step_s: resolution for resolution in RESOLUTIONS}
    files = []
    for named in filter(None, map(_NAME.fullmatch, procs.listing(folder.path(FOLDER)))):
        run, step_s, start = map(int, named.groups()[:3])
        if step_s in by_step:
            files.append(PeriodFile(folder.path(FOLDER, named[0]), run, by_step[step_s], start))
    return files


def remove(files: list[PeriodFile]) -> None:
    for file in files:
        with contextlib.suppress(OSError):
            os.unlink(file.path)


def _compress(folder: StateFolder, path: str) -> None:
    """The plain file goes only once the compressed one is whole."""
    scratch = f"{path}.tmp"
    if os.path.exists(f"{path}.gz"):  # from an earlier keeper of this run
        return
    try:
        if os.path.getsize(path) < WORTH_COMPRESSING_BYTES:
            return
        packer = zlib.compressobj(wbits=_GZIP)
        with open(path, "rb") as plain, open(folder.open_file(scratch, os.O_WRONLY | os.O_TRUNC), "wb") as packed:
            for block in iter(lambda: plain.read(1 << 16), b""):
                packed.write(packer.compress(block))
            packed.write(packer.flush())
            packed.flush()
            os.fsync(packed.fileno())
        os.replace(scratch, f"{path}.gz")
        os.unlink(path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(scratch)


def _must_stay_apart(earlier: Period, later: Period) -> bool:
    """At the finest resolution, the start and the end of a load or a stall stay sharp."""
    if (earlier.benchmark, earlier.health) != (later.benchmark, later.health):
        return True
    if earlier.is_idle:
        return not later.is_idle
    return later.is_idle and later.seconds >= SHORTEST_PAUSE_S


class PeriodWriter:
    """Writes one run's history. It takes periods of any length, in order."""

    def __init__(self, folder: StateFolder, run: int) -> None:
        self._folder = folder
        self._run = run
        self._appender = Appender(folder)
        self._growing: dict[Resolution, Period] = {}
        self._paths: dict[Resolution, str] = {}

    def add(self, period: Period) -> None:
        finest = RESOLUTIONS[0]
        if finest in self._growing and _must_stay_apart(self._growing[finest], period):
            self.flush()
        grown = self._grow(finest, period)
        if grown.seconds >= (IDLE_PERIOD_S if grown.is_idle else 0.9 * finest.step_s):
            self.flush()

    def flush(self) -> None:
        """Writes the finest period now, however short it is."""
        self._write(RESOLUTIONS[0])

    def close(self) -> None:
        for resolution in RESOLUTIONS:
            self._write(resolution)
        if self.catch_up():
            for path in self._paths.values():
                _compress(self._folder, path)

    def catch_up(self) -> bool:
        return self._appender.catch_up()

    def _grow(self, resolution: Resolution, period: Period) -> Period:
        earlier = self._growing.get(resolution)
        if earlier and abs(period.start - earlier.end) > JOINED_WITHIN_S:  # a gap must stay a gap
            self._write(resolution)
            earlier = None
        self._growing[resolution] = earlier + period if earlier else period
        return self._growing[resolution]

    def _write(self, resolution: Resolution) -> None:
        period = self._growing.pop(resolution, None)
        if period is None or not period.seconds:
            return
        start = int(period.start // resolution.file_s * resolution.file_s)
        path = self._folder.path(FOLDER, f"{self._run}-{resolution.step_s}s-{start}.jsonl")
        is_written = self._appender.append(path, wire.to_line(replace(period, run=None)))
        if path != self._paths.get(resolution):
            if is_written and resolution in self._paths:
                _compress(self._folder, self._paths[resolution])
            self._paths[resolution] = path
            remove([file for file in period_files(self._folder) if file.end < period.end - file.resolution.kept_s])
        if resolution != RESOLUTIONS[-1]:
            coarser = RESOLUTIONS[RESOLUTIONS.index(resolution) + 1]
            grown = self._grow(coarser, period)
            if grown.start // coarser.step_s != grown.end // coarser.step_s:
                self._write(coarser)
