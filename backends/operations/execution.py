"""Hands a confirmed plan to the keepers on its nodes."""

import asyncio
import contextlib
import functools
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server, ServerId
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.operations.outcomes import Outcome, wait_for_outcome
from servedeck.backends.operations.plans import Launch, Plan
from servedeck.backends.protocol.operations.launching import ChangeServers, FindPortHolder, Step, StopOrder
from servedeck.backends.runs.run import FlagChange
from servedeck.profiles.errors import RefusedError, ServedeckError, UnreachableError

Say = Callable[[str], None]
ENDED_S = 8
LONGEST_CHANGE = 60


def public_change(change: FlagChange) -> str:
    """A change for the activity line. It omits a variable's value, since every user of the node can read that line."""
    if re.match(r"(roles\.\w+\.)?env\.", change.name):
        return change.name
    text = str(replace(change, default=None))
    if len(text) <= LONGEST_CHANGE:
        return text
    return f"{change.name} changed"


def _subject(plan: Plan, stops: list[Server], launches: list[Launch]) -> str:
    """The server's name for the activity line, with its role if each server of a deployment gets its own line."""
    unnamed = plan.stops[0].engine.title if plan.stops else "a server"
    name = plan.name or unnamed
    role = ""
    if launches and len(launches) < len(plan.launches):
        role = launches[0].spec.role
    elif not launches and len(stops) < len(plan.stops):
        role = stops[0].record.role
    return f"{name} ({role})" if role else name


def _summary(plan: Plan, stops: list[Server], launches: list[Launch]) -> str:
    name = _subject(plan, stops, launches)
    if not plan.launches:
        return f"stopped {name}" if any(server.present for server in plan.stops) else f"dismissed {name}"
    if not launches:
        return f"stopped {name} to restart it"
    if launches[0].order.record.rollback_of:
        return f"rolled back to {name}"
    if plan.verb == "replace":
        return f"replaced {', '.join(plan.replaced_names)} with {name}"
    changes = list(dict.fromkeys(public_change(change) for launch in launches for change in launch.changes))
    if len(changes) > 2:
        return f"{plan.verb}ed {name} with {len(changes)} changes"
    return f"{plan.verb}ed {name}: {', '.join(changes)}" if changes else f"{plan.verb}ed {name}"


def _stop_order(plan: Plan, server: Server) -> StopOrder:
    stop_command = [] if server.record.stop_command else plan.stop_command
    return StopOrder(server.id, server.alive, stop_command, server.engine.api.metering(server.settings))


def _change_for(plan: Plan, node: str, stops: list[Server], launches: list[Launch]) -> ChangeServers:
    """One keeper's part of a plan."""
    return ChangeServers(
        node,
        _summary(plan, stops, launches),
        plan.drain_s,
        plan.name,
        [_stop_order(plan, server) for server in stops],
        [launch.order for launch in launches],
        may_return=bool(plan.launches) and plan.rollback.enabled,
        next=plan.launches[0].order.record if len(plan.launches) > 1 else None,
        stops_for_good=not plan.launches,
        is_rollback=plan.is_rollback,
    )


async def _send(fleet: Fleet, change: ChangeServers, say: Say, started: list[ServerId]) -> None:
    def add(run: int) -> None:
        server = ServerId.of_run(change.node, run)
        if server not in started:
            started.append(server)

    def on_step(step: Step) -> None:
        if step.run:
            add(step.run)
        say(f"{change.node}: {step.text}")

    result = await fleet.node(change.node).ask(change, on_step)
    if result.error and not result.runs:
        raise ServedeckError(f"{change.node}: {result.error}")
    for run in result.runs:
        add(run)


def require_no_errors(plan: Plan, force: bool) -> None:
    """`force` overrides failed checks and nothing else."""
    if plan.refusal:
        raise RefusedError(plan.refusal)
    if plan.errors and not force:
        raise ServedeckError("\n".join(problem.message for problem in plan.errors), "Nothing was changed.")


