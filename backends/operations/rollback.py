"""Brings back what a restart stopped, when its launch has failed."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.state import Server
from servedeck.backends.operations import deploy
from servedeck.backends.operations.deploy import Outcome, Place, Say
from servedeck.backends.operations.draft import Draft, draft_to_relaunch
from servedeck.backends.operations.plans import Plan, WayBack, plan_launch
from servedeck.backends.runs.history import Run, find_runs, last_good, last_good_before, open_run
from servedeck.profiles.errors import RefusedError, ServedeckError, UnreachableError
from servedeck.profiles.model import Profile

Watch = Callable[[list[Server]], None]
RECONNECT_S = 20


def turned_off(plan: Plan, why_not: str = WayBack.why_not) -> Plan:
    return replace(plan, way_back=WayBack(enabled=False, why_not=why_not))


async def with_last_good(fleet: Fleet, plan: Plan) -> Plan:
    """Lets a plan that stops no working server fall back to its last good launch."""
    member = plan.launches[0].member
    good = await last_good(fleet.node(member.node), plan.name, member.role, member.port)
    return replace(plan, way_back=WayBack(last_good=good))


async def reconnected(node: Node) -> None:
    """Returns once the node's state is current. A link that has just been lost gets some time to come back."""
    deadline = time.monotonic() + RECONNECT_S
    while True:
        try:
            await node.call("refresh")
            await node.connected()
            return
        except UnreachableError:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.2)


async def _members_of(fleet: Fleet, run: Run) -> list[Run]:
    """A run with the others that were launched together with it."""
    deployment = run.record.get("deployment", {"members": []})
    if len(deployment["members"]) < 2:
        return [run]
    nodes = await fleet.connect_all([member["node"] for member in deployment["members"]])
    found = [await find_runs(node, len(deployment["members"]), deployment=deployment["id"]) for node in nodes]
    return [member for runs in found for member in runs] or [run]


async def plan_relaunch(
    fleet: Fleet, run: Run, in_place_of: list[Server], supervised_by: Profile | None = None
) -> tuple[Draft, Plan]:
    """A past launch again. It stops what is left of `in_place_of`, on whichever port that is."""
    draft = draft_to_relaunch(fleet, await _members_of(fleet, run), supervised_by)
    plan = await plan_launch(fleet, draft)
    leaving = {(server.node, server.id) for server in in_place_of}
    planned = {(server.node, server.id) for server in plan.stops}
    more = [server for server in deploy.find(fleet, list(leaving - planned)) if server.present]
    strangers = [server for server in plan.strangers if (server.node, server.id) not in leaving]
    return draft, replace(plan, stops=[*plan.stops, *more], strangers=strangers)


async def plan_last_good(fleet: Fleet, members: list[Server], profile: Profile) -> tuple[Draft, Plan]:
    """The last good launch in a failed one's place."""
    failed = Outcome(members).lead
    good = await last_good_before(fleet.node(failed.node), failed)
    if good is None:
        raise ServedeckError(f"{failed.node} has no earlier good run of this server to go back to.")
    return await plan_relaunch(fleet, good, members, profile)


@dataclass
class Rollback:
    """The launches to bring back, and what has been started in their place."""

    fleet: Fleet
    runs: list[tuple[str, int]]
    """The node and the run of one member of each."""
    profile: Profile
    started: list[Place] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @classmethod
    def of_plans(cls, fleet: Fleet, plans: list[Plan], profile: Profile) -> "Rollback":
        if not plans[0].way_back.enabled:
            return cls(fleet, [], profile)
        runs = list(dict.fromkeys((fallback.node, fallback.run) for plan in plans for fallback in plan.fallbacks))
        good = plans[0].way_back.last_good
        return cls(fleet, runs or ([(good.node, good.number)] if good else []), profile)

    async def start(self, say: Say, failed: Server | None = None) -> list[list[Place]]:
        """Start each launch again, and return the places of each. One that cannot be started does not stop the rest."""
        returning = []
        for name, number in self.runs:
            try:
                returning.append(await self._start_one(name, number, say, failed))
            except ServedeckError as error:
                self.problems.append(f"Run {number} on {name} could not be brought back. {error.problem}")
                say(self.problems[-1])
        return [places for places in returning if places]

    async def _start_one(self, name: str, number: int, say: Say, failed: Server | None) -> list[Place]:
        node = self.fleet.node(name)
        await reconnected(node)
        run = await open_run(node, number)
        old = [server for server in self.fleet.servers() if _is_member(server, run)]
        members = len(run.record.get("deployment", {}).get("members", ())) or 1
        if sum(server.alive and server.state != "stopping" for server in old) >= members:
            return []  # the restart never got as far as stopping it
        ours = [*deploy.find(self.fleet, self.started), *old]
        _, plan = await plan_relaunch(self.fleet, run, ours, self.profile)
        allowed = {(server.node, server.id) for server in ours}
        if newer := next((s for s in plan.stops if s.alive and (s.node, s.id) not in allowed), None):
            raise RefusedError(f"{newer.label} has taken its place.")
        reason = {"node": failed.node, "run": failed.run} if failed and failed.run else {"node": name, "run": number}
        for launch in plan.launches:
            launch.request["record"]["rollback_of"] = reason
        say(f"Rolling back to run {number} on {name}.")
        # It worked until a moment ago, so no check stands in its way.
        return await deploy.carry_out(self.fleet, turned_off(plan), say, force=True)

    async def finish_if_back(self, restored: list[Outcome]) -> None:
        if not self.problems and restored and all(outcome.ready for outcome in restored):
            await self.finish()

    async def finish(self) -> None:
        """Once nothing has to come back, the node need not keep what the old servers had inherited."""
        for name, number in self.runs:
            with contextlib.suppress(ServedeckError):
                await self.fleet.node(name).call("forget_inherited", run=number)


def _is_member(server: Server, run: Run) -> bool:
    deployment = run.record.get("deployment", {}).get("id")
    return (server.node, server.run) == (run.node, run.number) or bool(deployment and server.deployment == deployment)


def _record_fallbacks(plan: Plan) -> None:
    """A restart that cuts this launch short takes its way back over, whichever console makes it."""
    for launch in plan.launches:
        here = [fallback for fallback in plan.fallbacks if fallback.node == launch.member.node]
        launch.request["record"]["falls_back_to"] = [{"run": one.run, "label": one.label} for one in here]


async def start_guarded(fleet: Fleet, plan: Plan, rollback: Rollback, say: Say, force: bool) -> list[Place]:
    """Carry a plan out. If it breaks off between its stops and its last start, what it stopped is started again."""
    if plan.way_back.enabled:
        _record_fallbacks(plan)
    try:
        return await deploy.carry_out(fleet, plan, say, force, rollback.started)
    except ServedeckError as error:
        # One keeper has the whole of a single step: it has refused, or it goes on without us.
        if not plan.is_one_step:
            say(str(error))
            await rollback.start(say)
        raise


async def settled_all(fleet: Fleet, launches: list[list[Place]], watch: Watch | None = None) -> list[Outcome]:
    return list(await asyncio.gather(*(deploy.settled(fleet, places, watch) for places in launches)))
