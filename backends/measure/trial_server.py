"""Launches an experiment's sides one after another, and rolls back to what ran before them."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace

from servedeck.backends.measure.bench import TakenOverError
from servedeck.backends.measure.schedule import Schedule
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.phase_names import PHASE_NAMES
from servedeck.backends.nodes.server import Address, Server, ServerId
from servedeck.backends.operations import execution, outcomes
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.outcomes import Outcome
from servedeck.backends.operations.planning import plan_launch, plan_stop
from servedeck.backends.operations.plans import Plan
from servedeck.backends.operations.redaction import without_secrets
from servedeck.backends.operations.rollback import Rollback, reconnected
from servedeck.backends.protocol.codec import decode
from servedeck.backends.protocol.records import StoredProfile
from servedeck.profiles.errors import ServedeckError

STOP_S = 120
RESUME_ADVICE = "Run it again to resume."


class CheckFailedError(ServedeckError):
    """A check that passed when the experiment was planned fails now. Nothing was launched."""


def _launched_as(servers: list[Server]) -> dict[Address, object]:
    records = {server.address: server.record for server in servers}
    return {address: (record.name, record.argv, record.env, record.cwd) for address, record in records.items()}


def _has_no_process_yet(server: Server) -> bool:
    return server.alive and server.pid is None


class TrialServer:
    """The server under test. Each launch replaces the previous one directly, with no rollback between them."""

    def __init__(self, fleet: Fleet, planned: Schedule, say: Callable[[str], None], force: bool) -> None:
        self.fleet = fleet
        self.planned = planned
        self.say = say
        self.force = force
        self.node = fleet.node(planned.result.node)
        self.rollback = Rollback.of_plan(fleet, planned.overall, planned.experiment.sides[0].profile)
        self.originals = [] if planned.place else [one for servers in planned.overall.working_stops for one in servers]
        self.current: Server | None = planned.running
        self.side = 0
        self.returning: list[list[ServerId]] = []
        """The servers of each launch that a rollback has started."""
        self.baseline_can_launch = True
        self._returning_name = "what ran before the comparison"
        self._may_stop = {server.full_id for server in planned.overall.stops}
        self._deployment = ""
        self._starting: asyncio.Task[list[ServerId]] | None = None

    def _report_progress(self, servers: list[Server]) -> None:
        report = servers[0].report
        text = PHASE_NAMES[report.phase] if report.phase else "starting"
        bar = report.capture if report.phase == "graph_capture" else None
        self.say(f"{text}, {bar.done}/{bar.total}" if bar else text)

    def _as_trial(self, plan: Plan, draft: Draft) -> Plan:
        """Gives the plan the experiment's rollback. Its keeper makes that if the launch fails and no other follows."""
        overall = self.planned.overall
        kept = None if draft.file else decode(StoredProfile, without_secrets(draft.saved).document())
        plan = plan.with_recorded_fallbacks(overall.returning)
        launches = [launch.with_record(replace(launch.order.record, kept_profile=kept)) for launch in plan.launches]
        # Another side's own server would share the node with this one.
        nodes = {launch.spec.node for launch in plan.launches}
        others = self.fleet.find(self._may_stop - {server.full_id for server in plan.stops})
        stops = [*plan.stops, *(server for server in others if server.alive and server.node in nodes)]
        rollback = replace(overall.rollback, problems=[], is_for_trial=True)
        if nodes != set(overall.nodes):
            rollback = replace(rollback, relaunches=[])
        return replace(plan, launches=launches, stops=stops, rollback=rollback)

    async def _start(self, side: int, force: bool) -> list[ServerId]:
        draft = self.planned.draft_of(side)
        if self.current:
            draft.replaces = self.current.address
        plan = await plan_launch(self.fleet, draft)
        if any(server.alive and server.full_id not in self._may_stop for server in plan.stops):
            raise TakenOverError("Somebody else restarted the server, so the comparison was ended.", RESUME_ADVICE)
        if plan.hold_refusal and self.current and self.current.state == "ready":  # a rollback would restart it too
            raise TakenOverError(plan.hold_refusal, f"The comparison was ended. {RESUME_ADVICE}")
        plan = self._as_trial(plan, draft)
        if plan.errors and not (force or plan.refusal):
            raise CheckFailedError(" ".join(problem.message for problem in plan.errors))
        execution.require_no_errors(plan, force)
        self.side = side
        self.rollback.started = []
        self._deployment = plan.launches[0].order.record.deployment_id
        # The keeper continues even if we are interrupted, so shield the task that learns what it has started.
        self._starting = asyncio.create_task(
            execution.execute(self.fleet, plan, self.say, force, self.rollback.started)
        )
        started = await asyncio.shield(self._starting)
        self._may_stop.update(started)
        return started

    async def launch(self, side: int) -> Outcome:
        started = await self._start(side, self.force)
        outcome = await outcomes.wait_for_outcome(self.fleet, started, self._report_progress)
        self.current = outcome.lead
        if outcome.lead.state == "stopped":
            raise TakenOverError("Somebody stopped the server, so the comparison was ended.", RESUME_ADVICE)
        return outcome

    def _latest_servers(self) -> list[Server]:
        """The servers of the latest launch.

        They are found by deployment id, since a lost link may have hidden their runs.
        """
        if self._starting is None:
            return self.fleet.find([self.current.full_id]) if self.current else []
        return [server for server in self.fleet.servers() if server.record.deployment_id == self._deployment]

    @property
    def is_serving(self) -> bool:
        latest = self._latest_servers()
        return bool(latest) and Outcome(latest).ready

    def require_not_taken_over(self) -> None:
        latest = self._latest_servers()
        if not latest or any(server.stop and not server.stop.failed for server in latest):
            raise TakenOverError(
                "Somebody stopped or restarted the server, so the comparison was ended.", RESUME_ADVICE
            )

    def _is_as_before(self) -> bool:
        if not self.is_serving:
            return False
        if not self.originals:
            return self.side == 0
        return _launched_as(self.originals) == _launched_as(self._latest_servers())

    async def _wait_for_keeper(self) -> None:
        """Waits until the keeper has started its servers. It holds the lock until then, even if our link was lost."""
        if self._starting:
            with contextlib.suppress(ServedeckError):
                await self._starting
        with contextlib.suppress(ServedeckError, TimeoutError):
            await reconnected(self.node)
            await self.node.until(lambda _: not any(map(_has_no_process_yet, self._latest_servers())), STOP_S)

    async def start_going_back(self) -> None:
        """Starts what ran before, or the baseline where nothing did. A server beside the live one is stopped."""
        await self._wait_for_keeper()
        latest = self._latest_servers()
        if self._starting is None and (self.current is None or self.is_serving):
            return
        if self.planned.ends_stopped:
            await self._stop(latest)
        elif self.planned.overall.rollback.enabled and not self._is_as_before():
            self.rollback.started = [server.full_id for server in latest]
            failed = next((server for server in latest if server.state == "failed"), None)
            self.returning = await self.rollback.start(self.say, failed)
            if not self.returning and (self.rollback.problems or not self.rollback.runs):
                await self._start_baseline()

    async def _stop(self, latest: list[Server]) -> None:
        try:
            if latest:
                await execution.stop(self.fleet, await plan_stop(self.fleet, latest), self.say)
        except ServedeckError as error:
            self.rollback.problems.append(f"The trials' server could not be stopped. {error.problem}")

    async def _start_baseline(self) -> None:
        if not self.baseline_can_launch:
            return
        self.baseline_can_launch = False
        self._may_stop.update(server for servers in self.returning for server in servers)
        self._may_stop.update(server.full_id for server in self._latest_servers())
        try:
            self.returning = [await self._start(0, force=True)]
            self._returning_name = "A"
        except ServedeckError as error:
            self.rollback.problems.append(f"A could not be launched. {error.problem}")

    async def finish_going_back(self) -> None:
        """Waits for what was started. If none of it comes up, the baseline is launched."""
        restored = await outcomes.wait_for_outcomes(self.fleet, self.returning, self._report_progress)
        await self.rollback.finish_if_back(restored)
        if restored and all(outcome.failed for outcome in restored):
            await self._start_baseline()
            await outcomes.wait_for_outcomes(self.fleet, self.returning, self._report_progress)

    @property
    def running_side(self) -> int | None:
        latest = [] if self.returning else self._latest_servers()
        return self.side if latest and all(one.alive and one.state != "failed" for one in latest) else None

    def _still_stopped(self) -> list[str]:
        """The servers that ran before the experiment, and whose port or profile nothing has taken since."""
        alive = [server for server in self.fleet.servers() if server.alive]
        addresses = {server.address for server in alive}
        names = {(one.node, one.name) for one in alive if one.name}
        down = [one for one in self.originals if one.address not in addresses and (one.node, one.name) not in names]
        return list(dict.fromkeys(server.label for server in down))

    def what_runs_now(self, side_name: str) -> str:
        if self.node.error:
            return f"{self.node.name} is out of reach, so what runs there is not known."
        if self.planned.place and self.running_side is None:
            return "The trials' server is stopped. The live one was not touched."
        if self.planned.ends_stopped and self.running_side is None:
            return " ".join(["It was not running before, so it is stopped again.", *self.rollback.problems])
        back = [Outcome(servers).lead for ids in self.returning if (servers := self.fleet.find(ids))]
        states = ", and ".join(f"{server.label} is {server.state}" for server in back)
        sentences = [f"Rolled back to {self._returning_name}: {states}."] if back else []
        if self.running_side is not None:
            server = Outcome(self._latest_servers()).lead
            sentences.append(f"{side_name} is left running: {server.label} is {server.state}.")
            sentences += [f"{label} stays stopped." for label in self._still_stopped()]
        elif self._starting is None and not back:
            sentences.append("Nothing was restarted.")
        elif not back:
            sentences.append("Neither side is running.")
        return " ".join([*sentences, *self.rollback.problems])
