"""Stored results. They are numbered as they are stored, so that their order does not rest on the clock."""

from __future__ import annotations

import functools
import itertools
import time
from dataclasses import dataclass, replace
from typing import Iterable, Iterator, TypeVar

from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.operations.measuring import FindBenchmarks, FindComparisons, FindProbes
from servedeck.backends.protocol.operations.runs import RunsOf
from servedeck.backends.protocol.probe_results import ProbeResult
from servedeck.backends.protocol.results import AbResult, BenchResult, StoredResult, StoredTimings

T = TypeVar("T")
KINDS: tuple[type[StoredResult], ...] = (BenchResult, AbResult, ProbeResult)


@dataclass(frozen=True)
class Subject:
    """What a result measured."""

    node: str
    run: int | None
    hardware: str
    workload_id: str | None
    levels: tuple[str, ...]


@dataclass(frozen=True)
class IndexEntry:
    """What is remembered of a result's file, so that a search need not read them all again."""

    name: str
    kind: type[StoredResult]
    sequence: int
    subject: Subject


def _file_name(result: StoredResult) -> str:
    second = time.strftime("%Y%m%dT%H%M%S", time.gmtime(result.time))
    fraction = f"{result.time % 1:.3f}"[1:]
    return f"{result.file_prefix}-{second}{fraction}.json"


def _loads_of(result: BenchResult) -> tuple[str, ...]:
    if result.capacity:
        return (repr(result.slo),)
    return tuple(level.label for level in result.levels)


def _matches(wanted: object, value: object) -> bool:
    return wanted is None or wanted == value


class Results:
    """The results in a node's state folder."""

    def __init__(self, records: Records) -> None:
        self.records = records
        self._entries: dict[str, IndexEntry | None] = {}

    def _path(self, name: str) -> str:
        return self.records.path("results", name)

    def _read_entry(self, name: str) -> IndexEntry | None:
        kind = next((kind for kind in KINDS if name.startswith(f"{kind.file_prefix}-")), None)
        result = self.records.read_as(self._path(name), kind) if kind else None
        if result is None:
            return None
        workload_id = None if isinstance(result, ProbeResult) else result.workload.id
        levels = _loads_of(result) if isinstance(result, BenchResult) else ()
        subject = Subject(result.node, result.run, result.hardware, workload_id, levels)
        return IndexEntry(name, type(result), result.sequence or 0, subject)

    def _newest_first(self) -> list[IndexEntry]:
        names = [name for name in procs.listing(self.records.path("results")) if name.endswith(".json")]
        known = self._entries
        entries = {name: known[name] if name in known else self._read_entry(name) for name in names}
        self._entries = entries
        return sorted(filter(None, entries.values()), key=lambda entry: (entry.sequence, entry.name), reverse=True)

    def _read(self, kind: type[T], entries: Iterable[IndexEntry]) -> Iterator[T]:
        for entry in entries:
            result = self.records.read_as(self._path(entry.name), kind)
            if result is not None:
                yield result

    def _on_hardware(self, kind: type[T], hardware: str | None) -> Iterator[T]:
        entries = [entry for entry in self._newest_first() if entry.kind is kind]
        return self._read(kind, (entry for entry in entries if _matches(hardware, entry.subject.hardware)))

    def _timings_path(self, result: BenchResult) -> str:
        return self.records.path("results", "timings", _file_name(result))

    def _store_timings_apart(self, result: BenchResult) -> BenchResult:
        """Moves the requests' timings to a file of their own. They are large, and listing results must stay quick."""
        if any(level.timings for level in result.levels):
            timings = StoredTimings(tuple(level.timings or () for level in result.levels))
            self.records.save(self._timings_path(result), encode(timings))
        return result.without_timings()

    def _with_timings(self, result: BenchResult) -> BenchResult:
        stored = self.records.read_as(self._timings_path(result), StoredTimings)
        if stored is None or len(stored.levels) != len(result.levels):
            return result
        levels = (replace(level, timings=timings) for level, timings in zip(result.levels, stored.levels))
        return replace(result, levels=tuple(levels))

    def save(self, result: StoredResult) -> None:
        name = _file_name(result)
        if isinstance(result, BenchResult):
            result = self._store_timings_apart(result)
        with self.records.numbering():
            sequence = max((entry.sequence for entry in self._newest_first()), default=0) + 1
            self.records.save(self._path(name), encode(replace(result, sequence=sequence)))
            self._entries = {other: entry for other, entry in self._entries.items() if other != name}

    def benchmarks(self, wanted: FindBenchmarks) -> tuple[BenchResult, ...]:
        chosen = []
        seen = set()
        for entry in self._newest_first():
            if entry.kind is not BenchResult or not _matches(wanted.node, entry.subject.node):
                continue
            if wanted.runs is not None and entry.subject.run not in wanted.runs:
                continue
            if wanted.of and not self.records.is_run_of(entry.subject.run, wanted.of):
                continue
            if not (wanted.newest_only and entry.subject in seen):
                chosen.append(entry)
                seen.add(entry.subject)
        results = self._read(BenchResult, chosen[: wanted.limit])
        return tuple(map(self._with_timings, results) if wanted.with_timings else results)

    def comparisons(self, wanted: FindComparisons) -> tuple[AbResult, ...]:
        found = (
            result
            for result in self._on_hardware(AbResult, wanted.hardware)
            if _matches(wanted.metric, result.metric) and _matches(wanted.concurrency, result.concurrency)
        )
        if wanted.of:
            server = wanted.of
            found = (result for result in found if self._has_launched(result, server))
        return tuple(itertools.islice(found, wanted.limit))

    def _has_launched(self, result: AbResult, server: RunsOf) -> bool:
        return any(self.records.is_run_of(launch.run, server) for launch in result.launches)

    def probes(self, wanted: FindProbes) -> tuple[ProbeResult, ...]:
        found = (
            result
            for result in self._on_hardware(ProbeResult, wanted.hardware)
            if _matches(wanted.backend, result.backend) and _matches(wanted.world_size, result.world_size)
        )
        return tuple(itertools.islice(found, wanted.limit))


@functools.lru_cache(maxsize=None)
def results_of(records: Records) -> Results:
    """One for each agent, so that what it remembers outlasts a request."""
    return Results(records)
