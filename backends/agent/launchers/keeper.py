"""The detached keeper: carries a confirmed change through, rolls it back if it fails, and records its runs.

It imports all of its modules at its start, so that an upgrade of servedeck cannot reach it half way.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
import time
from dataclasses import replace
from typing import Callable

from servedeck.backends.agent.background import in_background, wait_until
from servedeck.backends.agent.boot import Bundle
from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.launchers import preparing
from servedeck.backends.agent.launchers.handover import Job, KeeperMessage
from servedeck.backends.agent.launchers.reserve import DiskReserve
from servedeck.backends.agent.launchers.rolling_back import Rollback, TakenOverError
from servedeck.backends.agent.launchers.rollout import FAILURES, Orders, Rollout, RolloutState
from servedeck.backends.agent.monitoring.watch_keeper import WatchJob, WatchKeeper
from servedeck.backends.agent.servers import holding
from servedeck.backends.agent.servers.tracker import Servers
from servedeck.backends.agent.store import activity, locks, run_secrets
from servedeck.backends.agent.store.records import Records
from servedeck.backends.engines.reading.registry import meter_for, reader_for
from servedeck.backends.protocol import masking, wire
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.limits import LAST_WRITE_S
from servedeck.backends.protocol.operations.launching import ChangeResult, ChangeServers, LaunchOrder, Relaunch, Step
from servedeck.backends.protocol.readings import run_of
from servedeck.backends.protocol.records import Restart, RestartStage

LOADED_ON_DEMAND = (
    "servedeck.backends.agent.launchers.finding.owners",
    "servedeck.backends.agent.servers.owner_link",
    "servedeck.backends.agent.servers.retries",
)
GUARD_PERIOD_S = 0.25
NEXT_TRIAL_S = 30
"""How long to wait for the next trial. Planning it takes seconds, so after this the console must be gone."""


def _tell(message: KeeperMessage) -> None:
    with contextlib.suppress(OSError):  # the agent that asked may be gone, which changes nothing
        os.write(1, wire.to_line(message))


def _possible_launches(change: ChangeServers) -> list[LaunchOrder]:
    """The plan's own launches, and those that its rollback would make."""
    return [*change.launches, *(order for relaunch in change.rollback for order in relaunch.launches)]


