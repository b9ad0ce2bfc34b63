"""What a keeper does for a run besides launching it: it records its traffic, and raises its alerts."""

from __future__ import annotations

import contextlib
import threading
import time
from dataclasses import replace

from servedeck.backends.agent.background import wait_until
from servedeck.backends.agent.boot import return_memory
from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.monitoring import keeper_link
from servedeck.backends.agent.monitoring.alarms import Alarms
from servedeck.backends.agent.monitoring.alert_command import alerting_of
from servedeck.backends.agent.monitoring.alerter import Alerter
from servedeck.backends.agent.monitoring.instruments import NodeInstruments
from servedeck.backends.agent.monitoring.keeper_link import Errand
from servedeck.backends.agent.monitoring.monitor import Monitor
from servedeck.backends.agent.monitoring.own_request import wait_until_counted
from servedeck.backends.agent.processes import ownership, procs
from servedeck.backends.agent.servers.judge import Verdict
from servedeck.backends.agent.servers.server import TrackedServer
from servedeck.backends.agent.store import parts
from servedeck.backends.agent.store.parts import RecordingKeeper
from servedeck.backends.agent.store.period_files import PeriodWriter
from servedeck.backends.engines.reading.causes import CAUSES
from servedeck.backends.engines.reading.registry import meter_for
from servedeck.backends.protocol.alerts import ServerEvent
from servedeck.backends.protocol.engines import Metering
from servedeck.backends.protocol.limits import LAST_WRITE_S
from servedeck.backends.protocol.traffic import Serving

JUDGE_S = 9.5
THOROUGH_S = 60
"""How often all processes are scanned and the log is judged, while nothing looks wrong."""
GPUS_FRESH_S = 15
FRESH_S = 0.2
"""Figures younger than this are reused for a second console."""


