"""How much the records take, and which runs `prune` may remove."""

from __future__ import annotations

import contextlib
import os
import shutil

from servedeck.backends.agent.store import parts, period_files, run_secrets
from servedeck.backends.agent.store.folder import TOO_NEW
from servedeck.backends.agent.store.listing import Listing
from servedeck.backends.agent.store.records import Records


def disk_use(records: Records) -> int:
    total = 0
    for folder, _, names in os.walk(records.root):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(folder, name)).st_blocks * 512
    return total


def _ended_well(records: Records, run: int) -> bool:
    stop = records.read(run, parts.STOP)
    summary = records.read(run, parts.SUMMARY)
    return (stop is not None and stop.was == "ready") or (summary is not None and summary.state == "stopped")


def _reasons_to_keep(records: Records, run: int) -> set[object]:
    """What a run is needed for, unless a newer one does the same."""
    record = records.launch(run)
    status = records.status(run)
    port = records.port(run)
    server = (record.name or port, record.role) if record else (port, "")
    reasons: set[object] = set()
    if status.ready_at:
        reasons.add(("came up", server))
        if not status.ended or _ended_well(records, run):
            reasons.add(("good", server))
    secrets = run_secrets.load(records, run)
    names = {*secrets.values, *(run_secrets.ENV + name for name in secrets.kept)}
    importers = [(name, "") for name in records.notes(run).imported_as]
    return reasons | {(name, profile) for name in names for profile in (server, *importers)}


def _is_protected(records: Records, run: int) -> bool:
    has_note = bool(records.notes(run).note) or records.is_skipped(run, parts.NOTES)
    is_too_new = records.skipped.get(records.part_path(run, parts.RUN)) == TOO_NEW
    return has_note or is_too_new or run_secrets.is_withheld(records, run)


def _needed(records: Records) -> set[int | None]:
    listing = Listing(records, readonly=True)
    needed = {*records.active(), records.baseline()}
    needed.update(run for run in listing.latest() if not listing.is_dismissed(run))
    covered: set[object] = set()
    for run in records.numbers():
        reasons = _reasons_to_keep(records, run)
        if reasons - covered or _is_protected(records, run):
            needed.add(run)
        covered |= reasons
    return needed


def prune(records: Records, keep: int, confirmed: list[int] | None) -> list[int]:
    """The runs that may go, removed once confirmed."""
    needed = _needed(records)
    old = [run for run in records.numbers()[keep:] if run not in needed]
    if confirmed is None:
        return old
    removed = sorted(set(old) & set(confirmed))
    for run in removed:
        shutil.rmtree(records.path("runs", run))
    period_files.remove([file for file in period_files.period_files(records) if file.run in removed])
    return removed
