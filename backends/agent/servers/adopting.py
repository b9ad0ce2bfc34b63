"""Gives a record to a server that servedeck did not launch."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace

from servedeck.backends.agent.installs.programs import find_program
from servedeck.backends.agent.logs import adopted
from servedeck.backends.agent.logs.finding import log_of
from servedeck.backends.agent.processes import command_lines, ownership, ports, procs, supervisors
from servedeck.backends.agent.processes.discovery import Found
from servedeck.backends.agent.processes.procs import Process
from servedeck.backends.agent.server_api import keys
from servedeck.backends.agent.servers.run_data import RunData
from servedeck.backends.agent.store import parts, run_secrets
from servedeck.backends.agent.store.records import Records
from servedeck.backends.agent.store.run_secrets import Secrets
from servedeck.backends.protocol import masking, variables
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.masking import MASK
from servedeck.backends.protocol.records import RunRecord, RunStatus

MOST_RUNS_SEARCHED = 20


def examine(records: Records, pid: int, engine: EngineTraits, engine_pids: list[int]) -> Found:
    if not supervisors.may_have_owner(pid):
        return Found.of_process(pid)
    from servedeck.backends.agent.launchers.finding import owners

    return owners.owner_of(pid, engine, records, engine_pids)


def is_being_launched(records: Records, found: Found) -> bool:
    """Whether a process belongs to a run whose keeper has not written its id down yet."""
    token = (found.env or {}).get(ownership.RUN_VARIABLE)
    statuses = map(records.status, records.active())
    return bool(token) and any(status.token == token and not status.ended for status in statuses)


def _with_owner(record: RunRecord, found: Found) -> RunRecord:
    if not (found.settings and found.launch):
        return replace(record, supervisor=found.supervisor)
    launch = found.launch
    masked = masking.split_argv([*launch.command, *launch.words])[0]
    return replace(
        record,
        launcher=replace(found.settings, options=masking.mask_options(found.settings.options)),
        found_launch=replace(
            launch,
            command=masked[: len(launch.command)],
            words=masked[len(launch.command) :],
            run_line=masking.mask_options(launch.run_line),
        ),
    )


def _secrets(found: Found, api_keys: dict[str, str], shown: dict[str, str]) -> Secrets:
    env = found.env or {}
    if not (found.settings and found.launch):
        return run_secrets.collect(api_keys, found.argv, env, shown)
    named = {
        **masking.split_argv(found.launch.command)[1],
        **run_secrets.option_secrets(found.settings.options),
        **api_keys,
    }
    secrets = run_secrets.collect(named, found.argv, env, shown)
    # A container's process may be closed to us, so its variables cannot be fetched once a restart needs them.
    own = [name for name in found.launch.variables if shown.get(name) == MASK]
    secrets.kept.update({name: env[name] for name in own if name not in secrets.secret_variables})
    return secrets


def _describe(
    found: Found, process: Process | None, engine_name: str, engine: EngineTraits
) -> tuple[RunRecord, RunStatus, Secrets]:
    env = found.env or {}
    pid = process.pid if process else None
    inner_port = ports.port_of(pid, found, engine)
    shown = variables.shown(env, variables.login_variables_among(env, found.launch.variables if found.launch else []))
    record = RunRecord(
        engine_name,
        found.node_port(inner_port),
        argv=masking.split_argv(found.argv)[0],
        env=None if found.env is None else shown,
        cwd=found.cwd or None,
        user=procs.owner(pid) if pid else None,
        started=procs.started_at(process.start) if process else time.time(),
        adopted=True,
        program=None if found.network else find_program(found.argv[0], env, found.cwd),
        log=log_of(pid) if pid else None,
    )
    record = _with_owner(record, found)
    status = RunStatus(
        pid=pid,
        start=process.start if process else None,
        ended=None if process else time.time(),
        inner_port=inner_port if found.network else None,
        network=found.network,
        instance=found.instance,
        restarts=found.restarts if found.instance else None,
        boot=procs.boot_id(),
        launched=record.started,
        log_mark=adopted.mark(record.log),
    )
    api_keys = keys.keys_in(found.argv, env, command_lines.paths_of(pid), engine)
    return record, status, _secrets(found, api_keys, shown)


def add_owner(data: RunData, found: Found, process: Process, engine: EngineTraits) -> None:
    """Rewrites the record of a server whose owner could not be asked when it was found. It keeps its run."""
    assert data.run
    record, status, secrets = _describe(found, process, data.record.engine, engine)
    with contextlib.suppress(OSError):
        for part, value in secrets.files().items():
            data.records.write(data.run, part, value)
        data.records.write(data.run, parts.STATUS, status)
        data.records.write(data.run, parts.RUN, replace(record, run=data.run, unknown=data.record.unknown))


def adopt(
    records: Records,
    found: Found,
    process: Process | None,
    engine_name: str,
    engine: EngineTraits,
    readonly: bool,
    repeats: RunRecord | None = None,
) -> RunData:
    """Creates the record of a found server.

    With no `process`, it is a failed launch that its owner keeps retrying. `repeats` is the run that the owner has
    restarted unchanged, whose profile the new run inherits.
    """
    record, status, secrets = _describe(found, process, engine_name, engine)
    if repeats:
        record = replace(
            record,
            name=repeats.name,
            role=repeats.role,
            path=repeats.path,
            profile=repeats.profile,
            edits=repeats.edits,
        )
    stored = None if readonly else _store(records, record, status, secrets)
    if stored:
        return RunData(records, stored, readonly)
    return RunData.unrecorded(records, record, status, secrets)


def _store(records: Records, record: RunRecord, status: RunStatus, secrets: Secrets) -> RunRecord | None:
    try:
        with records.numbering():
            # Another console may have found it first.
            candidates = records.active() if status.pid else records.numbers()[:MOST_RUNS_SEARCHED]
            for run in candidates:
                if _is_same(records.status(run), status):
                    return records.launch(run)
            return records.launch(records.create(record, status, secrets.files()))
    except OSError:
        return None


def _is_same(stored: RunStatus, status: RunStatus) -> bool:
    if status.pid:
        return (stored.pid, stored.start, stored.boot) == (status.pid, status.start, status.boot)
    is_just_made = (status.ended or 0) - (stored.ended or 0) < 5
    return is_just_made and stored.pid is None and stored.instance == status.instance