class Keeper:
    """Carries out one confirmed plan. Its progress is stored in the status of the plan's first run."""

    def __init__(self, job: Job) -> None:
        self.change = change = job.change
        self.records = Records(job.settings.state_dir)
        # Only an agent adopts servers, and finishes the records of runs that have no keeper.
        self.servers = Servers(job.settings.engines, self.records, Gpus(on_demand=True), readonly=True)
        self.servers.followed = {run for run in (run_of(order.server) for order in change.stops) if run}
        orders = Orders(
            change.summary,
            change.stops,
            change.launches,
            change.drain_s,
            [change.locked_profile],
            change.may_return,
            change.next,
        )
        self.settings = job.settings
        self._restored: list[Rollout] = []
        self.reserve = DiskReserve(self.records)
        self.rollout = Rollout(self.servers, job.settings.user, orders, self._tell_step)

    def run(self) -> None:
        in_background(self.servers.gpus.keep_sampling)
        if self.change.rollback:
            self.reserve.take()
        try:
            self._stop_and_start()
            progress = self._guard()
            if progress == "failed" and self.change.rollback and not self._is_followed_by_a_trial():
                self._roll_back()
            elif progress == "ready" and not self.change.is_trial:
                self.reserve.release()
                self._forget_way_back()
        except AgentError as error:
            _tell(KeeperMessage(refusal=masking.mask_text(str(error)), refusal_kind=error.kind))
        self.reserve.release()
        self._enter("done")
        self.servers.close()

    def follow_restarts(self) -> None:
        """If a server's owner restarts it after a crash, goes on recording and alerting for the new run."""
        threads = []
        recorders = [recorder for rollout in [self.rollout, *self._restored] for recorder in rollout.recorders]
        for recorder in recorders:
            ended = self.servers.track(recorder.run) if recorder.status.instance and recorder.status.ready_at else None
            if ended:
                ended.observe(None)
                order = recorder.prepared.order
                watch = WatchKeeper(
                    WatchJob(self.settings, recorder.run, order.ready, order.metering), self.servers.gpus
                )
                threads.append(in_background(watch.follow_successors, ended))
        for thread in threads:
            thread.join()

    def finish_records(self) -> None:
        """Waits until the records are on the disk. While the disk is full, they exist only in this process."""
        wait_until(self.records.catch_up, LAST_WRITE_S, pause_s=1)

    def _tell_step(self, text: str, paused: bool = False) -> None:
        _tell(KeeperMessage(Step(text, next(iter(self.rollout.runs), None), paused)))

    def _update_restart(self, change: Callable[[Restart], Restart]) -> None:
        """Changes the plan's progress in its first run's status. A plan that only stops has no run."""
        if self.rollout.recorders:
            first = self.rollout.recorders[0]
            first.update(lambda status: replace(status, restart=change(status.restart) if status.restart else None))

    def _enter(self, stage: RestartStage) -> None:
        self._update_restart(
            lambda restart: replace(restart, stage=stage, runs=self.rollout.runs, error=self.rollout.error)
        )

    def _stop_and_start(self) -> None:
        rollout = self.rollout
        self.servers.refresh()
        held = rollout.acquire_locks()
        try:
            stopped_ports = rollout.stopped_ports
            if not self.change.is_rollback:
                holding.require_not_held(
                    self.servers, [*stopped_ports, *rollout.new_ports], rollout.user, self.change.node
                )
                holding.end_abandoned(self.servers, rollout.new_ports, rollout.user)
            rollout.prepare(
                Restart("starting", [], rolls_back=bool(self.change.rollback), is_trial=self.change.is_trial)
            )
            self._enter("starting")
            try:
                rollout.stop()
                if self.change.stops_for_good:
                    holding.end_own(stopped_ports, rollout.user)
                if self.change.pause:
                    for port in stopped_ports:
                        activity.log(self.records, rollout.user, f"stopped the server on port {port} for a probe")
                    self._tell_step("stopped; it starts again after the probe", paused=True)
                    sys.stdin.buffer.read()  # until the agent closes it, or dies
                rollout.start()
            except FAILURES as error:
                rollout.give_up(error)
        finally:
            locks.release(held)
        if rollout.waiting:
            self._tell_step("waiting for prefill and decode before starting the router")
        self._enter("guarding" if self._has_more_to_do() else "done")
        _tell(KeeperMessage(result=ChangeResult(rollout.runs, rollout.error)))

    def _has_more_to_do(self) -> bool:
        return bool(self.change.rollback or self.rollout.waiting)

    def _guard(self) -> RolloutState | None:
        """Waits until the launch is ready, has failed or was taken over. There is no time limit on purpose."""
        while self._has_more_to_do():
            progress = self.rollout.advance()
            self._enter("guarding")
            if progress != "starting":
                return progress
            time.sleep(GUARD_PERIOD_S)
        return None

    def _is_followed_by_a_trial(self) -> bool:
        """Waits to see whether another launch takes a failed trial's place.

        That can be the next trial, or the relaunch that ends the experiment.
        """
        ports = {order.record.port for order in _possible_launches(self.change)}
        way_back = self.change.launches[0].record.falls_back_to
        deadline = time.monotonic() + NEXT_TRIAL_S
        while self.change.is_trial and time.monotonic() < deadline:
            later = [self.records.launch(run) for run in self.records.numbers() if run > max(self.rollout.runs)]
            if any(record and (record.port in ports or record.falls_back_to == way_back) for record in later):
                return True
            time.sleep(GUARD_PERIOD_S)
        return False

    def _roll_back(self) -> None:
        self._enter("rolling_back")
        rollback = Rollback(self.rollout, self.change, self._note_rollback_step)
        self.reserve.release()
        self.reserve.wait_for_room()
        all_are_back = True
        for relaunch in self.change.rollback:
            try:
                rollout = rollback.bring_back(relaunch)
            except TakenOverError:
                all_are_back = False
                break
            except FAILURES as error:  # one that cannot be started does not stop the rest
                self._note_problem(relaunch, str(error))
                all_are_back = False
                continue
            if rollout:
                self._restored.append(rollout)
                self._note_restored()
        self._enter("restoring")
        if self._wait_until_restored() and self._restored and all_are_back:
            self._forget_way_back()

    def _wait_until_restored(self) -> bool:
        while True:
            if any(rollout.waiting for rollout in self._restored):  # a router has yet to get its record
                self.reserve.wait_for_room()
            progress = [rollout.advance() for rollout in self._restored]
            self._note_restored()
            if "starting" not in progress:
                return set(progress) <= {"ready"}
            time.sleep(GUARD_PERIOD_S)

    def _note_rollback_step(self, text: str) -> None:
        self._update_restart(lambda restart: replace(restart, rollback_steps=[*restart.rollback_steps, text]))

    def _note_restored(self) -> None:
        self._update_restart(lambda restart: replace(restart, restored=[rollout.runs for rollout in self._restored]))

    def _note_problem(self, relaunch: Relaunch, reason: str) -> None:
        run = relaunch.runs[0]
        reason = masking.mask_text(reason, run_secrets.load(self.records, run).masks)
        problem = f"Run {run} on {self.change.node} could not be brought back. {reason}"
        self._update_restart(lambda restart: replace(restart, problems=[*restart.problems, problem]))

    def _forget_way_back(self) -> None:
        for relaunch in self.change.rollback:
            for run in relaunch.runs:
                preparing.forget_way_back(self.records, run)


def main(bundle: Bundle, line: bytes) -> None:
    job = wire.from_line(Job, line)
    assert job
    if os.fork():  # leave the agent's process tree
        os._exit(0)
    for order in _possible_launches(job.change):
        reader_for(order.record.engine)
        meter_for(order.metering)
    for module in LOADED_ON_DEMAND:
        importlib.import_module(module)
    keeper = Keeper(job)
    try:
        keeper.run()
    finally:
        # Python starts no thread once the main one has ended, and the recorders still need to.
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join()
        keeper.finish_records()
    keeper.follow_restarts()
