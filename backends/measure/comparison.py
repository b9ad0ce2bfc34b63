"""Carries out a confirmed comparison, and leaves a working server behind however it ends."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace

from servedeck.backends.measure import ab, storing
from servedeck.backends.measure.bench import BenchProgress, benchmark
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Address, Server, ServerId
from servedeck.backends.operations import execution, outcomes
from servedeck.backends.operations.outcomes import Outcome
from servedeck.backends.operations.planning import plan_launch
from servedeck.backends.operations.rollback import Rollback, reconnected
from servedeck.backends.protocol.records import RunId
from servedeck.backends.protocol.results import AbResult, FailedLaunch, Level, MeasuredLaunch, Metric
from servedeck.profiles.errors import ServedeckError, UnreachableError

Progress = Callable[[BenchProgress], None]
STOP_S = 120


class TakenOverError(ServedeckError):
    """Somebody else has restarted or held the server, so it is no longer ours to restore."""


async def _to_its_end(task: asyncio.Task[None]) -> None:
    """A second Ctrl-C must not cost the rollback."""
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.shield(task)


def _value_of(level: Level, metric: Metric) -> float | None:
    match metric:
        case "decode_tok_s":
            return level.decode_tok_s
        case "total_tok_s":
            return level.total_tok_s
        case "ttft_ms":
            return level.ttft_ms.p50


def _launched_as(servers: list[Server]) -> dict[Address, object]:
    records = {server.address: server.record for server in servers}
    return {address: (record.name, record.argv, record.env, record.cwd) for address, record in records.items()}


class Comparison:
    """One comparison in progress, with what it must start again if it ends badly."""

    def __init__(self, fleet: Fleet, planned: ab.Schedule, progress: Progress, force: bool = False) -> None:
        self.fleet = fleet
        self.planned = planned
        self.result = planned.result
        self.progress = progress
        self.force = force
        self.node = fleet.node(planned.plans[0].launches[0].spec.node)
        self.way_back = planned.plans[0].way_back
        self.rollback = Rollback.of_plans(fleet, planned.plans, planned.experiment.sides[0].profile)
        self.originals = [server for plan in planned.plans for servers in plan.working_stops for server in servers]
        self.confirmed = {server.full_id for plan in planned.plans for server in plan.stops}
        self.current: Server | None = planned.experiment.running
        self.current_side = 0
        self.last_of_a: Server | None = None
        self.returning: list[list[ServerId]] = []
        """What a rollback has started."""
        self._deployment = ""
        self._heading = ""
        self._starting: asyncio.Task[list[ServerId]] | None = None

    def _say(self, text: str) -> None:
        done = len(self.result.launches)
        self.progress(BenchProgress(f"{self._heading}: {text}", done, len(self.planned.experiment.order)))

    def _watch(self, servers: list[Server]) -> None:
        self._say(servers[0].report.phase or "starting")

    def _side_name(self, side: int) -> str:
        if side == 0:
            return "A"
        return f"value {side}" if len(self.planned.experiment.sides) > 2 else "B"

    async def _launch(self, side: int) -> Outcome:
        draft = self.planned.experiment.sides[side].copy()
        draft.replaces = self.current.address if self.current else draft.replaces
        plan = await plan_launch(self.fleet, draft)
        if any(server.alive and server.full_id not in self.confirmed for server in plan.stops):
            raise TakenOverError(
                "Somebody else restarted the server, so the comparison was ended.", "Run it again to resume."
            )
        if plan.hold_refusal and self.current and self.current.state == "ready":  # a rollback would restart it too
            raise TakenOverError(plan.hold_refusal, "The comparison was ended. Run it again to resume.")
        # The other side's own server would share the node with this one.
        nodes = {launch.spec.node for launch in plan.launches}
        stopped = {server.full_id for server in plan.stops}
        others = self.fleet.find(self.confirmed - stopped)
        stops = [*plan.stops, *(server for server in others if server.alive and server.node in nodes)]
        plan = replace(plan, stops=stops, way_back=self.way_back)
        execution.require_no_errors(plan, self.force)
        self.current_side = side
        self.rollback.started = []
        self._deployment = plan.launches[0].order.record.deployment_id
        # A keeper goes on whatever becomes of us, so an interruption waits to learn what it has started.
        self._starting = asyncio.create_task(
            execution.execute(self.fleet, plan, self._say, self.force, self.rollback.started)
        )
        started = await asyncio.shield(self._starting)
        self.confirmed.update(started)
        outcome = await outcomes.wait_for_outcome(self.fleet, started, self._watch)
        self.current = outcome.lead
        if side == 0 and outcome.ready:
            self.last_of_a = outcome.lead
        return outcome

    def _add_launch(self, launch: MeasuredLaunch | FailedLaunch, notes: tuple[str, ...]) -> None:
        all_notes = dict.fromkeys((*(self.result.notes or ()), *notes))
        self.result = replace(self.result, launches=(*self.result.launches, launch), notes=tuple(all_notes))

    async def _store(self, activity: str = "") -> None:
        self.result = await storing.store(self.node, self.result, activity)

    async def _measure(self, side: int, server: Server) -> None:
        experiment = self.planned.experiment
        measured = await benchmark(
            self.fleet, server, experiment.workload, lambda step: self._say(f"{step.text}, {step.done}/{step.total}")
        )
        levels = measured.levels
        judged = next((level for level in levels if level.concurrency == experiment.concurrency), levels[-1])
        launch = MeasuredLaunch(
            side=side,
            run=server.run,
            value=_value_of(judged, experiment.metric),
            accept_length=judged.accept_length,
            errors=sum(level.errors for level in levels),
            suspect=sum(level.suspect for level in levels),
        )
        self._add_launch(launch, measured.notes)
        await self._store()

    async def _run_schedule(self) -> None:
        experiment = self.planned.experiment
        is_sweep = len(experiment.sides) > 2
        for position, side in enumerate(self.planned.remaining, len(self.result.launches)):
            name = self._side_name(side)
            self._heading = f"launch {position + 1} of {len(experiment.order)} ({name})"
            running = experiment.running if position == 0 else None
            outcome = Outcome([running]) if running else await self._launch(side)
            if outcome.ready:
                await self._measure(side, outcome.lead)
                continue
            if outcome.lead.state == "stopped":
                raise TakenOverError(
                    "Somebody stopped the server, so the comparison was ended.", "Run it again to resume."
                )
            failure = outcome.lead.report.failure
            problem = f"{name} failed to launch: {failure.summary if failure else ''}"
            if not (is_sweep and side):
                self.result = replace(self.result, failure=problem)
                break
            self._add_launch(FailedLaunch(side, outcome.lead.run, value=None, errors=0, suspect=0), (problem,))
        self.result = replace(ab.with_verdict(self.result), finished=True, updated=self.node.now())
        label = experiment.labels(execution.public_change)[-1]
        await self._store(f"compared {label}: {self.result.verdict}"[:160])

    async def _run_all(self) -> None:
        """A sweep's winner is then compared with the baseline on fresh launches."""
        await self._run_schedule()
        sweep = self.result
        experiment = self.planned.experiment
        if len(experiment.sides) == 2 or sweep.verdict == "invalid" or sweep.best is None:
            return
        final = replace(experiment, sides=[experiment.sides[0], experiment.sides[sweep.best]], running=None)
        self.planned = await ab.schedule(self.fleet, final)
        self.result = self.planned.result
        await self._run_schedule()
        self.result = replace(self.result, sweep=sweep)

    def _ours(self) -> list[Server]:
        """The servers of the latest launch, whose start a lost link may have kept from us."""
        if self._starting is None:
            return self.fleet.find([self.current.full_id] if self.current else [])
        return [server for server in self.fleet.servers() if server.record.deployment_id == self._deployment]

    def _is_mid_restart(self) -> bool:
        """Whether a keeper still holds the lock, having lost the agent that reported its steps."""
        return any(server.alive and server.pid is None for server in self._ours())

    def _is_as_before(self, ours: list[Server]) -> bool:
        if not ours or any(server.state != "ready" for server in ours):
            return False
        if not self.originals:
            return self.current_side == 0
        return _launched_as(self.originals) == _launched_as(ours)

    async def _roll_back(self) -> None:
        """Start what ran before the comparison, or side A where nothing did."""
        if self._starting:
            with contextlib.suppress(ServedeckError):
                await self._starting
        with contextlib.suppress(ServedeckError, TimeoutError):
            await reconnected(self.node)
            await self.node.until(lambda _: not self._is_mid_restart(), STOP_S)
        ours = self._ours()
        if not self.way_back.enabled or self._starting is None or self._is_as_before(ours):
            return
        self._heading = "rolling back"
        if not self.originals and self.last_of_a and self.last_of_a.run:
            self.rollback.runs = [RunId(self.last_of_a.node, self.last_of_a.run)]
        self.rollback.started = [server.full_id for server in ours]
        failed = next((server for server in ours if server.state == "failed"), None)
        self.returning = await self.rollback.start(self._say, failed)

    async def follow_rollback(self) -> None:
        await self.rollback.finish_if_back(await outcomes.wait_for_outcomes(self.fleet, self.returning, self._watch))

    @property
    def running_side(self) -> int | None:
        ours = [] if self.returning else self._ours()
        return self.current_side if ours and all(s.alive and s.state != "failed" for s in ours) else None

    def _left_down(self) -> list[str]:
        """The servers that ran before, where nothing has taken their port or their profile."""
        alive = [server for server in self.fleet.servers() if server.alive]
        addresses = {server.address for server in alive}
        names = {(s.node, s.name) for s in alive if s.name}
        down = [s for s in self.originals if s.address not in addresses and (s.node, s.name) not in names]
        return list(dict.fromkeys(server.label for server in down))

    @property
    def closing_words(self) -> str:
        """What runs now."""
        if self.node.error:
            return f"{self.node.name} is out of reach, so what runs there is not known."
        back = [Outcome(servers).lead for ids in self.returning if (servers := self.fleet.find(ids))]
        what = "what ran before the comparison" if self.originals else "A"
        states = ", and ".join(f"{server.label} is {server.state}" for server in back)
        sentences = [f"Rolled back to {what}: {states}."] if back else []
        if self.running_side is not None:
            server = Outcome(self._ours()).lead
            sentences.append(f"{self._side_name(self.running_side)} is left running: {server.label} is {server.state}.")
            sentences += [f"{label} stays stopped." for label in self._left_down()]
        elif self._starting is None:
            sentences.append("Nothing was restarted.")
        elif not back:
            sentences.append("Neither side is running.")
        return " ".join([*sentences, *self.rollback.problems])

    async def run(self) -> AbResult:
        """If this raises or is cancelled, the rollback has been started, and `closing_words` says how things stand."""
        for plan in self.planned.plans:
            execution.require_no_errors(plan, self.force)
        try:
            with contextlib.ExitStack() as announced:
                for node, port in [address for plan in self.planned.plans for address in plan.addresses]:
                    announced.enter_context(self.fleet.node(node).measuring("a comparison", port))
                await self._run_all()
        except TakenOverError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            await _to_its_end(asyncio.create_task(self._roll_back()))
            if isinstance(error, UnreachableError):
                raise UnreachableError(error.problem, "Run the same comparison again to resume it.") from None
            raise
        if self.result.verdict == "invalid":
            await self._roll_back()
            await self.follow_rollback()
        elif not self.planned.experiment.running:  # after a quick comparison, one key goes back
            await self.rollback.finish()
        self.result = replace(self.result, running_side=self.running_side, left_running=self.closing_words)
        await self._store()
        return self.result
