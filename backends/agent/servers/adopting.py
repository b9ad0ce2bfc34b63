"""Gives a record to a server that servedeck did not launch."""

from __future__ import annotations

from servedeck.backends.agent.installs.programs import find_program
from servedeck.backends.agent.logs import adopted
from servedeck.backends.agent.processes import discovery, ownership, procs
from servedeck.backends.agent.servers.run_data import RunData
from servedeck.backends.agent.store import run_secrets
from servedeck.backends.agent.store.records import Records
from servedeck.backends.agent.store.run_secrets import Secrets
from servedeck.backends.protocol import masking, variables
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.records import RunRecord, RunStatus


def adopt(records: Records, pid: int, engine_name: str, engine: EngineTraits, readonly: bool) -> RunData | None:
    """None where the process has gone, or is one of our own launches after all."""
    process = procs.process(pid)
    env = procs.environ(pid)
    argv = procs.argv(pid)
    if not (process and process.alive and argv) or _is_being_launched(records, env or {}):
        return None
    cwd = procs.link(f"/proc/{pid}/cwd")
    shown = variables.shown(env or {})
    record = RunRecord(
        engine_name,
        discovery.port_of(pid, engine),
        argv=masking.split_argv(argv)[0],
        env=None if env is None else shown,
        cwd=cwd or None,
        user=procs.owner(pid),
        started=procs.started_at(process.start),
        adopted=True,
        program=find_program(argv[0], env or {}, cwd),
        log=discovery.log_of(pid),
        supervisor=discovery.supervisor_of(pid),
    )
    status = RunStatus(
        pid=pid, start=process.start, boot=procs.boot_id(), launched=record.started, log_mark=adopted.mark(record.log)
    )
    secrets = run_secrets.collect(discovery.keys_of(pid, engine), argv, env or {}, shown)
    stored = None if readonly else _store(records, record, status, secrets)
    if stored:
        return RunData(records, stored, readonly)
    return RunData.unrecorded(records, record, status, secrets)


def _is_being_launched(records: Records, env: dict[str, str]) -> bool:
    """Whether a process belongs to a run whose keeper has not written its id down yet."""
    token = env.get(ownership.RUN_VARIABLE)
    statuses = map(records.status, records.active())
    return bool(token) and any(status.token == token and not status.ended for status in statuses)


def _store(records: Records, record: RunRecord, status: RunStatus, secrets: Secrets) -> RunRecord | None:
    try:
        with records.numbering():
            for run in records.active():  # another console may have found it first
                other = records.status(run)
                if (other.pid, other.start, other.boot) == (status.pid, status.start, status.boot):
                    return records.launch(run)
            return records.launch(records.create(record, status, secrets.files()))
    except OSError:
        return None
