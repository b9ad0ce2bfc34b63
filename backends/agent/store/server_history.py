"""A server's history over a span, across its runs: the recorded periods, and the events among them."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Iterator

from servedeck.backends.agent.store import parts
from servedeck.backends.agent.store.events import EventLog
from servedeck.backends.agent.store.past_runs import require_run
from servedeck.backends.agent.store.period_files import RESOLUTIONS, PeriodFile, Resolution, period_files
from servedeck.backends.agent.store.period_reading import read_periods
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.alerts import ServerEvent
from servedeck.backends.protocol.operations.runs import RunsOf
from servedeck.backends.protocol.operations.serving import ReadHistory, RecordedSpan
from servedeck.backends.protocol.traffic import Period


def runs_of(records: Records, request: ReadHistory) -> list[int]:
    """Oldest first. A server's runs follow each other, so the search ends at one that was over before the span."""
    if request.run is not None:
        require_run(records, request.run)
        return [request.run]
    runs = []
    for run in records.numbers():
        if not records.is_run_of(run, RunsOf(request.name, request.role, request.port)):
            continue
        status = records.status(run)
        if status.ready_at and status.ended and status.ended < request.since:
            break
        runs.append(run)
    return runs[::-1]


def _lifecycle_events(records: Records, run: int, has_failure_on_record: bool) -> Iterator[ServerEvent]:
    """A run's launch, readiness and end. They come from its record, so a run that had no keeper has them too."""
    record = records.launch(run)
    if record is None:
        return
    status = records.status(run)
    stop = records.read(run, parts.STOP)
    summary = records.read(run, parts.SUMMARY)
    if record.adopted:
        yield ServerEvent(record.started, "launched", f"Run {run} was started outside servedeck.")
    else:
        how = f" in place of run {record.rollback_of.run}" if record.rollback_of else ""
        edits = f", with edits to {', '.join(edit.partition('=')[0] for edit in record.edits)}" if record.edits else ""
        launched = status.launched or record.started
        yield ServerEvent(launched, "launched", f"{record.user} launched run {run}{how}{edits}.")
        if status.ready_at and not status.ready_seen_late:
            yield ServerEvent(status.ready_at, "ready", f"Run {run} was ready.")
    if not status.ended or has_failure_on_record:
        return
    if stop and stop.was != "failed" and not stop.failed:
        yield ServerEvent(stop.time or status.ended, "stopped", f"{stop.user} stopped run {run}.")
    elif status.error or stop or not (status.ready_at or record.adopted) or (summary and summary.state == "failed"):
        yield ServerEvent(status.ended, "failed", f"The log of run {run} shows how it ended.")
    else:
        how = "was found to have ended" if status.exit is None else "ended"
        yield ServerEvent(status.ended, "stopped", f"Run {run} {how}.")


def _events(records: Records, runs: list[int], since: float, until: float) -> list[ServerEvent]:
    recorded = [event for event in EventLog(records).between(since, max(until, time.time())) if event.run in runs]
    failed = {event.run for event in recorded if event.kind == "failed"}
    lives = [replace(event, run=run) for run in runs for event in _lifecycle_events(records, run, run in failed)]
    return sorted(
        (event for event in [*lives, *recorded] if since <= event.time <= until), key=lambda event: event.time
    )


def _resolution(records: Records, runs: list[int], request: ReadHistory) -> Resolution:
    """The finest resolution that gives no more periods than were asked for."""
    seconds = 0.0
    for run in runs:
        status = records.status(run)
        began = max(request.since, status.ready_at or request.until)
        seconds += max(0, min(request.until, status.ended or time.time()) - began)
    fitting = (resolution for resolution in RESOLUTIONS if seconds / resolution.step_s <= request.most_periods)
    return next(fitting, RESOLUTIONS[-1])


def read(records: Records, request: ReadHistory) -> RecordedSpan:
    runs = runs_of(records, request)
    files: dict[int, list[PeriodFile]] = {}
    for file in period_files(records):
        files.setdefault(file.run, []).append(file)
    resolution = _resolution(records, runs, request)
    periods: list[Period] = []
    for run in runs:
        found = read_periods(files.get(run, []), (request.since, request.until), resolution)
        periods += [replace(period, run=run) for period in found]
    periods.sort(key=lambda period: period.start)
    return RecordedSpan(periods, _events(records, runs, request.since, request.until))
