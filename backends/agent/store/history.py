"""Past runs, as the console asks for them."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from typing import Any, Callable

from servedeck.backends.agent.common import Json
from servedeck.backends.agent.logs import files as logs
from servedeck.backends.agent.store import run_secrets
from servedeck.backends.agent.store.listing import Listing
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.masking import Mask

WRITABLE_PARTS = ("summary", "notes", "effective")


def require_run(records: Records, run: int) -> None:
    if not os.path.isdir(records.path("runs", run)):
        raise AgentError(f"There is no run {run}.", "input")


def describe(records: Records, run: int, salt: str) -> Json:
    require_run(records, run)
    parts = {part: records.read(run, part) for part in ("status", "stop", "process", "facts", *WRITABLE_PARTS)}
    record, active = records.launch(run), os.path.exists(records.path("active", run))
    if record and parts["process"]:
        parts["process"] = run_secrets.public_process(parts["process"], record)
    log_bytes = 0
    with contextlib.suppress(OSError):
        log_bytes = os.stat(records.log_path(run)).st_blocks * 512
    return {
        **parts,
        "run": run,
        "record": record and run_secrets.public_record(record, run_secrets.load(records, run), active),
        "active": active,
        "secrets": run_secrets.comparable_prints(records, run, salt),
        "log_bytes": log_bytes,
        "withheld": run_secrets.is_withheld(records, run),
        "status_skipped": records.is_skipped(run, "status"),
    }


def _matches(records: Records, run: int, where: Json) -> bool:
    record = records.launch(run)
    if not where or record is None:
        return not where
    argv = (records.read(run, "process") or record)["argv"]
    tests: dict[str, Callable[[Any], object]] = {
        "name": lambda name: record.get("name") == name,
        "role": lambda role: record.get("role", "") == role,
        "engine": lambda engine: record["engine"] == engine,
        "deployment": lambda wanted: record.get("deployment", {}).get("id") == wanted,
        "port": lambda port: records.port(run) == port,
        "command": lambda command: record["argv"][: len(command)] == command,
        "argument": lambda value: any(value in (word, word.partition("=")[2]) for word in argv),
        "came_up": lambda _: (records.read(run, "status") or {}).get("ready_at"),
        "has": lambda part: records.read(run, part),
    }
    return all(tests[key](value) for key, value in where.items())


def find(records: Records, salt: str, limit: int, before: int | None, where: Json) -> Json:
    """The newest runs that meet every condition, out of all that the node has."""
    numbers = records.numbers()
    matching = (run for run in numbers if (before is None or run < before) and _matches(records, run, where))
    runs = [describe(records, run, salt) for run in itertools.islice(matching, limit)]
    return {"runs": runs, "total": len(numbers), "baseline": records.baseline()}


def digest(records: Records, engines: Json, run: int) -> list[Json]:
    """The launch and the end of a run's log."""
    record = records.launch(run)
    if not record or record["engine"] not in engines or run_secrets.is_withheld(records, run):
        return []
    follower = logs.Follower(
        log_path(records, run) or "", engines[record["engine"]], appended=bool(record.get("found"))
    )
    with contextlib.closing(follower):
        return masked(follower.read(finished=True), run_secrets.load(records, run).masks)


def log_path(records: Records, run: int) -> str | None:
    """A server that was started by hand writes to its own file, of which the record has a copy once it has ended."""
    record, status = records.launch(run) or {}, records.read(run, "status") or {}
    own = records.log_path(run)
    copied = status.get("ended") and (status.get("log_lost") or os.path.exists(own))
    return record.get("log") if record.get("found") and not copied else own


def masked(pieces: list[Json], masks: list[Mask]) -> list[Json]:
    return [{**p, "text": masking.mask_text(p["text"], masks)} if "text" in p else p for p in pieces]


def annotate(records: Records, run: int, part: str, fields: Json) -> None:
    assert part in WRITABLE_PARTS
    require_run(records, run)
    if part == "notes" and records.is_skipped(run, part):
        raise AgentError(f"{records.path('runs', run, 'notes.json')} cannot be read, and is not written over.")
    if fields.get("cap_bytes"):
        if (records.launch(run) or {}).get("found"):
            raise AgentError("That server was started by hand, and its log is not ours to cut.", "refused")
        logs.cap(records.log_path(run), fields["cap_bytes"])
    records.write(run, part, {**(records.read(run, part) or {}), **fields})


def mark_imported(records: Records, run: int, name: str) -> None:
    """From now on the profile of that name gets its secrets from this run, wherever it is launched on the node."""
    names = (records.read(run, "notes") or {}).get("imported_as", [])
    annotate(records, run, "notes", {"imported_as": sorted({*names, name})})
    run_secrets.keep_for_relaunch(records, run)


def disk_use(records: Records) -> int:
    total = 0
    for folder, _, names in os.walk(records.root):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(folder, name)).st_blocks * 512
    return total


def _duties(records: Records, run: int) -> set[object]:
    """What a run is needed for, unless a newer one does the same."""
    record = records.launch(run) or {}
    port = records.port(run)
    owner = (record.get("name") or port, record.get("role") or "")
    duties: set[object] = set()
    status = records.read(run, "status") or {}
    if status.get("ready_at"):
        duties.add(("came up", owner))
        stopped_while_ready = (records.read(run, "stop") or {}).get("was") == "ready"
        ended_well = stopped_while_ready or (records.read(run, "summary") or {}).get("state") == "stopped"
        if ended_well or not status.get("ended"):
            duties.add(("good", owner))
    secrets = run_secrets.load(records, run)
    names = {*secrets.values, *(f"env.{name}" for name in secrets.kept)}
    importers = [(name, "") for name in (records.read(run, "notes") or {}).get("imported_as", [])]
    return duties | {(name, profile) for name in names for profile in (owner, *importers)}


def _needed(records: Records) -> set[int | None]:
    listing = Listing(records, readonly=True)
    needed = {*records.active(), records.baseline()}
    needed.update(run for run in listing.latest() if not listing.is_dismissed(run))
    done: set[object] = set()
    for run in records.numbers():
        duties = _duties(records, run)
        has_note = (records.read(run, "notes") or {}).get("note") or records.is_skipped(run, "notes")
        unreadable = records.skipped.get(records.path("runs", run, "run.json"), "").endswith("newer servedeck")
        if duties - done or has_note or unreadable or run_secrets.is_withheld(records, run):
            needed.add(run)
        done |= duties
    return needed


def prune(records: Records, keep: int, confirmed: list[int] | None) -> list[int]:
    """The runs that may go, removed once confirmed."""
    needed = _needed(records)
    old = [run for run in records.numbers()[keep:] if run not in needed]
    if confirmed is not None:
        old = sorted(set(old) & set(confirmed))
        for run in old:
            shutil.rmtree(records.path("runs", run))
    return old
