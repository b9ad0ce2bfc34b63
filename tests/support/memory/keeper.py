"""The keeper of a node in memory. It reports a change and its rollback as the real one does, in `status.restart`."""

import asyncio
from dataclasses import replace

from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.operations.launching import ChangeResult, Step
from servedeck.backends.protocol.readings import blame_order, run_of
from servedeck.backends.protocol.records import Restart, RunId, StopRecord


class MemoryRollout:
    """Stops some runs, and starts one deployment in their place. A stop takes no time."""

    def __init__(self, keeper, leaving, launches):
        self.keeper = keeper
        self.node = keeper.node
        self.leaving = leaving
        self.runs = []
        self._first = [order for order in launches if not order.waits_for_peers] or launches
        self.waiting = [order for order in launches if order not in self._first]

    @property
    def numbers(self):
        return [run.number for run in self.runs]

    def prepare(self, summary):
        for order in [*self._first, *self.waiting]:
            self._require_place_is_free(order.record)
        self.runs = [self._create_run(order) for order in self._first]
        self.node.log_activity(self.keeper.user, summary)

    def _require_place_is_free(self, record):
        for run in self.node.running():
            has_same_profile = record.name and (run.record.name, run.record.role) == (record.name, record.role)
            if (has_same_profile or run.record.port == record.port) and run not in self.leaving:
                raise AgentError(f"{run.record.user} started run {run.number} after the plan was made.", "refused")

    def _create_run(self, order):
        record = replace(order.record, argv=order.command.argv, env=order.command.env, user=self.keeper.user)
        return self.node.create_run(record, self.keeper)

    def stop_and_start(self, tell, next_record=None):
        for run in self.leaving:
            run.stop = StopRecord(
                self.keeper.user, self.keeper.id, self.node.now, run.state, next=next_record, done=True
            )
            if run.alive:
                run.terminate()
            tell("processes gone")
        for run in self.runs:
            run.start(self.node.take_launch())
            tell(f"started run {run.number}, process {run.status.pid}")

    def outcome(self):
        """None while it is starting."""
        if any(run.stop and run.stop.keeper != self.keeper.id for run in self.runs):
            return "taken_over"
        states = {run.state for run in self.runs}
        if "failed" in states:
            return "failed"
        return "ready" if states == {"ready"} else None

    async def finish(self, on_more_runs):
        """Starts a router once its peers are ready."""
        outcome = await self.node.until(self.outcome)
        if outcome != "ready" or not self.waiting:
            return outcome
        for order in self.waiting:
            self.runs.append(self._create_run(order))
            self.runs[-1].start(self.node.take_launch())
        on_more_runs()
        return await self.node.until(self.outcome)


class MemoryKeeper:
    """Sees one change through in a task of its own, which no lost link ends."""

    def __init__(self, node, user, change):
        self.node = node
        self.user = user
        self.change = change
        self.id = (len(node.keepers) + 1, 0)
        self.rollout = MemoryRollout(self, [self._stop_target(order) for order in change.stops], change.launches)
        self._restart = Restart("starting", [], rolls_back=bool(change.rollback))
        self._restored = []
        self._is_killed = False
        self._task = None
        node.keepers.append(self)

    @property
    def is_running(self):
        """A keeper stays until its work is done and its runs have ended."""
        if self._is_killed:
            return False
        return self._restart.stage != "done" or any(run.keeper is self for run in self.node.running())

    def kill(self):
        self._is_killed = True
        if self._task:
            self._task.cancel()

    def _stop_target(self, order):
        run = self.node.runs[run_of(order.server)]
        if run not in self.node.latest() or (run.alive and not order.was_alive):
            raise AgentError("The server changed after the plan was made. Look again, then repeat.", "refused")
        owner = run.record.owner
        if run.alive and owner.is_supervisor and not (order.stop_command or run.record.stop_command):
            raise AgentError(f"The server belongs to {owner.name}, so its profile needs a stop_command.", "refused")
        return run

    def start(self, send_progress):
        """Returns once the launches have been started, apart from a router."""
        rollout = self.rollout
        self._apply_holds()
        rollout.prepare(self.change.summary)
        self._note(stage="starting")
        first_run = next(iter(rollout.numbers), None)
        rollout.stop_and_start(lambda text: send_progress(Step(text, first_run)), self.change.next)
        if self.change.rollback or rollout.waiting:
            self._note(stage="guarding")
            self._task = asyncio.create_task(self._guard())
        else:
            self._note(stage="done")
        return ChangeResult(rollout.numbers)

    def _apply_holds(self):
        stopped_ports = [run.record.port for run in self.rollout.leaving]
        for hold in self.node.holds_in_force():
            if hold.port not in stopped_ports or self.change.is_rollback:
                continue
            if hold.user != self.user:
                refusal = hold.refusal(f"The server on port {hold.port}", self.change.node, self.node.now, 0)
                raise AgentError(refusal, "refused")
            if self.change.stops_for_good:
                del self.node.holds[hold.port]
            for order in self.change.launches:
                self.node.holds.setdefault(order.record.port, replace(hold, port=order.record.port))

    def _note(self, **changes):
        restored = [rollout.numbers for rollout in self._restored]
        self._restart = replace(self._restart, runs=self.rollout.numbers, restored=restored, **changes)
        for run in self.rollout.runs[:1]:
            run.status = replace(run.status, restart=self._restart)
        self.node.changed()

    async def _guard(self):
        try:
            if await self.rollout.finish(self._note) == "failed" and self.change.rollback:
                await self._roll_back()
        except Exception as error:
            self.node.faults.append(error)
        self._note(stage="done")

    async def _roll_back(self):
        self._note(stage="rolling_back")
        failed = [run for run in self.rollout.runs if run.state == "failed"]
        blamed = min(failed, key=lambda run: blame_order(run.verdict().report, run.alive))
        for relaunch in self.change.rollback:
            try:
                self._bring_back(relaunch, RunId(self.change.node, blamed.number))
            except AgentError as error:
                problem = f"Run {relaunch.runs[0]} on {self.change.node} could not be brought back. {error}"
                self._note(problems=[*self._restart.problems, problem])
        self._note(stage="restoring")
        for rollout in self._restored:
            await rollout.finish(self._note)

    def _bring_back(self, relaunch, reason):
        def note_step(text):
            self._note(rollback_steps=[*self._restart.rollback_steps, text])

        leaving = [run for run in reversed(self.rollout.runs) if run.alive]
        launches = [replace(order, record=replace(order.record, rollback_of=reason)) for order in relaunch.launches]
        rollout = MemoryRollout(self, leaving, launches)
        rollout.prepare(relaunch.summary)
        note_step(f"rolling back to run {relaunch.runs[0]}")
        rollout.stop_and_start(note_step)
        self._restored.append(rollout)
