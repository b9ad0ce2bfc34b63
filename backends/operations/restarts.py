"""Sees a confirmed restart through to its end, for `up` and for the console alike.

On one node the keeper does the work, rollback included, and this only follows it.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import ServerId
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.operations.execution import Say, execute
from servedeck.backends.operations.outcomes import OnProgress, Outcome, follow_runs, wait_for_outcome, wait_for_outcomes
from servedeck.backends.operations.plans import Plan
from servedeck.backends.operations.rollback import Rollback
from servedeck.backends.protocol.records import Restart
from servedeck.profiles.errors import ServedeckError, UnreachableError
from servedeck.profiles.model import Profile

KEEPER_FINISH_S = 10


@dataclass(frozen=True)
class RestartResult:
    """How a restart ended."""

    launch: Outcome
    restored: list[Outcome] = field(default_factory=list)
    """The launches that the rollback started in its place."""
    problems: list[str] = field(default_factory=list)
    """Why other launches could not be started again."""


def _ignore(*arguments: object) -> None:
    pass


@dataclass(frozen=True)
class Listener:
    """Callbacks for the progress of a restart."""

    on_progress: OnProgress = _ignore
    on_outcome: Callable[[Outcome], None] = _ignore
    """Called once the launch is ready, has failed or was stopped."""
    on_rollback_step: Say = _ignore
    on_restoring: Callable[[Outcome, list[list[ServerId]]], None] = _ignore
    """Called with the failure and the launches that the rollback has started."""


class RestartInProgress:
    """Call `start`, then `follow`. After a LoginError, `follow` can be called again, and continues where it was."""

    def __init__(self, fleet: Fleet, plan: Plan, profile: Profile) -> None:
        self.fleet = fleet
        self.plan = plan.with_recorded_fallbacks(plan.fallbacks) if plan.rollback.enabled else plan
        self.rollback = Rollback.of_plan(fleet, plan, profile)
        self.started = self.rollback.started
        self._keeper_rolls_back = bool(plan.rollback.relaunches)
        self._outcome: Outcome | None = None
        self._returning: list[list[ServerId]] | None = None
        self._steps_told = 0

    async def start(self, say: Say, force: bool = False) -> None:
        """If the plan breaks off between its stops and its last start, what it stopped is started again."""
        try:
            await execute(self.fleet, self.plan, say, force, self.started)
        except ServedeckError as error:
            if not self.plan.is_on_one_node:
                say(str(error))
                await self.rollback.start(say)
                raise
            if isinstance(error, UnreachableError) or not self.started:  # the keeper continues, or has refused
                raise
            say(str(error))  # its keeper was killed, so `follow` finds a failed launch

    async def as_started(self) -> Outcome:
        """The launch's state right now, for a caller that does not wait."""
        await follow_runs(self.fleet, self.started)
        return Outcome(self.fleet.find(self.started))

    async def follow(self, listener: Listener) -> RestartResult:
        if self._outcome is None:
            self._outcome = await self._launch_outcome(listener)
            listener.on_outcome(self._outcome)
        outcome = self._outcome
        if not (outcome.failed and self.rollback.runs):
            if outcome.ready:
                await self._discard_rollback_data([outcome])
            return RestartResult(outcome)
        if self._returning is None:
            self._returning = await self._roll_back(outcome, listener)
            listener.on_restoring(outcome, self._returning)
        restored = await self._restored_outcomes(self._returning, listener)
        await self._discard_rollback_data(restored)
        return RestartResult(outcome, restored, self.rollback.problems)

    async def _launch_outcome(self, listener: Listener) -> Outcome:
        outcome = await wait_for_outcome(self.fleet, self.started, listener.on_progress)
        if not outcome.ready or len(self.started) == len(self.plan.launches):
            return outcome
        restart = outcome.servers[0].restart
        reason = restart.error if restart and restart.error else "Its keeper ended first."
        return replace(outcome, error=f"The router was not started. {reason}")

    async def _roll_back(self, outcome: Outcome, listener: Listener) -> list[list[ServerId]]:
        if self._keeper_rolls_back:
            restart = await self._keeper_progress(lambda restart: not restart.owes_rollback, listener)
            if not restart.owes_rollback:
                self.rollback.problems += restart.problems
                for problem in restart.problems:
                    listener.on_rollback_step(problem)
                return self._restored_by(restart)
            self._keeper_rolls_back = False
            listener.on_rollback_step(
                f"{self.started[0].node}: the keeper has ended, so the rollback is made from here"
            )
        return await self.rollback.start(listener.on_rollback_step, outcome.lead)

    def _restored_by(self, restart: Restart) -> list[list[ServerId]]:
        return [[ServerId.of_run(self.started[0].node, run) for run in runs] for runs in restart.restored]

    async def _restored_outcomes(self, returning: list[list[ServerId]], listener: Listener) -> list[Outcome]:
        """Waits for the restored launches, and again if the keeper adds a router once its peers are ready."""
        outcomes = await wait_for_outcomes(self.fleet, returning, listener.on_progress)
        if not self._keeper_rolls_back:
            return outcomes
        restart = await self._keeper_progress(
            lambda restart: restart.stage == "done" or self._restored_by(restart) != returning, listener
        )
        if self._restored_by(restart) == returning:
            return outcomes
        return await self._restored_outcomes(self._restored_by(restart), listener)

    async def _keeper_progress(self, is_reached: Callable[[Restart], bool], listener: Listener) -> Restart:
        """Waits until the keeper's progress satisfies `is_reached`, or the keeper is gone."""
        node, first_key = self.started[0]

        def reached(state: NodeState) -> Restart | None:
            first = state.server(first_key)
            if first is None or first.restart is None:
                return None
            for step in first.restart.rollback_steps[self._steps_told :]:
                self._steps_told += 1
                listener.on_rollback_step(f"{node}: {step}")
            return first.restart if is_reached(first.restart) or not first.reading.has_keeper else None

        return await self.fleet.node(node).until(reached)

    async def _discard_rollback_data(self, serving: list[Outcome]) -> None:
        """Has the node delete what only a rollback needed, unless the keeper is still there to do that."""
        if self._keeper_rolls_back:
            try:
                async with asyncio.timeout(KEEPER_FINISH_S):
                    restart = await self._keeper_progress(lambda restart: restart.stage == "done", Listener())
            except TimeoutError:
                return
            if restart.stage == "done":
                return
        await self.rollback.finish_if_back(serving)
