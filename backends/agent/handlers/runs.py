"""Answers the operations on run records."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.context import Context
from servedeck.backends.agent.handlers.table import handles
from servedeck.backends.agent.logs.server_log import ServerLog
from servedeck.backends.agent.processes import ownership
from servedeck.backends.agent.servers.judge import Observation, judge
from servedeck.backends.agent.store import activity, parts, past_runs, retention, run_secrets
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.operations.runs import (
    AcceptAnswers,
    CapLog,
    DiskUse,
    FindRuns,
    ForgetInherited,
    HideRuns,
    JudgedRun,
    JudgeRun,
    MarkImported,
    Prune,
    ReadRun,
    RunPage,
    SetBaseline,
    SetNote,
    SkippedFiles,
    StoredRun,
    StoreEffective,
    StoreSummary,
)
from servedeck.backends.protocol.readings import server_id


@handles(FindRuns)
def find_runs(context: Context, request: FindRuns, call: Call[None]) -> RunPage:
    return past_runs.find(context.records, request)


@handles(ReadRun)
def read_run(context: Context, request: ReadRun, call: Call[None]) -> StoredRun:
    server = context.servers.current.get(server_id(request.run))
    facts = context.servers.facts(server) if server else None
    stored = past_runs.describe(context.records, request.run, request.salt)
    return replace(stored, facts=facts) if facts else stored


@handles(JudgeRun)
def judge_run(context: Context, request: JudgeRun, call: Call[None]) -> JudgedRun:
    records = context.records
    run = request.run
    record = records.launch(run)
    if record is None or record.engine not in context.settings.engines:
        raise AgentError(f"The record of run {run} is damaged, or from a newer servedeck.", "input")
    status = records.status(run)
    observed = Observation(
        record,
        status,
        alive=run in records.active() and not status.ended,
        has_keeper=ownership.is_keeper_running(status, status.keeper),
        stop=records.read(run, parts.STOP),
        withheld=run_secrets.is_withheld(records, run),
        status_unreadable=records.is_skipped(run, parts.STATUS),
        was_watched=parts.is_watched(records.read(run, parts.RECORDING)),
    )
    with contextlib.closing(ServerLog(record.engine, context.settings.engines[record.engine])) as log:
        pieces = [] if observed.withheld else log.advance(past_runs.log_file(records, run), status)
    return JudgedRun(judge(log.report, observed).report, pieces)


@handles(SkippedFiles)
def skipped_files(context: Context, request: SkippedFiles, call: Call[None]) -> dict[str, str]:
    return dict(context.records.skipped)


@handles(DiskUse)
def disk_use(context: Context, request: DiskUse, call: Call[None]) -> int:
    return retention.disk_use(context.records)


@handles(StoreSummary)
def store_summary(context: Context, request: StoreSummary, call: Call[None]) -> None:
    past_runs.require_run(context.records, request.run)
    context.records.write(request.run, parts.SUMMARY, request.summary)


@handles(StoreEffective)
def store_effective(context: Context, request: StoreEffective, call: Call[None]) -> None:
    past_runs.require_run(context.records, request.run)
    stored = context.records.read(request.run, parts.EFFECTIVE)
    effective = replace(request.effective, unknown=stored.unknown) if stored else request.effective
    context.records.write(request.run, parts.EFFECTIVE, effective)


@handles(SetNote)
def set_note(context: Context, request: SetNote, call: Call[None]) -> None:
    notes = past_runs.notes_to_rewrite(context.records, request.run)
    context.records.write(request.run, parts.NOTES, replace(notes, note=request.note))


@handles(AcceptAnswers)
def accept_answers(context: Context, request: AcceptAnswers, call: Call[None]) -> None:
    for run in request.runs:
        notes = past_runs.notes_to_rewrite(context.records, run)
        context.records.write(run, parts.NOTES, replace(notes, answers_accepted_by=context.user))
    activity.log(context.records, context.user, f"accepted the changed answers of run {max(request.runs)}")


@handles(HideRuns)
def hide_runs(context: Context, request: HideRuns, call: Call[None]) -> None:
    for run in request.runs:
        notes = past_runs.notes_to_rewrite(context.records, run)
        context.records.write(run, parts.NOTES, replace(notes, is_hidden=request.is_hidden))


@handles(CapLog)
def cap_log(context: Context, request: CapLog, call: Call[None]) -> None:
    past_runs.cap_log(context.records, request.run, request.keep_bytes)


@handles(MarkImported)
def mark_imported(context: Context, request: MarkImported, call: Call[None]) -> None:
    past_runs.mark_imported(context.records, request.run, request.name)


@handles(ForgetInherited)
def forget_inherited(context: Context, request: ForgetInherited, call: Call[None]) -> None:
    from servedeck.backends.agent.launchers import preparing

    preparing.forget_way_back(context.records, request.run)


@handles(SetBaseline)
def set_baseline(context: Context, request: SetBaseline, call: Call[None]) -> None:
    context.records.set_baseline(request.run)


@handles(Prune)
def prune(context: Context, request: Prune, call: Call[None]) -> list[int]:
    runs = retention.prune(context.records, request.keep, request.confirmed)
    if runs and request.confirmed:
        activity.log(context.records, context.user, f"pruned {len(runs)} of the runs {runs[0]} to {runs[-1]}")
    return runs
