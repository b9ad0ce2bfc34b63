"""Which runs stand for the node's servers. A server is listed until another run takes its port or its profile."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

from servedeck.backends.agent.store import parts
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.codec import encode


@dataclass(frozen=True)
class LatestRuns:
    """cache/latest.json."""

    through: int = 0
    """The newest run that was looked at."""
    runs: list[int] = field(default_factory=list)


class Listing:
    """Keeps the latest runs in a cache file, so that a node with thousands of runs need not read them all."""

    def __init__(self, records: Records, readonly: bool) -> None:
        self.records = records
        self.readonly = readonly
        self._path = records.path("cache", "latest.json")
        self._cached = records.read_as(self._path, LatestRuns) or LatestRuns()
        self._shown: set[int] = set()

    def latest(self) -> list[int]:
        """Every run that is active, and the last run of each port and profile; newest first."""
        numbers = self.records.numbers()
        active = set(self.records.active())
        newest = numbers[0] if numbers else 0
        through = self._cached.through
        newer = [run for run in numbers if run > through] if newest > through else []
        latest: list[int] = []
        taken: set[object] = set()
        for run in sorted({*active, *self._cached.runs, *newer}, reverse=True):
            record = self.records.launch(run)
            if record:
                claims = {self.records.port(run), (record.name or run, record.role)}
                if run in active or not claims & taken:
                    latest.append(run)
                taken |= claims
        self._remember(LatestRuns(newest, latest))
        return latest

    def _remember(self, latest: LatestRuns) -> None:
        if latest != self._cached and not self.readonly:
            with contextlib.suppress(OSError):
                self.records.save(self._path, encode(latest))
        self._cached = latest

    def is_dismissed(self, run: int) -> bool:
        """Whether it is known to have been stopped on purpose, or its failure was acknowledged."""
        stop = self.records.read(run, parts.STOP)
        if stop and stop.done:
            return True
        summary = self.records.read(run, parts.SUMMARY)
        return summary is not None and summary.state == "stopped"

    def shown(self, latest: list[int]) -> list[int]:
        """Each listed run costs a reading of its log, so the dismissed ones wait until they are asked for."""
        active = self.records.active()
        for run in set(latest) - self._shown:
            stop = self.records.read(run, parts.STOP)
            awaits_successor = stop is not None and stop.next is not None
            if run in active or run == latest[0] or awaits_successor or not self.is_dismissed(run):
                self._shown.add(run)
        return [run for run in latest if run in self._shown]

    def recall(self, name: str | None, port: int | None) -> None:
        for run in self.latest():
            record = self.records.launch(run)
            if port == self.records.port(run) or (name and record and name == record.name):
                self._shown.add(run)
