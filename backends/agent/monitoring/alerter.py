"""Puts one run's events on record, and has its on_alert run for those that are alerts."""

from __future__ import annotations

import threading
import time
from dataclasses import replace

from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.monitoring import alert_command
from servedeck.backends.agent.store.events import EventLog
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.alerts import ALERT_KINDS, ServerEvent
from servedeck.backends.protocol.operations.runs import RunsOf
from servedeck.backends.protocol.records import RunRecord

_NEED_AN_ALL_CLEAR = ("failed", "stalled", "limit_broken")


class Alerter:
    """Commands run one after another in the background, so that a slow pager holds nothing up and order is kept."""

    def __init__(self, records: Records, run: int, record: RunRecord) -> None:
        self.records = records
        self.run = run
        self.record = record
        self.log = EventLog(records)
        self._last_command: threading.Thread | None = None

    def _named(self, event: ServerEvent) -> ServerEvent:
        profile = self.record.name or alert_command.alerting_of(self.records, self.run).profile
        port = self.records.port(self.run)
        return replace(event, time=round(event.time, 2), run=self.run, port=port, profile=profile or None)

    def tell(self, event: ServerEvent) -> None:
        event = self._named(event)
        self.log.add(event)
        command = alert_command.alerting_of(self.records, self.run).command
        if command and event.kind in ALERT_KINDS:
            self._last_command = in_background(self._run_after, self._last_command, command, event)

    def _run_after(self, earlier: threading.Thread | None, command: list[str], event: ServerEvent) -> None:
        if earlier:
            earlier.join()
        problem = alert_command.run(command, event)
        if problem:
            self.log.add(self._named(ServerEvent(time.time(), "alert_failed", problem)))

    def clear_earlier_runs(self) -> None:
        """An alert that an earlier run of this server left open is over once this one is ready."""
        kinds = (*_NEED_AN_ALL_CLEAR, "recovered")
        port = self.records.port(self.run)
        earlier = [event for event in self.log.latest() if event.kind in kinds]
        for event in reversed(earlier):
            if event.run and self.records.is_run_of(event.run, RunsOf(self.record.name, self.record.role, port)):
                if event.kind != "recovered" and event.run < self.run:
                    message = f"Run {self.run} is ready in place of run {event.run}."
                    self.tell(ServerEvent(time.time(), "recovered", message, recovered_from=event.kind))
                return

    def wait(self) -> None:
        if self._last_command:
            self._last_command.join()
