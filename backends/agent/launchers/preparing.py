"""The last checks of a change, under its locks, and the records of its launches. Nothing is stopped yet."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass, replace

from servedeck.backends.agent.launchers import process_snapshots
from servedeck.backends.agent.launchers.kinds.base import Launch, Launcher
from servedeck.backends.agent.launchers.kinds.registry import launcher_for
from servedeck.backends.agent.launchers.resolving import Resolver, unmasked_command
from servedeck.backends.agent.launchers.stopping import StopTarget
from servedeck.backends.agent.monitoring.alert_command import alerting_of
from servedeck.backends.agent.processes import ownership, procs
from servedeck.backends.agent.servers.server import TrackedServer
from servedeck.backends.agent.servers.tracker import Servers
from servedeck.backends.agent.store import parts, run_secrets
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.alerts import Alerting, Limits
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.operations.launching import LaunchOrder, StopOrder
from servedeck.backends.protocol.records import Restart, RunRecord, RunStatus


@dataclass(frozen=True)
class PreparedRun:
    """A launch that has its record, and its command with the secrets filled in."""

    run: int
    order: LaunchOrder
    record: RunRecord
    status: RunStatus
    launcher: Launcher
    launch: Launch


def stop_target(servers: Servers, order: StopOrder, drain_s: float) -> StopTarget:
    server = servers.current.get(order.server)
    if server is None or server.replaced or (server.alive and not order.was_alive):
        raise AgentError("The server changed after the plan was made. Look again, then repeat.", "refused")
    return StopTarget(server, launcher_to_stop(server, order.stop_command), order.metering, drain_s)


def launcher_to_stop(server: TrackedServer, stop_command: list[str]) -> Launcher:
    """The launcher that must stop a server. Raises if this user may not stop it."""
    records = server.data.records
    settings = server.record.launcher
    words = stop_command or server.record.stop_command
    if server.alive and words:
        return launcher_for(records, None, unmasked_command(records, records.numbers(), "stop_command", words))
    # A run that never started, or that a later one has followed, must not stop what serves now.
    if settings and (settings.is_guest or (server.status.instance and not server.has_successor)):
        launcher = launcher_for(records, settings)
        refusal = launcher.why_not_allowed()
        if not refusal:
            return launcher
        if server.present:
            raise AgentError(refusal, "refused")
    _require_ours_to_signal(server)
    return launcher_for(records, None)


def _require_ours_to_signal(server: TrackedServer) -> None:
    owner = server.record.owner
    if server.alive and owner.is_supervisor:
        raise AgentError(f"The server belongs to {owner.name}, so its profile needs a stop_command.", "refused")
    me = procs.owner(os.getpid())
    others = {process.owner for process in server.describe_processes() if process.owner and process.owner != me}
    if others and os.geteuid() != 0:
        raise AgentError(f"The server's processes belong to {', '.join(sorted(others))}.", "refused")


def keep_way_back(server: TrackedServer, may_return: bool) -> None:
    """Stores what only the running processes know. A server that was started by hand has no profile to say it."""
    if server.run and (may_return or server.record.adopted):
        with contextlib.suppress(OSError):
            run_secrets.keep_for_relaunch(server.data.records, server.run)
    if may_return:
        with contextlib.suppress(OSError):
            process_snapshots.take(server)


def forget_way_back(records: Records, run: int) -> None:
    """Deletes what `keep_way_back` stored, and any container that was set aside.

    Call it once no rollback can follow.
    """
    with contextlib.suppress(OSError):
        run_secrets.forget_inherited(records, run)
    record = records.launch(run)
    if record and record.launcher:
        with contextlib.suppress(AgentError):
            launcher_for(records, record.launcher).tidy(lambda kept: kept != run)


def require_place_is_free(servers: Servers, order: LaunchOrder, stopped: list[StopTarget]) -> None:
    """Refuses where somebody else has started a server since the plan was made."""
    record = order.record
    stopped_ids = {target.server.id for target in stopped}
    for server in servers.current.values():
        has_same_profile = record.name and (server.record.name, server.record.role) == (record.name, record.role)
        own, others = record.launcher, server.record.launcher
        has_same_target = own and others and own.is_same_target(others)
        has_same_port = server.port == record.port and order.has_node_port and not server.status.has_no_node_port
        if (has_same_profile or has_same_target or has_same_port) and server.alive and server.id not in stopped_ids:
            what = f"run {server.run}" if server.run else f"a server on port {server.port}"
            raise AgentError(f"{server.record.user} started {what} after the plan was made.", "refused")


def resolve(records: Records, order: LaunchOrder) -> Resolver:
    resolved = Resolver(records, order.command)
    if resolved.problems:
        raise AgentError(" ".join(resolved.problems))
    refusal = resolved.launcher.why_not_allowed()
    if refusal:
        raise AgentError(refusal, "refused")
    return resolved


def _alerting(records: Records, order: LaunchOrder, resolved: Resolver) -> Alerting | None:
    """A launch that has no profile on the operator's machine keeps the alerts of the run that it comes from."""
    earlier = order.command.secrets.relaunch or next(iter(order.command.secrets.runs), None)
    alerting = order.alerting or (alerting_of(records, earlier) if earlier else Alerting())
    alerting = replace(alerting, command=resolved.unmasked_alert_command(alerting.command))
    return alerting if alerting.command or alerting.limits != Limits() else None


def create_run(
    records: Records, order: LaunchOrder, engine: EngineTraits, user: str, restart: Restart | None
) -> PreparedRun:
    resolved = resolve(records, order)
    snapshot = records.read(resolved.relaunch, parts.SNAPSHOT) if resolved.relaunch else None
    engines_own_command = snapshot.command if snapshot else None
    record = replace(
        order.record,
        argv=resolved.masked_argv(),
        env=resolved.recorded_env(),
        cwd=resolved.cwd,
        user=user,
        started=time.time(),
        without_wrapper=engines_own_command is not None,
    )
    token = os.urandom(8).hex()
    status = RunStatus(record.port, procs.boot_id(), token, keeper=ownership.own_id(), restart=restart)
    private_parts = resolved.secrets().files()
    alerting = _alerting(records, order, resolved)
    if alerting:
        private_parts[parts.ALERTING] = alerting
    try:
        with records.numbering():
            run = records.create(record, status, private_parts)
    except OSError as error:
        raise AgentError(f"Cannot write a run record in {records.root}: {error.strerror}.") from None
    launch = resolved.launch(engine)
    launch = replace(launch, command=engines_own_command or launch.command, run=run, token=token, snapshot=snapshot)
    return PreparedRun(run, order, record, status, resolved.launcher, launch)