class Recording:
    """Call `step` every few seconds, `begin` once the server is ready, and `finish` at the end."""

    def __init__(self, server: TrackedServer, gpus: Gpus, metering: Metering, is_watch: bool = False) -> None:
        assert server.run
        self.server = server
        self.run = server.run
        self.records = server.data.records
        self.keeper = RecordingKeeper(ownership.own_id(), procs.boot_id(), is_watch)
        self._metering = metering
        self._gpus = gpus
        self._instruments = NodeInstruments(server, gpus)
        self._alerter = Alerter(self.records, self.run, server.record)
        self._alarms = Alarms()
        self._history = PeriodWriter(self.records, self.run)
        self._monitor: Monitor | None = None
        self._listener: keeper_link.Listener | None = None
        self._benchmarks: set[int] = set()
        """The pids of the agents that are running a benchmark."""
        self._has_failed = False
        self._is_finished = False
        self._judged_at = 0.0
        self._thorough_at = 0.0
        self._looked_at = 0.0
        self._lock = threading.RLock()

    @property
    def has_begun(self) -> bool:
        return self._monitor is not None

    def begin(self) -> None:
        """Whatever the server has counted by now, such as our own test request, is no part of its history."""
        with self._lock:
            if self._is_finished:
                return
            self.server.observe(procs.table())
            if not self.keeper.is_watch:
                # The monitor must read the log from its start too, so this has instruments of its own.
                with contextlib.closing(NodeInstruments(self.server, self._gpus)) as instruments:
                    wait_until_counted(meter_for(self._metering), instruments)
            limits = alerting_of(self.records, self.run).limits
            self._monitor = Monitor(self._instruments, self._metering, limits, on_period=self._history.add)
            self._looked_at = time.monotonic()
            with contextlib.suppress(OSError):  # agents then poll for themselves
                self._listener = keeper_link.Listener(self.records, self.run, self.keeper, self._answer)
            if not self.keeper.is_watch:
                self.records.write_eventually(self.run, parts.OWN_TRAFFIC, self._monitor.meter.counts)
                self.records.write_eventually(self.run, parts.RECORDING, self.keeper)
            self._alerter.clear_earlier_runs()
            return_memory()

    def step(self) -> None:
        with self._lock, contextlib.suppress(Exception):  # one odd process or answer must not end the recording
            if self._is_finished:
                return
            status = self.server.status
            # A launch's own keeper hears of the end at once, and calls `finish`.
            is_gone = self.keeper.is_watch and not procs.is_running(status.pid, status.start)
            if is_gone or self._monitor is None or time.monotonic() - self._judged_at >= JUDGE_S:
                self._judge()
            if self._monitor and self.server.alive and not is_gone:
                self._look(self._monitor)

    def finish(self) -> None:
        """Returns once its last alert has gone out."""
        with self._lock:
            self._is_finished = True
            if self._listener:
                self._listener.close()
            self._judge()
            if self._monitor and self.server.alive:
                self._monitor.look(is_wanted=True, is_urgent=True)
            elif self._monitor:
                self._monitor.finish()
            self._history.close()
            self._instruments.close()
            self.server.close()
        self._alerter.wait()

    def wait_for_disk(self) -> None:
        """Waits until the history and events are on the disk.

        While the disk is full, they exist only in this process.
        """
        wait_until(self._catch_up, LAST_WRITE_S, pause_s=1)

    def _catch_up(self) -> bool:
        return all([self._history.catch_up(), self._alerter.log.catch_up()])

    def _answer(self, errand: Errand, asker: int) -> Serving:
        with self._lock:
            monitor = self._monitor
            assert monitor
            if not self._is_finished and (errand != "look" or time.monotonic() - self._looked_at > FRESH_S):
                self._look(monitor, is_wanted=True, is_urgent=errand != "look")
            if errand == "write_history":
                self._history.flush()
            elif errand == "benchmark_begins":
                self._benchmarks.add(asker)
            elif errand == "benchmark_ends":
                self._benchmarks.discard(asker)
            return monitor.serving

    def _look(self, monitor: Monitor, is_wanted: bool = False, is_urgent: bool = False) -> None:
        if is_wanted:
            self._read_limits()
        monitor.is_benchmarked = bool(self._benchmarks)
        monitor.look(is_wanted, is_urgent)
        self._looked_at = time.monotonic()
        self._benchmarks = {pid for pid in self._benchmarks if procs.process(pid)}
        if not (self._has_failed or self.server.observed.is_being_stopped):
            for event in self._alarms.on_serving(time.time(), monitor.serving):
                self._alerter.tell(event)

    def _read_limits(self) -> None:
        """Reads the limits again, since `watch` can change them at any time."""
        if self._monitor:
            self._monitor.limits = alerting_of(self.records, self.run).limits

    def _judge(self) -> None:
        server = self.server
        now = self._judged_at = time.monotonic()
        known = {pid for pid, _ in server.data.stored_status().process_ids} <= server.processes.keys()
        is_thorough = not (known and server.processes) or now - self._thorough_at >= THOROUGH_S
        if is_thorough:
            self._thorough_at = now
        server.observe(procs.table() if is_thorough else None)
        self._watch_gpus()
        self._read_limits()
        looks_well = self.has_begun and server.alive and not server.observed.lost_worker
        has_logged_trouble = now - self._instruments.logged_trouble_at < 2 * JUDGE_S
        failure = self._failure(server.verdict()) if is_thorough or has_logged_trouble or not looks_well else None
        if failure and not self._has_failed:
            self._has_failed = True
            self._alerter.tell(failure)
        self._catch_up()

    def _watch_gpus(self) -> None:
        gpus = self._instruments.gpus(GPUS_FRESH_S)
        is_asked_to_end = self.server.observed.stop is not None
        events = list(self._alarms.on_xids(gpus))
        if is_asked_to_end:  # a process that is killed on a GPU leaves an Xid
            events = [replace(event, kind="xid") for event in events]
        elif self.has_begun:
            events += self._alarms.on_gpus(time.time(), gpus)
        for event in events:
            self._alerter.tell(event)

    def _failure(self, verdict: Verdict) -> ServerEvent | None:
        report = verdict.report
        failure = report.failure
        if report.state == "failed" and failure and self.server.is_settled(report):
            summary = CAUSES[failure.cause].summary_of(failure)
            note = f" {verdict.note[0].upper()}{verdict.note[1:]}." if verdict.note else ""
            message = f"{summary}{note}"
            if self.server.record.log or not self.server.record.adopted:
                message += f" See `servedeck logs NODE --run {self.run}`."
            return ServerEvent(time.time(), "failed", message, cause=failure.cause)
        return None
