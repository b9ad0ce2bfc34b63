"""Stored results. They are numbered as they are stored, so that their order does not rest on the clock."""

from __future__ import annotations

import re
from typing import NamedTuple

from servedeck.backends.agent.common import Json
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store import shapes
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.errors import AgentError

SEARCHED = ("run", "node", "key", "hardware", "metric", "concurrency", "backend", "world_size")


class Entry(NamedTuple):
    sequence: int
    name: str
    fields: Json


class Results:
    def __init__(self, records: Records) -> None:
        self.records = records
        self._entries: dict[str, Entry | None] = {}

    def _read(self, name: str) -> Json | None:
        shape = shapes.RESULTS.get(name.partition("-")[0])
        return self.records.read_checked(self.records.path("results", name), shape) if shape else None

    def _entry(self, name: str) -> Entry | None:
        document = self._read(name)
        if document is None:
            return None
        fields = {key: document.get(key) for key in SEARCHED}
        return Entry(document.get("sequence", 0), name, {**fields, "workload": document.get("workload", {}).get("id")})

    def _newest_first(self) -> list[Entry]:
        names = [name for name in procs.listing(self.records.path("results")) if name.endswith(".json")]
        known = self._entries
        self._entries = {name: known[name] if name in known else self._entry(name) for name in names}
        return sorted(filter(None, self._entries.values()), key=lambda entry: entry[:2], reverse=True)

    def save(self, name: str, document: Json) -> None:
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise AgentError(f"{name!r} cannot name a result.", "input")
        with self.records.numbering():
            sequence = max((entry.sequence for entry in self._newest_first()), default=0) + 1
            self.records.save(self.records.path("results", f"{name}.json"), {**document, "sequence": sequence})
            self._entries.pop(f"{name}.json", None)

    def find(self, kind: str, where: dict[str, list[object]], limit: int | None, distinct: bool) -> list[Json]:
        """Newest first. With `distinct`, only the newest of each run and workload."""
        found: dict[object, str] = {}
        for entry in self._newest_first():
            if entry.name.startswith(f"{kind}-") and all(entry.fields[key] in values for key, values in where.items()):
                found.setdefault(repr(entry.fields) if distinct else entry.name, entry.name)
        return list(filter(None, map(self._read, list(found.values())[:limit])))
