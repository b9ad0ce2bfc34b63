"""Brings back what a restart stopped, once its launch has failed."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Callable

from servedeck.backends.agent.launchers.rollout import FAILURES, Orders, Rollout
from servedeck.backends.agent.servers.server import TrackedServer
from servedeck.backends.agent.store import locks
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.operations.launching import ChangeServers, Relaunch, StopOrder
from servedeck.backends.protocol.readings import blame_order, server_id
from servedeck.backends.protocol.records import RunId

LOCK_S = 900
"""How long to wait for the locks. It is longer than another operator's slowest stop."""
LAST_ERRORS_S = 3


class TakenOverError(Exception):
    """Another operator has stopped or replaced the failed launch, so the keeper must not roll it back."""


def blamed_run(failed: Rollout) -> int:
    """The run that caused a rollout to fail.

    It waits briefly first, since a peer's error can be logged before the error that caused it.
    """
    deadline = time.monotonic() + LAST_ERRORS_S
    readings = failed.readings()
    while any(reading.alive for reading in readings) and time.monotonic() < deadline:
        time.sleep(0.1)
        readings = failed.readings()
    failures = [reading for reading in readings if reading.report.state == "failed"] or readings
    blamed = min(failures, key=lambda reading: blame_order(reading.report, reading.alive))
    assert blamed.record.run
    return blamed.record.run


class Rollback:
    """Starts earlier launches again, in a failed rollout's place."""

    def __init__(self, failed: Rollout, change: ChangeServers, tell: Callable[[str], None]) -> None:
        self.failed = failed
        self.change = change
        self.servers = failed.servers
        self.tell = tell
        self.reason = RunId(change.node, blamed_run(failed))

    def bring_back(self, relaunch: Relaunch) -> Rollout | None:
        """Starts one earlier launch again. Returns None if the restart never got as far as stopping it."""
        self.servers.followed.update(relaunch.runs)
        rollout, held = self._locked_rollout(relaunch)
        try:
            if self.failed.progress() == "taken_over":
                raise TakenOverError
            if self._is_still_running(relaunch):
                return None
            rollout.orders = self._orders(relaunch)  # as things stand now that nobody else can change them
            rollout.prepare()
            self.tell(f"rolling back to run {relaunch.runs[0]}")
            try:
                rollout.stop()
                rollout.start()
            except FAILURES as error:
                rollout.give_up(error)
            return rollout
        finally:
            locks.release(held)

    def _tracked(self, runs: list[int]) -> list[TrackedServer]:
        servers = self.servers.refresh()
        return [servers[server_id(run)] for run in runs if server_id(run) in servers]

    def _is_still_running(self, relaunch: Relaunch) -> bool:
        old = self._tracked(relaunch.runs)
        running = [server for server in old if server.alive and server.reading().report.state != "stopping"]
        return len(running) >= len(relaunch.launches)

    def _orders(self, relaunch: Relaunch) -> Orders:
        planned = {order.server: order for order in self.change.stops}
        leaving = [server for server in self._tracked([*reversed(self.failed.runs), *relaunch.runs]) if server.present]
        stops = [planned.get(server.id) or StopOrder(server.id, was_alive=True) for server in leaving]
        launches = [
            replace(order, record=replace(order.record, rollback_of=self.reason)) for order in relaunch.launches
        ]
        profiles = [self.change.locked_profile, launches[0].record.name]
        return Orders(relaunch.summary, stops, launches, self.change.drain_s, profiles)

    def _locked_rollout(self, relaunch: Relaunch) -> tuple[Rollout, list[int]]:
        deadline = time.monotonic() + LOCK_S
        while True:
            rollout = Rollout(self.servers, self.failed.user, self._orders(relaunch), self.tell)
            try:
                return rollout, rollout.acquire_locks()
            except AgentError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.25)
