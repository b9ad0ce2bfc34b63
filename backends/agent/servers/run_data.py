"""A listed run's record, as this agent sees it."""

from __future__ import annotations

import threading
from dataclasses import replace
from typing import Callable, TypeVar

from servedeck.backends.agent.store import parts, run_secrets
from servedeck.backends.agent.store.parts import Part
from servedeck.backends.agent.store.records import Records
from servedeck.backends.agent.store.run_secrets import Secrets
from servedeck.backends.protocol.counts import Counts
from servedeck.backends.protocol.deltas import Delta, difference, patched
from servedeck.backends.protocol.records import RunRecord, RunStatus

T = TypeVar("T")


class RunData:
    """One run's files. Changes to its status are also kept in memory, in case they may not or cannot be written."""

    def __init__(self, records: Records, record: RunRecord, readonly: bool) -> None:
        self.records = records
        self.record = record
        self.run = record.run
        self.writable = self.run is not None and not readonly
        self._additions: Delta = {}
        self._lock = threading.Lock()
        self._own_traffic = Counts()
        self._secrets = Secrets()
        self._secrets_read_from: object = None

    @classmethod
    def unrecorded(cls, records: Records, record: RunRecord, status: RunStatus, secrets: Secrets) -> RunData:
        """A server that was found where no record can be written."""
        data = cls(records, record, readonly=True)
        data.update(lambda _: status)
        data._secrets = secrets
        return data

    def read(self, part: Part[T]) -> T | None:
        return None if self.run is None else self.records.read(self.run, part)

    def stored_status(self) -> RunStatus:
        return self.read(parts.STATUS) or RunStatus()

    def status(self) -> RunStatus:
        return patched(RunStatus, self.stored_status(), self._additions)

    @property
    def is_status_unreadable(self) -> bool:
        return self.run is not None and self.records.is_skipped(self.run, parts.STATUS)

    @property
    def is_withheld(self) -> bool:
        return self.run is not None and run_secrets.is_withheld(self.records, self.run)

    def update(self, change: Callable[[RunStatus], RunStatus]) -> None:
        """Only for a run that has no keeper, since a keeper writes its whole status."""
        with self._lock:
            status = change(self.status())
            if self.run is not None and self.writable and not self.is_status_unreadable:
                # The next agent asks the server again, so it must not find this one's failed attempt.
                self.records.try_write(self.run, parts.STATUS, replace(status, unanswered=None))
            self._additions = difference(self.stored_status(), status)

    def own_traffic(self) -> Counts:
        """What servedeck's own test of its readiness has added to its totals."""
        return self.read(parts.OWN_TRAFFIC) or self._own_traffic

    def set_own_traffic(self, counts: Counts) -> None:
        self._own_traffic = counts
        if self.run is not None and self.writable:
            self.records.try_write(self.run, parts.OWN_TRAFFIC, counts)

    def secrets(self) -> Secrets:
        """Returns the same object for as long as the files are unchanged."""
        files = (self.read(parts.SECRETS), self.read(parts.VARIABLES))
        if self.run is not None and files != self._secrets_read_from:
            self._secrets = run_secrets.load(self.records, self.run)
            self._secrets_read_from = files
        return self._secrets
