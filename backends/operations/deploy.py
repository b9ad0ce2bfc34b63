"""Carries out a confirmed plan, and follows its servers until they are ready or have failed."""

import asyncio
import contextlib
import functools
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import Any

from servedeck.backends.agent.common import PAUSED
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.state import NodeState, Server
from servedeck.backends.operations.plans import Launch, Plan
from servedeck.backends.protocol.codec import encode
from servedeck.backends.runs.history import store_flags
from servedeck.profiles.errors import RefusedError, ServedeckError, UnreachableError
from servedeck.profiles.values import change_text

Json = dict[str, Any]
Say = Callable[[str], None]
Place = tuple[str, str]
"""A node's name and a server's id."""
_ECHOES = ("rendezvous_timeout", "nccl_failure", "watchdog_timeout", "unknown")
"""What a member reports when it is really a peer that has failed."""


@dataclass(frozen=True)
class Outcome:
    members: list[Server]

    @property
    def ready(self) -> bool:
        return all(server.state == "ready" for server in self.members)

    @property
    def lead(self) -> Server:
        """The member that failed of its own accord, else the one that takes requests."""
        failed = [server for server in self.members if server.state == "failed"]
        if failed:
            return min(failed, key=lambda s: (s.report.cause in _ECHOES, s.report.cause != "unknown", s.alive))
        return min(self.members, key=lambda server: {"router": 0, "": 1, "follower": 3}.get(server.role, 2))

    def document(self) -> Json:
        return {
            **self.lead.document(),
            "members": [{**server.document(), "node": server.node} for server in self.members],
        }


def public_change(name: str, old: Any, new: Any) -> str:
    """For the activity line. Every user of the node can read that, as they can a command line but no environment."""
    return name if re.match(r"(roles\.\w+\.)?env\.", name) else change_text(name, old, new)[:60]


def _summary(plan: Plan, launch: Launch | None) -> str:
    name = plan.name or (plan.stops[0].engine.title if plan.stops else "a server")
    if launch is None and plan.launches:
        return f"stopped {name} to restart it"
    if launch is None:
        return f"stopped {name}" if any(server.present for server in plan.stops) else f"dismissed {name}"
    if launch.request["record"].get("rollback_of"):
        return f"rolled back to {name}"
    changes = [public_change(*change) for change in launch.changes]
    if len(changes) > 2:
        return f"{plan.verb}ed {name} with {len(changes)} changes"
    return f"{plan.verb}ed {name}: {', '.join(changes)}" if changes else f"{plan.verb}ed {name}"


async def _change(
    fleet: Fleet,
    plan: Plan,
    node: str,
    stops: list[Server],
    launch: Launch | None,
    say: Say,
    pause: bool = False,
    locks_profile: bool = True,
) -> Place:
    several = len(plan.launches) > 1
    targets = [
        {
            "server": server.id,
            "alive": server.alive,
            "stop_command": plan.stop_command
            if server.record.get("found") or not server.record.get("stop_command")
            else [],
            "drain_s": plan.drain_s,
            "may_return": bool(plan.launches) and plan.way_back.enabled,
            "drains_on_term": server.engine.program.drains_on_term,
            "routes": encode(server.engine.api.routes(server.settings, has_log=False), compact=True),
            "mark": {"was": server.state, "next": plan.launches[0].request["record"] if several else None},
        }
        for server in stops
    ]
    ports = {server.port for server in stops} | ({launch.member.port} if launch else set())
    locks = [f"Port {port}" for port in ports] + ([f"Profile {plan.name}"] if plan.name and locks_profile else [])
    answer = await fleet.node(node).call(
        "change",
        lambda progress: say(f"{node}: {progress['step']}"),
        locks=locks,
        summary=_summary(plan, launch),
        stop=targets,
        pause=pause,
        launch=launch and launch.request,
    )
    if answer["error"] and not answer["run"]:
        raise ServedeckError(f"{node}: {answer['error']}")
    return node, f"run-{answer['run']}"


def require_sound(plan: Plan, force: bool) -> None:
    """`force` overrides failed checks and nothing else."""
    if plan.refusal:
        raise RefusedError(plan.refusal)
    if plan.errors and not force:
        raise ServedeckError("\n".join(problem.message for problem in plan.errors), "Nothing was changed.")


async def carry_out(
    fleet: Fleet, plan: Plan, say: Say, force: bool = False, started: list[Place] | None = None
) -> list[Place]:
    """Returns once every server has been started. `started` is filled as it goes, for a caller that sees it fail."""
    require_sound(plan, force)
    started = [] if started is None else started
    if plan.is_one_step:
        started.append(await _change(fleet, plan, plan.launches[0].member.node, plan.stops, plan.launches[0], say))
        return started
    for server in plan.stops:
        await _change(fleet, plan, server.node, [server], None, say)
    for launch in plan.launches:
        if launch.member.role == "router":
            say("waiting for prefill and decode before starting the router")
            if not (await settled(fleet, started)).ready:
                break
        started.append(await _change(fleet, plan, launch.member.node, [], launch, say))
    return started


