"""Which runs stand for the node's servers. A server is listed until another run takes its port or its profile."""

from __future__ import annotations

import contextlib

from servedeck.backends.agent.store.records import Records

_CACHE_SHAPE = {"through": int, "runs": [int]}


class Listing:
    """Keeps the latest runs in a cache file, so that a node with thousands of runs need not read them all."""

    def __init__(self, records: Records, readonly: bool) -> None:
        self.records = records
        self.readonly = readonly
        self._path = records.path("cache", "latest.json")
        cached = records.read_checked(self._path, _CACHE_SHAPE) or {}
        self._through: int = cached.get("through", 0)
        self._latest: list[int] = cached.get("runs", [])
        self._shown: set[int] = set()

    def latest(self) -> list[int]:
        """Every run that is active, and the last run of each port and profile; newest first."""
        numbers, active = self.records.numbers(), set(self.records.active())
        newest = numbers[0] if numbers else 0
        newer = [run for run in numbers if run > self._through] if newest > self._through else []
        latest: list[int] = []
        taken: set[object] = set()
        for run in sorted({*active, *self._latest, *newer}, reverse=True):
            record = self.records.launch(run)
            if record:
                places = {self.records.port(run), (record.get("name") or run, record.get("role"))}
                if run in active or not places & taken:
                    latest.append(run)
                taken |= places
        if (newest, latest) != (self._through, self._latest):
            self._through, self._latest = newest, latest
            self._save()
        return latest

    def _save(self) -> None:
        if not self.readonly:
            with contextlib.suppress(OSError):
                self.records.save(self._path, {"through": self._through, "runs": self._latest})

    def is_dismissed(self, run: int) -> bool:
        """Whether it is known to have been stopped on purpose, or its failure was acknowledged."""
        stop = self.records.read(run, "stop") or {}
        return bool(stop.get("done")) or (self.records.read(run, "summary") or {}).get("state") == "stopped"

    def shown(self) -> list[int]:
        """Each listed run costs a reading of its log, so the dismissed ones wait until they are asked for."""
        latest, active = self.latest(), self.records.active()
        for run in set(latest) - self._shown:
            awaits_successor = (self.records.read(run, "stop") or {}).get("next")
            if run in active or run == latest[0] or awaits_successor or not self.is_dismissed(run):
                self._shown.add(run)
        return [run for run in latest if run in self._shown]

    def recall(self, name: str | None, port: int | None) -> None:
        for run in self.latest():
            if port == self.records.port(run) or (name and name == (self.records.launch(run) or {}).get("name")):
                self._shown.add(run)
