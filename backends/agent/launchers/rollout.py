"""Stops some servers and starts one deployment in their place. A plan is one rollout, and so is each relaunch."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from typing import Callable, Literal

from servedeck.backends.agent.launchers import preparing
from servedeck.backends.agent.launchers.recorder import Recorder
from servedeck.backends.agent.launchers.stopping import Stop, StopTarget
from servedeck.backends.agent.monitoring import keeper_link
from servedeck.backends.agent.processes import ownership
from servedeck.backends.agent.servers import holding
from servedeck.backends.agent.servers.tracker import Servers
from servedeck.backends.agent.store import activity, locks, parts
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.masking import Mask
from servedeck.backends.protocol.operations.launching import LaunchOrder, StopOrder
from servedeck.backends.protocol.readings import ServerReading, server_id
from servedeck.backends.protocol.records import Restart, RunRecord, StopRecord

RolloutState = Literal["starting", "ready", "failed", "taken_over"]
"""`taken_over` is a launch that somebody has stopped or replaced."""
LAST_POLL_S = 2
FAILURES = (AgentError, OSError, ValueError)


@dataclass(frozen=True)
class Orders:
    """What one rollout is to do."""

    summary: str
    stops: list[StopOrder]
    launches: list[LaunchOrder]
    drain_s: float
    locked_profiles: list[str] = field(default_factory=list)
    may_return: bool = False
    next: RunRecord | None = None


def _was_stopped_by_another(reading: ServerReading) -> bool:
    if reading.stop is None:
        return reading.report.state == "stopped"
    return reading.stop.keeper != ownership.own_id() and (reading.stop.done or reading.report.state == "stopped")


class Rollout:
    """Call `prepare`, `stop` and `start` under the locks, then `advance` until it is no longer starting."""

    def __init__(self, servers: Servers, user: str, orders: Orders, tell: Callable[[str], None]) -> None:
        self.servers = servers
        self.records = servers.records
        self.user = user
        self.orders = orders
        self.recorders: list[Recorder] = []
        self.error: str | None = None
        self._tell = tell
        self._targets: list[StopTarget] = []
        self._has_stopped = False
        self._is_logged = False
        peers = [order for order in orders.launches if not order.waits_for_peers]
        self._first = peers or orders.launches
        self.waiting = [order for order in orders.launches if order not in self._first]

    @property
    def runs(self) -> list[int]:
        return [recorder.run for recorder in self.recorders]

    @property
    def stopped_ports(self) -> list[int]:
        stopped = [self.servers.current.get(order.server) for order in self.orders.stops]
        return [server.port for server in stopped if server]

    @property
    def new_ports(self) -> list[int]:
        return [order.record.port for order in self.orders.launches]

    def acquire_locks(self) -> list[int]:
        ports = [*self.stopped_ports, *self.new_ports]
        names = [f"Port {port}" for port in ports] + [f"Profile {name}" for name in self.orders.locked_profiles if name]
        return locks.acquire(names, f"{self.user} (in progress: {self.orders.summary})")

    def prepare(self, restart: Restart | None = None) -> None:
        """Raises where the change cannot be made. `restart` goes into the first run's status."""
        self.servers.refresh()
        self._targets = [preparing.stop_target(self.servers, order, self.orders.drain_s) for order in self.orders.stops]
        for target in self._targets:
            preparing.keep_way_back(target.server, self.orders.may_return)
        for order in self.orders.launches:
            preparing.require_place_is_free(self.servers, order, self._targets)
            preparing.resolve(self.records, order)
        try:
            for order in self._first:
                self._create_run(order, None if self.recorders else restart)
        except AgentError as error:
            self.give_up(error)
            raise AgentError(f"{error} Nothing was stopped.", error.kind) from None
        holding.carry_over(self.stopped_ports, self.new_ports, self.user)

    def _log_outcome(self, text: str) -> None:
        """Writes the rollout's one entry in the activity log. Later calls do nothing."""
        if not self._is_logged:
            self._is_logged = True
            activity.log(self.records, self.user, text)

    def _create_run(self, order: LaunchOrder, restart: Restart | None) -> Recorder:
        engine = self.servers.engines[order.record.engine]
        prepared = preparing.create_run(self.records, order, engine, self.user, restart)
        recorder = Recorder(prepared, self.records, engine, self.servers.gpus)
        self.recorders.append(recorder)
        self.servers.followed.add(recorder.run)
        return recorder

    def _masked(self, text: str) -> str:
        masks: list[Mask] = [mask for recorder in self.recorders for mask in recorder.secrets.masks]
        masks += [mask for target in self._targets for mask in target.server.masks]
        return masking.mask_text(text, masks)

    def _unstarted(self) -> list[Recorder]:
        return [recorder for recorder in self.recorders if not (recorder.status.launched or recorder.status.ended)]

    def step(self, text: str) -> None:
        text = self._masked(text)
        for recorder in self._unstarted():
            recorder.add_step(text)
        self._tell(text)

    def give_up(self, error: Exception) -> None:
        """The runs that have not been started will not be."""
        self.error = self._masked(str(error))
        self.waiting = []
        for recorder in self._unstarted():
            recorder.give_up(self.error)
        if self._has_stopped:
            self._log_outcome(
                f"stopped the server on port {self._targets[0].server.port}, but could not start the new one"
            )

    def stop(self) -> None:
        freed_ports = {target.server.port for target in self._targets}
        for recorder in self.recorders:
            if recorder.port not in freed_ports:
                recorder.require_port()
        for recorder in self.recorders:
            recorder.fetch(self.step)
        for target in self._targets:
            self._stop_one(target)
            self._has_stopped = True
        if not self.orders.launches:
            self._log_outcome(self.orders.summary)

    def _stop_one(self, target: StopTarget) -> None:
        report = target.server.reading().report
        failure = report.failure if report.state == "failed" else None
        stop = StopRecord(
            self.user,
            ownership.own_id(),
            time.time(),
            was=report.state,
            cause=failure.cause if failure else None,
            summary=failure.summary if failure else "",
            next=self.orders.next,
        )
        earlier = target.server.observed.stop
        if earlier and earlier.was == "failed":  # a second stop must not make a failure look asked for
            stop = replace(stop, was="failed", cause=earlier.cause, summary=earlier.summary)
        self._record_stop(target, stop)
        keeper_link.ask(self.records, target.server.run, "write_history", LAST_POLL_S)  # its counts end with it
        try:
            Stop(target, self.servers.gpus, self.step, is_replaced=bool(self.orders.launches or self.orders.next)).run()
        except (AgentError, OSError) as error:
            reason = self._masked(str(error))
            self._record_stop(target, replace(stop, failed=True, error=reason))
            self._log_outcome(f"could not stop the server on port {target.server.port}")
            raise AgentError(f"The stop failed. {reason}") from None
        self._record_stop(target, replace(stop, done=True))

    def _record_stop(self, target: StopTarget, stop: StopRecord) -> None:
        if target.server.run:
            self.records.write_eventually(target.server.run, parts.STOP, stop)

    def start(self) -> None:
        for recorder in self._unstarted():
            text = f"started run {recorder.run}, {recorder.start()}"
            recorder.add_step(text)
            self._tell(text)
        self._log_outcome(self.orders.summary)

    def readings(self) -> list[ServerReading]:
        servers = self.servers.refresh()
        return [servers[server_id(run)].reading() for run in self.runs]

    def progress(self) -> RolloutState:
        readings = self.readings()
        if any(map(_was_stopped_by_another, readings)):
            return "taken_over"
        if self.error or any(reading.report.state == "failed" and reading.settled for reading in readings):
            return "failed"
        return "ready" if all(reading.report.state == "ready" for reading in readings) else "starting"

    def advance(self) -> RolloutState:
        """Starts a router once its peers are ready."""
        progress = self.progress()
        if progress != "ready" or not self.waiting:
            return progress
        try:
            held = self.acquire_locks()
        except AgentError:  # another operator is changing it, and we shall see how
            return "starting"
        try:
            if self.progress() == "ready":
                self._start_waiting()
        except FAILURES as error:
            self.give_up(error)
        finally:
            locks.release(held)
        return "starting"

    def _start_waiting(self) -> None:
        for order in self.waiting:
            preparing.require_place_is_free(self.servers, order, [])
            self._create_run(order, None)
        self.waiting = []
        self.start()
