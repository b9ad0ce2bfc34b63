"""Finds and describes past runs, and adds to their notes."""

from __future__ import annotations

import contextlib
import itertools
import os
from dataclasses import replace

from servedeck.backends.agent.logs import files
from servedeck.backends.agent.logs.feed import LogFile
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store import parts, public, run_secrets
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.facts import Facts
from servedeck.backends.protocol.operations.runs import FindRuns, RunFilter, RunPage, StoredRun
from servedeck.backends.protocol.records import Notes, RunRecord


def require_run(records: Records, run: int) -> None:
    if not os.path.isdir(records.path("runs", run)):
        raise AgentError(f"There is no run {run}.", "input")


def _fingerprint_ids(records: Records, run: int) -> list[str]:
    names = [os.path.splitext(name) for name in procs.listing(records.path("runs", run))]
    prefix = parts.FINGERPRINT_PREFIX
    return [stem[len(prefix) :] for stem, suffix in names if stem.startswith(prefix) and suffix == ".json"]


def describe(records: Records, run: int, salt: str) -> StoredRun:
    require_run(records, run)
    record = records.launch(run)
    process = records.read(run, parts.PROCESS)
    is_active = os.path.exists(records.path("active", run))
    log_bytes = 0
    with contextlib.suppress(OSError):
        log_bytes = os.stat(records.log_path(run)).st_blocks * 512
    return StoredRun(
        run,
        record=public.public_record(record, run_secrets.load(records, run), is_active) if record else None,
        status=records.status(run),
        process=public.public_process(process, record) if process and record else None,
        facts=records.read(run, parts.FACTS) or Facts(),
        effective=records.read(run, parts.EFFECTIVE),
        summary=records.read(run, parts.SUMMARY),
        notes=records.notes(run),
        secret_prints=public.secret_prints(records, run, salt),
        log_bytes=log_bytes,
        withheld=run_secrets.is_withheld(records, run),
        fingerprints=_fingerprint_ids(records, run),
    )


def _record_matches(record: RunRecord, where: RunFilter) -> bool:
    return (
        where.name in (None, record.name)
        and where.role in (None, record.role)
        and where.engine in (None, record.engine)
        and where.deployment in (None, record.deployment_id)
        and (where.command is None or record.argv[: len(where.command)] == where.command)
    )


def _matches(records: Records, run: int, where: RunFilter) -> bool:
    """A run whose record is damaged matches only where there is no condition."""
    if where == RunFilter():
        return True
    record = records.launch(run)
    if record is None or not _record_matches(record, where):
        return False
    if where.port is not None and records.port(run) != where.port:
        return False
    if where.came_up and not records.status(run).ready_at:
        return False
    if where.has == "process" and records.read(run, parts.PROCESS) is None:
        return False
    if where.has == "facts" and records.read(run, parts.FACTS) is None:
        return False
    if where.argument is None:
        return True
    argv = (records.read(run, parts.PROCESS) or record).argv
    return any(where.argument in (word, word.partition("=")[2]) for word in argv)


def find(records: Records, request: FindRuns) -> RunPage:
    numbers = records.numbers()
    if request.where.of:
        numbers = [run for run in numbers if records.is_run_of(run, request.where.of)]
    earlier = (run for run in numbers if request.before is None or run < request.before)
    matching = (run for run in earlier if _matches(records, run, request.where))
    runs = [describe(records, run, request.salt) for run in itertools.islice(matching, request.limit)]
    return RunPage(runs, len(numbers), records.baseline())


def log_file(records: Records, run: int) -> LogFile:
    """Where a past run's log is. A hand-started server has its own file, of which the record gets a copy at its end."""
    require_run(records, run)
    record = records.launch(run)
    status = records.status(run)
    own = records.log_path(run)
    is_adopted = record is not None and record.adopted
    is_copied = status.ended and (status.log_lost or os.path.exists(own))
    path = record.log if record and is_adopted and not (is_copied or record.has_owners_log) else own
    return LogFile(path, run_secrets.load(records, run).masks, finished=True, appended=is_adopted)


def notes_to_rewrite(records: Records, run: int) -> Notes:
    require_run(records, run)
    if records.is_skipped(run, parts.NOTES):
        raise AgentError(f"{records.part_path(run, parts.NOTES)} cannot be read, so it is left unchanged.")
    return records.notes(run)


def cap_log(records: Records, run: int, keep_bytes: int) -> None:
    notes = notes_to_rewrite(records, run)
    record = records.launch(run)
    if record and record.adopted:
        raise AgentError("That server was started by hand, so servedeck does not cut its log.", "refused")
    files.cap(records.log_path(run), keep_bytes)
    records.write(run, parts.NOTES, replace(notes, cap_bytes=keep_bytes))


def mark_imported(records: Records, run: int, name: str) -> None:
    notes = notes_to_rewrite(records, run)
    records.write(run, parts.NOTES, replace(notes, imported_as=sorted({*notes.imported_as, name})))
    run_secrets.keep_for_relaunch(records, run)