@contextlib.asynccontextmanager
async def _member_paused(
    fleet: Fleet, plan: Plan, launch: Launch, stops: list[Server], say: Say
) -> AsyncIterator[None]:
    stopped, node = asyncio.Event(), launch.member.node

    def note(text: str) -> None:
        say(text)
        if text.endswith(PAUSED):
            stopped.set()

    first_on_node = next(other for other in plan.launches if other.member.node == node) is launch
    change = asyncio.create_task(_change(fleet, plan, node, stops, launch, note, True, first_on_node))
    change.add_done_callback(lambda _: stopped.set())
    try:
        await stopped.wait()
        if change.done():
            change.result()
            raise ServedeckError("The server could not be stopped.", "See `servedeck status`.")
        yield
    finally:
        change.cancel()  # which lets the keeper go on


@contextlib.asynccontextmanager
async def paused(fleet: Fleet, plan: Plan, say: Say) -> AsyncIterator[None]:
    """A restart that waits between its stops and its starts. Each member's keeper goes on if the console is lost."""
    async with contextlib.AsyncExitStack() as pauses:
        for launch in sorted(plan.launches, key=lambda launch: launch.member.role != "router"):
            place = (launch.member.node, launch.member.role)
            stops = [server for server in plan.stops if (server.node, server.record.get("role", "")) == place]
            await pauses.enter_async_context(_member_paused(fleet, plan, launch, stops, say))
        yield


def find(fleet: Fleet, places: list[Place]) -> list[Server]:
    servers = {(server.node, server.id): server for server in fleet.servers()}
    return [servers[place] for place in places if place in servers]


async def settled(fleet: Fleet, places: list[Place], watch: Callable[[list[Server]], None] | None = None) -> Outcome:
    """Wait until all are ready, or one has failed or stopped. No timer ends it, and a lost link only delays it."""

    def decided(_: NodeState) -> Outcome | None:
        servers = find(fleet, places)
        if len(servers) < len(places):
            raise ServedeckError("Another launch has taken this one's place.", "See `servedeck runs`.")
        if watch:
            watch(servers)
        ended = any(server.state in ("failed", "stopped") and server.settled for server in servers)
        ended = ended or any(server.state == "unknown" and server.unproved and not server.has_log for server in servers)
        return Outcome(servers) if ended or Outcome(servers).ready else None

    waits = [asyncio.create_task(fleet.node(name).until(decided)) for name in {node for node, _ in places}]
    try:
        outcome = await next(asyncio.as_completed(waits))
    finally:
        for wait in waits:
            wait.cancel()
    if not outcome.ready and (len(places) > 1 or outcome.lead.alive):
        await _let_the_failure_finish(fleet, outcome)
    for server in outcome.members:
        await _flags_known(fleet, server)
    return Outcome(find(fleet, places) or outcome.members)


async def _let_the_failure_finish(fleet: Fleet, outcome: Outcome) -> None:
    """The first error comes a moment before the exit, and a peer's echo can come before the cause."""
    lead = outcome.lead
    with contextlib.suppress(TimeoutError):
        await fleet.node(lead.node).until(
            lambda _: not any(s.alive for s in find(fleet, [(m.node, m.id) for m in outcome.members])), 3
        )


async def _flags_known(fleet: Fleet, server: Server) -> None:
    node = fleet.node(server.node)
    if server.state == "ready" and (watch := node.watches.get(server.id)):
        with contextlib.suppress(TimeoutError):
            await node.until(lambda _: watch.info_read, 5)
    if not node.readonly:
        await store_flags(node, next(iter(find(fleet, [(server.node, server.id)])), server))


async def launch_and_wait(
    fleet: Fleet, plan: Plan, say: Say, force: bool = False, watch: Callable[[list[Server]], None] | None = None
) -> Outcome:
    return await settled(fleet, await carry_out(fleet, plan, say, force), watch)


async def refuse_stranger(node: Node, port: int | None) -> None:
    holder = await node.call("port_holder", port=port) if port else None
    if holder:
        who = f"{holder['title']} (pid {holder['pid']})" if holder["pid"] else "another user's process"
        raise RefusedError(
            f"Port {port} of {node.name} is held by {who}, which is no engine server and is never touched."
        )


def _has_ended(server_id: str, node: NodeState) -> bool:
    return all(s.state in ("stopped", "failed") and not s.present for s in node.servers if s.id == server_id)


async def stop(fleet: Fleet, plan: Plan, say: Say) -> Outcome:
    """Stop what runs, and dismiss what has failed."""
    pending = [server for server in plan.stops if server.present or server.awaits_dismissal]
    if not pending:
        return Outcome(plan.stops)
    plan = replace(plan, stops=pending)
    await carry_out(fleet, plan, say)
    places = [(server.node, server.id) for server in plan.stops]
    for place in places:
        with contextlib.suppress(TimeoutError):
            await fleet.node(place[0]).until(functools.partial(_has_ended, place[1]), 8)
    if plan.unreached:
        raise UnreachableError(
            f"The members on {', '.join(plan.unreached)} are out of reach and may still run. The others are stopped.",
            "Stop them once the node is back.",
        )
    return Outcome(find(fleet, places) or plan.stops)