async def execute(
    fleet: Fleet, plan: Plan, say: Say, force: bool = False, started: list[ServerId] | None = None
) -> list[ServerId]:
    """Returns once every server has been started. `started` is filled as it goes, for a caller that sees it fail."""
    require_no_errors(plan, force)
    started = [] if started is None else started
    if plan.is_on_one_node:
        change = _change_for(plan, plan.nodes[0], plan.stops, plan.launches)
        rollback = plan.rollback
        await _send(fleet, replace(change, rollback=rollback.relaunches, is_trial=rollback.is_for_trial), say, started)
        await _wait_for_router(fleet, plan, started)
        return started
    for server in plan.stops:
        await _send(fleet, _change_for(plan, server.node, [server], []), say, started)
    for launch in plan.launches:
        if launch.order.waits_for_peers:
            say("waiting for prefill and decode before starting the router")
            if not (await wait_for_outcome(fleet, started)).ready:
                break
        await _send(fleet, _change_for(plan, launch.spec.node, [], [launch]), say, started)
    return started


async def _wait_for_router(fleet: Fleet, plan: Plan, started: list[ServerId]) -> None:
    """Waits for the keeper to start the router, which it does once the other servers are ready, unless one fails."""
    if len(started) == len(plan.launches):
        return
    node = fleet.node(started[0].node)

    def keeper_has_moved_on(state: NodeState) -> Server | None:
        first = state.server(started[0].key)
        if first is None or first.restart is None:
            return None
        is_waiting = first.restart.stage in ("starting", "guarding") and len(first.restart.runs) <= len(started)
        return None if is_waiting and first.reading.has_keeper else first

    if not (await wait_for_outcome(fleet, started)).ready:
        return
    restart = (await node.until(keeper_has_moved_on)).restart
    assert restart
    started[:] = [ServerId.of_run(node.name, run) for run in restart.runs]


@contextlib.asynccontextmanager
async def _paused_server(fleet: Fleet, change: ChangeServers, say: Say) -> AsyncIterator[None]:
    has_stopped = asyncio.Event()

    def on_step(step: Step) -> None:
        say(f"{change.node}: {step.text}")
        if step.paused:
            has_stopped.set()

    changing = asyncio.create_task(fleet.node(change.node).ask(replace(change, pause=True), on_step))
    changing.add_done_callback(lambda _: has_stopped.set())
    try:
        await has_stopped.wait()
        if changing.done():
            changing.result()
            raise ServedeckError("The server could not be stopped.", "See `servedeck status`.")
        yield
    finally:
        changing.cancel()  # this tells the keeper to continue


@contextlib.asynccontextmanager
async def paused(fleet: Fleet, plan: Plan, say: Say) -> AsyncIterator[None]:
    """A restart that waits between its stops and its starts. Each server's keeper goes on if the console is lost."""
    locked_nodes = set()
    async with contextlib.AsyncExitStack() as pauses:
        for launch in sorted(plan.launches, key=lambda launch: launch.spec.role != "router"):
            spec = launch.spec
            stops = [server for server in plan.stops if (server.node, server.record.role) == (spec.node, spec.role)]
            change = _change_for(plan, spec.node, stops, [launch])
            if spec.node in locked_nodes:  # the first keeper on a node holds the profile's lock for all
                change = replace(change, locked_profile="")
            locked_nodes.add(spec.node)
            await pauses.enter_async_context(_paused_server(fleet, change, say))
        yield


async def refuse_if_port_is_held(node: Node, port: int) -> None:
    holder = await node.ask(FindPortHolder(port))
    if holder:
        who = f"{holder.title} (pid {holder.pid})" if holder.pid else "another user's process"
        raise RefusedError(
            f"Port {port} of {node.name} is held by {who}, which is no engine server and is never touched."
        )


def _has_ended(key: str, state: NodeState) -> bool:
    server = state.server(key)
    return server is None or (server.state in ("stopped", "failed") and not server.present)


async def stop(fleet: Fleet, plan: Plan, say: Say) -> Outcome:
    """Stops the plan's running servers, and dismisses its failed ones."""
    pending = [server for server in plan.stops if server.present or server.awaits_dismissal]
    if not pending:
        return Outcome(plan.stops)
    await execute(fleet, replace(plan, stops=pending), say)
    for server in pending:
        with contextlib.suppress(TimeoutError):
            await fleet.node(server.node).until(functools.partial(_has_ended, server.id), ENDED_S)
    if plan.unreached:
        raise UnreachableError(
            f"Its servers on {', '.join(plan.unreached)} are out of reach and may still run. The others are stopped.",
            "Stop them once the node is back.",
        )
    return Outcome(fleet.find(server.full_id for server in pending) or pending)
