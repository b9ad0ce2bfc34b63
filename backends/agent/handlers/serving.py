"""Answers the operations that use a ready server, and those on its history."""

from __future__ import annotations

import ipaddress
import itertools
import os
import signal
import time
from dataclasses import replace

from servedeck.backends.agent import boot
from servedeck.backends.agent.background import wait_until
from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.context import Context
from servedeck.backends.agent.handlers.table import handles
from servedeck.backends.agent.monitoring import alert_command, keeper_link
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.server_api import asking, client, tunnels
from servedeck.backends.agent.store import activity, parts, server_history
from servedeck.backends.engines.reading.registry import reader_for
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.alerts import ServerEvent
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.operations.base import Target
from servedeck.backends.protocol.operations.serving import (
    AnswerPiece,
    ApiAddress,
    AskModel,
    CloseTunnel,
    FindApi,
    FindInLog,
    ModelAnswer,
    OpenTunnel,
    ReadHistory,
    ReadTunnel,
    RecordedSpan,
    SendTestAlert,
    StartWatch,
    StopWatch,
    WriteTunnel,
)

WATCH_ENDS_S = 15


@handles(FindApi)
def find_api(context: Context, request: FindApi, call: Call[None]) -> ApiAddress:
    endpoint = context.endpoint(request.target)
    bound = ipaddress.ip_address(endpoint.bound_to) if endpoint.bound_to else None
    return ApiAddress(
        endpoint.host,
        endpoint.port,
        is_loopback_only=bound is not None and (getattr(bound, "ipv4_mapped", None) or bound).is_loopback,
        is_on_every_address=bound is not None and bound.is_unspecified,
        tls=endpoint.tls,
        prefix=endpoint.prefix,
        needs_key=bool(endpoint.key),
        models=client.listed_models(endpoint),
    )


@handles(AskModel)
def ask_model(context: Context, request: AskModel, call: Call[AnswerPiece]) -> ModelAnswer:
    answer = asking.ask(context.endpoint(request.target), request, call)
    if answer.error:
        return replace(answer, error=masking.mask_text(answer.error, context.masks(request.target)))
    return answer


@handles(OpenTunnel)
def open_tunnel(context: Context, request: OpenTunnel, call: Call[None]) -> int:
    return tunnels.open_to(context.endpoint(Target(request.server)))


@handles(ReadTunnel)
def read_tunnel(context: Context, request: ReadTunnel, call: Call[None]) -> str:
    return tunnels.read(request.tunnel, call.cancelled)


@handles(WriteTunnel)
def write_tunnel(context: Context, request: WriteTunnel, call: Call[None]) -> None:
    tunnels.write(request.tunnel, request.base64)


@handles(CloseTunnel)
def close_tunnel(context: Context, request: CloseTunnel, call: Call[None]) -> None:
    tunnels.close(request.tunnel)


@handles(ReadHistory)
def read_history(context: Context, request: ReadHistory, call: Call[None]) -> RecordedSpan:
    records = context.records
    for run in set(records.active()) & set(server_history.runs_of(records, request)):
        keeper_link.ask(records, run, "write_history")
    return server_history.read(records, request)


@handles(FindInLog)
def find_in_log(context: Context, request: FindInLog, call: Call[None]) -> int | None:
    from servedeck.backends.agent.logs import times

    source = request.source
    path = context.log_of(source).path
    record = context.records.launch(source.run) if source.run else context.servers.get(source.server or "").record
    reader = reader_for(record.engine) if record else None
    if record is None or reader is None:
        return None
    launched = (context.records.status(source.run).launched if source.run else None) or record.started
    return times.find(path, request.time, launched, context.settings.engines[record.engine], reader())


def _recorded_run(context: Context, server_id: str) -> int:
    server = context.servers.get(server_id)
    if server.run is None:
        raise AgentError(f"The server has no run record, since {context.records.root} cannot be written.")
    return server.run


@handles(StartWatch)
def start_watch(context: Context, request: StartWatch, call: Call[None]) -> bool:
    from servedeck.backends.agent.launchers.handover import start_keeper
    from servedeck.backends.agent.monitoring.watch_keeper import WATCHING, WatchJob

    records = context.records
    run = _recorded_run(context, request.server)
    keeper = keeper_link.keeper_of(records, run)
    if request.alerting:
        if keeper and procs.owner(keeper.process[0]) != procs.owner(os.getpid()):
            owner = procs.owner(keeper.process[0])
            raise AgentError(f"Its keeper runs as {owner}, and only that user can set its alerts.", "refused")
        records.write(run, parts.ALERTING, request.alerting)
    if keeper:
        return False
    job = WatchJob(context.settings, run, request.ready, request.metering)
    process = start_keeper(context.bundle, boot.WATCH_KEEPER_MODULE, job)
    assert process.stdin and process.stdout
    process.wait()  # its first process, which only forks
    with process.stdin, process.stdout:
        lines = itertools.takewhile(lambda line: line != WATCHING, process.stdout)
        said = [line.decode(errors="replace").strip() for line in lines]
    if keeper_link.keeper_of(records, run) is None:
        raise AgentError(f"The keeper did not start. {said[-1] if said else ''}".strip())
    activity.log(records, context.user, f"began to watch run {run}")
    return True


@handles(StopWatch)
def stop_watch(context: Context, request: StopWatch, call: Call[None]) -> bool:
    run = _recorded_run(context, request.server)
    keeper = keeper_link.keeper_of(context.records, run)
    if keeper is None:
        return False
    if not keeper.is_watch:
        raise AgentError("servedeck launched this server, so its keeper records it until it ends.", "refused")
    procs.send_signal(*keeper.process, signal.SIGTERM)
    if not wait_until(lambda: not procs.is_running(*keeper.process), WATCH_ENDS_S, pause_s=0.05):
        raise AgentError(f"Its keeper (pid {keeper.process[0]}) was told to stop, but is still running.")
    activity.log(context.records, context.user, f"ended the watch of run {run}")
    return True


@handles(SendTestAlert)
def send_test_alert(context: Context, request: SendTestAlert, call: Call[None]) -> None:
    run = _recorded_run(context, request.server)
    alerting = alert_command.alerting_of(context.records, run)
    if not alerting.command:
        raise AgentError("It has no on_alert. Add one to a profile, and name that with --profile.", "input")
    message = f"{context.user} is testing on_alert."
    event = ServerEvent(
        round(time.time(), 2), "test", message, run, context.records.port(run), alerting.profile or None
    )
    problem = alert_command.run(alerting.command, event)
    if problem:
        raise AgentError(problem)
