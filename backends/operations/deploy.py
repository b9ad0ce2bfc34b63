"""Carries out a confirmed plan, and follows its servers until they are ready or have failed."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from servedeck.backends.agent.common import PAUSED
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.state import NodeState, Server
from servedeck.backends.operations.draft import Draft, draft_of_record
from servedeck.backends.operations.plans import Launch, Plan, plan_launch
from servedeck.backends.runs.history import Run, read_history, store_flags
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


def _summary(plan: Plan, launch: Launch | None) -> str:
    name = plan.name or plan.stops[0].engine.title if plan.stops else plan.name or "a server"
    if launch is None:
        return f"stopped {name}" + " to restart it" * bool(plan.launches)
    # Every user of the node can read it, as they can a command line but not an environment.
    changes = [change[0] if change[0].startswith("env.") else change_text(*change)[:60] for change in launch.changes]
    return f"{plan.verb}ed {name}" + (
        f" with {len(changes)} changes" if changes[2:] else f": {', '.join(changes)}" * bool(changes)
    )


async def _change(
    fleet: Fleet, plan: Plan, node: str, stops: list[Server], launch: Launch | None, say: Say, pause: bool = False
) -> Place:
    several = len(plan.launches) > 1
    targets = [
        {
            "server": server.id,
            "alive": server.alive,
            "stop_command": plan.stop_command
            if server.record.get("found") or not server.record.get("stop_command")
            else [],
            "drain_s": plan.drain_s if server.state == "ready" else min(plan.drain_s, 5),
            "drains_on_term": server.engine.drains_on_term,
            "routes": server.engine.routes(has_log=False),
            "mark": {"was": server.state, "next": plan.launches[0].request["record"] if several else None},
        }
        for server in stops
    ]
    ports = {server.port for server in stops} | ({launch.member.port} if launch else set())
    locks = [f"Port {port}" for port in ports] + [f"Profile {plan.name}"] * bool(plan.name)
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


async def carry_out(fleet: Fleet, plan: Plan, say: Say, force: bool = False) -> list[Place]:
    """Returns once every server has been started."""
    require_sound(plan, force)
    if plan.is_one_step:
        return [await _change(fleet, plan, plan.launches[0].member.node, plan.stops, plan.launches[0], say)]
    for server in plan.stops:
        await _change(fleet, plan, server.node, [server], None, say)
    started: list[Place] = []
    for launch in plan.launches:
        if launch.member.role == "router":
            say("waiting for prefill and decode before starting the router")
            if not (await settled(fleet, started)).ready:
                break
        started.append(await _change(fleet, plan, launch.member.node, [], launch, say))
    return started


@contextlib.asynccontextmanager
async def paused(fleet: Fleet, plan: Plan, say: Say) -> AsyncIterator[None]:
    """A restart that waits between its stop and its start. The keeper goes on by itself if the console is lost."""
    (launch,), stopped = plan.launches, asyncio.Event()

    def note(text: str) -> None:
        say(text)
        if text.endswith(PAUSED):
            stopped.set()

    change = asyncio.create_task(_change(fleet, plan, launch.member.node, plan.stops, launch, note, pause=True))
    change.add_done_callback(lambda _: stopped.set())
    try:
        await stopped.wait()
        if change.done():
            change.result()
            raise ServedeckError("The server could not be stopped.", "See `servedeck status`.")
        yield
    finally:
        change.cancel()  # which lets the keeper go on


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


def displaced(plan: Plan) -> list[Server]:
    """One server for each working deployment that a plan stops, its own first."""
    working = [server for server in plan.stops if server.state == "ready" and server.run]
    distinct = {server.launch_id: server for server in reversed(working)}
    return sorted(distinct.values(), key=lambda server: server.name != plan.name)


async def plan_return(fleet: Fleet, draft: Draft, good: Run, in_place_of: Server | None) -> tuple[Draft, Plan]:
    """A past run again, exactly as it was requested. Another profile's run comes back under its own name."""
    if good.name == draft.name or (in_place_of and not good.name):
        back = draft.copy()
    else:
        back = draft_of_record(fleet, good.record, good.node)
    back.stage_run(good, fleet.node(good.node).hello["env"])
    back.replaces = (in_place_of.node, in_place_of.port) if in_place_of else None
    return back, await plan_launch(fleet, back)


async def plan_rollback(fleet: Fleet, draft: Draft, failed: Server) -> tuple[Draft, Plan]:
    """The last good launch in a failed one's place."""
    node = fleet.node(failed.node)
    good = (await read_history(node, 200)).last_good(draft.name, failed.port, other_than=failed.run)
    if good is None:
        raise ServedeckError(f"{node.name} has no earlier good run of this server to go back to.")
    return await plan_return(fleet, draft, good, failed)


async def run_hook(fleet: Fleet, server: Server) -> str | None:
    """Run the configured on_ready or on_failed command on the operator's machine. Returns what went wrong."""
    command = getattr(fleet.config, f"on_{server.state}", None) if fleet.config else None
    if not command:
        return None
    facts = {
        "STATE": server.state,
        "NODE": server.node,
        "PROFILE": server.name,
        "RUN": server.run,
        "CAUSE": server.report.cause,
    }
    env = {**os.environ, **{f"SERVEDECK_{name}": str(value or "") for name, value in facts.items()}}
    quiet = asyncio.subprocess.DEVNULL
    try:
        process = await asyncio.create_subprocess_exec(*command, env=env, stdin=quiet, stdout=quiet, stderr=quiet)
        status = await asyncio.wait_for(process.wait(), 60)
    except (OSError, TimeoutError) as error:
        return f"on_{server.state} did not run: {getattr(error, 'strerror', None) or 'it took over 60 s'}"
    return f"on_{server.state} exited with status {status}" if status else None
