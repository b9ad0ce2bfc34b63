"""A rollback that the console or command drives: for several nodes, for a comparison, or after a keeper is lost."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field, replace

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server, ServerId
from servedeck.backends.operations.execution import Say, execute
from servedeck.backends.operations.outcomes import Outcome
from servedeck.backends.operations.plans import Plan
from servedeck.backends.operations.rollback_plans import plan_relaunch, without_rollback
from servedeck.backends.protocol.operations.runs import ForgetInherited
from servedeck.backends.protocol.operations.watching import Refresh
from servedeck.backends.protocol.records import RunId
from servedeck.backends.runs.lookup import open_run
from servedeck.backends.runs.run import Run
from servedeck.profiles.errors import RefusedError, ServedeckError, UnreachableError
from servedeck.profiles.model import Profile

RECONNECT_S = 20


async def reconnected(node: Node) -> None:
    """Returns once the node's state is current. A link that has just been lost gets some time to come back."""
    deadline = time.monotonic() + RECONNECT_S
    while True:
        try:
            await node.ask(Refresh())
            await node.connected()
            return
        except UnreachableError:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.2)


@dataclass
class Rollback:
    """The launches to bring back, and what has been started in their place."""

    fleet: Fleet
    runs: list[RunId]
    """For each launch to bring back, the run of one of its servers."""
    profile: Profile
    started: list[ServerId] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @classmethod
    def of_plan(cls, fleet: Fleet, plan: Plan, profile: Profile) -> "Rollback":
        runs = [RunId(fallback.node, fallback.run) for fallback in plan.returning]
        return cls(fleet, list(dict.fromkeys(runs)), profile)

    async def start(self, say: Say, failed: Server | None = None) -> list[list[ServerId]]:
        """Start each launch again, and return the servers of each. One that cannot start does not stop the rest."""
        returning = []
        undone = failed or next(iter(self.fleet.find(self.started)), None)
        async with self.fleet.rolling_back:
            for earlier in self.runs:
                reason = RunId(undone.node, undone.run) if undone and undone.run else earlier
                try:
                    returning.append(await self._start_one(earlier, reason, say))
                except ServedeckError as error:
                    problem = f"Run {earlier.run} on {earlier.node} could not be brought back. {error.problem}"
                    self.problems.append(problem)
                    say(problem)
        return [servers for servers in returning if servers]

    async def _start_one(self, earlier: RunId, reason: RunId, say: Say) -> list[ServerId]:
        """The node refuses a plan that is out of date, as when the old server's last process has only just exited."""
        with contextlib.suppress(RefusedError):
            return await self._plan_and_start(earlier, reason, say)
        return await self._plan_and_start(earlier, reason, say)

    async def _plan_and_start(self, earlier: RunId, reason: RunId, say: Say) -> list[ServerId]:
        node = self.fleet.node(earlier.node)
        await reconnected(node)
        run = await open_run(node, earlier.run)
        old = [server for server in self.fleet.servers() if _was_launched_with(server, run)]
        running = [server for server in old if server.alive and server.state != "stopping"]
        if len(running) >= max(1, len(run.record.deployment_servers)):
            return []  # the restart never got as far as stopping it
        ours = [*self.fleet.find(self.started), *old]
        _, plan = await plan_relaunch(self.fleet, run, ours, self.profile)
        for server in plan.stops:
            if server.alive and all(server.full_id != own.full_id for own in ours):
                raise RefusedError(f"{server.label} has taken its place.")
        launches = [launch.with_record(replace(launch.order.record, rollback_of=reason)) for launch in plan.launches]
        say(f"{earlier.node}: rolling back to run {earlier.run}")
        # It worked until a moment ago, so a failed check must not prevent its return.
        return await execute(
            self.fleet, without_rollback(replace(plan, launches=launches, is_rollback=True)), say, force=True
        )

    async def finish_if_back(self, restored: list[Outcome]) -> None:
        if not self.problems and restored and all(outcome.ready for outcome in restored):
            await self.finish()

    async def finish(self) -> None:
        """Has the nodes delete the old servers' inherited variables, which only a rollback needs."""
        for earlier in self.runs:
            with contextlib.suppress(ServedeckError):
                await self.fleet.node(earlier.node).ask(ForgetInherited(earlier.run))


def _was_launched_with(server: Server, run: Run) -> bool:
    if server.full_id == ServerId.of_run(run.node, run.number):
        return True
    return run.record.deployment_id != "" and server.record.deployment_id == run.record.deployment_id
