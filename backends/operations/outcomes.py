"""Follows launched servers until they are ready, or one has failed."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server, ServerId
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.protocol.readings import blame_order, run_of
from servedeck.backends.protocol.states import Role
from servedeck.backends.runs.failures import add_fixes_from_last_good
from servedeck.backends.runs.lookup import store_flags
from servedeck.profiles.errors import ServedeckError

OnProgress = Callable[[list[Server]], None]
EXIT_WAIT_S = 3
SETTINGS_S = 5
_LEAD_ORDER: dict[Role, int] = {"router": 0, "": 1, "prefill": 2, "decode": 2, "follower": 3}


@dataclass(frozen=True)
class Outcome:
    """The state of one deployment's servers."""

    servers: list[Server]
    error: str | None = None
    """Why one of its servers was never started."""

    @property
    def ready(self) -> bool:
        return self.error is None and all(server.state == "ready" for server in self.servers)

    @property
    def failed(self) -> bool:
        return self.error is not None or self.lead.state == "failed"

    @property
    def lead(self) -> Server:
        """The server whose failure is the root cause, or else the one that takes requests."""
        failed = [server for server in self.servers if server.state == "failed"]
        if failed:
            return min(failed, key=lambda server: blame_order(server.report, server.alive))
        return min(self.servers, key=lambda server: _LEAD_ORDER[server.role])

    def document(self) -> dict[str, Any]:
        members = [{**server.document(), "node": server.node} for server in self.servers]
        return {**self.lead.document(), "members": members}


def _will_not_be_ready(server: Server) -> bool:
    if server.state == "unknown":
        if server.is_in_trouble:
            return True
        return server.status.unproved is not None and not server.has_log
    return server.state in ("failed", "stopped") and server.settled


async def follow_runs(fleet: Fleet, ids: list[ServerId]) -> None:
    """Keeps these runs in the nodes' state even if a rollback or another operator replaces them."""
    for name in {server.node for server in ids}:
        if runs := [run for server in ids if server.node == name and (run := run_of(server.key))]:
            await fleet.node(name).follow_runs(runs)


async def wait_for_outcome(fleet: Fleet, ids: list[ServerId], on_progress: OnProgress | None = None) -> Outcome:
    """Wait until all are ready, or one has failed or stopped. No timer ends it, and a lost link only delays it."""

    def decided(_: NodeState) -> Outcome | None:
        servers = fleet.find(ids)
        missing = set(ids) - {server.full_id for server in servers}
        if any(run_of(server.key) is None for server in missing):
            raise ServedeckError("That server is no longer there.", "See `servedeck status`.")
        if missing:  # a new agent has yet to be told to follow it
            return None
        if on_progress:
            on_progress(servers)
        outcome = Outcome(servers)
        return outcome if outcome.ready or any(map(_will_not_be_ready, servers)) else None

    await follow_runs(fleet, ids)
    waits = [asyncio.create_task(fleet.node(name).until(decided)) for name in {server.node for server in ids}]
    try:
        outcome = await next(asyncio.as_completed(waits))
    finally:
        for wait in waits:
            wait.cancel()
    if not outcome.ready:
        for name in {server.node for server in outcome.servers}:
            await add_fixes_from_last_good(fleet.node(name))
        outcome = await _once_all_have_exited(fleet, ids, outcome)
    for server in outcome.servers:
        await _store_settings(fleet, server)
    return Outcome(fleet.find(ids) or outcome.servers) if outcome.ready else outcome


async def _once_all_have_exited(fleet: Fleet, ids: list[ServerId], outcome: Outcome) -> Outcome:
    """Waits briefly for the servers to exit, since one's error can be logged before its cause in another."""
    latest = outcome

    def all_have_ended(_: NodeState) -> bool:
        nonlocal latest
        servers = fleet.find(ids)
        if len(servers) == len(ids) and not any(server.state == "stopping" for server in servers):
            latest = Outcome(servers)  # a rollback that stops a failed server hides its failure meanwhile
        return not any(server.alive for server in servers)

    with contextlib.suppress(TimeoutError):
        await fleet.node(outcome.lead.node).until(all_have_ended, EXIT_WAIT_S)
    return latest


async def _store_settings(fleet: Fleet, server: Server) -> None:
    node = fleet.node(server.node)
    if server.state == "ready" and (watch := node.watches.get(server.id)):
        with contextlib.suppress(TimeoutError):
            await node.until(lambda _: watch.has_read_settings, SETTINGS_S)
    if not node.readonly:
        await store_flags(node, node.state.server(server.id) or server)


async def wait_until_health_is_known(fleet: Fleet, ids: list[ServerId]) -> None:
    """Can take 20 s, which is how long it takes to tell a stall from a pause."""
    for one in ids:

        def is_known(state: NodeState, key: str = one.key) -> bool:
            server = state.server(key)
            return server is None or not server.health_is_in_doubt

        await fleet.node(one.node).until(is_known)


async def wait_for_outcomes(
    fleet: Fleet, launches: list[list[ServerId]], on_progress: OnProgress | None = None
) -> list[Outcome]:
    return list(await asyncio.gather(*(wait_for_outcome(fleet, ids, on_progress) for ids in launches)))
