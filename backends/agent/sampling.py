"""Sends the node's state once a second, as the changes since the last time."""

from __future__ import annotations

import threading
import time
from dataclasses import replace

from servedeck.backends.agent.context import Context
from servedeck.backends.agent.host import HostMeter
from servedeck.backends.agent.processes import ownership, procs, strangers
from servedeck.backends.agent.store import activity, disk, holds, presences
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.alerts import ALERT_KINDS, ServerEvent
from servedeck.backends.protocol.messages import Trouble
from servedeck.backends.protocol.readings import GpuReading, NodeReading, ProcessInfo, ServerReading
from servedeck.backends.protocol.snapshots import Snapshot
from servedeck.backends.protocol.xids import Xid, worst_first

LAUNCH_PERIOD_S = 0.5
ALERTS_S = 7 * 86400
MOST_ALERTS = 30
XIDS_S = 86400


def _recent_alerts(events: list[ServerEvent]) -> tuple[ServerEvent, ...]:
    since = time.time() - ALERTS_S
    alerts = [event for event in events if event.time > since and event.kind in (*ALERT_KINDS, "alert_failed")]
    return tuple(alerts[-MOST_ALERTS:])


def _with_recorded_xids(gpus: list[GpuReading], events: list[ServerEvent]) -> list[GpuReading]:
    """Adds the Xids that keepers have recorded. The driver reports none from before this agent started."""
    recorded: dict[int | None, list[Xid]] = {}
    since = time.time() - XIDS_S
    for event in events:
        if event.xid is not None and event.time > since:
            recorded.setdefault(event.gpu, []).append(Xid(event.xid, event.time))
    return [
        replace(gpu, xids=worst_first([*gpu.xids, *recorded[gpu.index]])) if gpu.index in recorded else gpu
        for gpu in gpus
    ]


class Sampler:
    """Takes snapshots of the node, and remembers the last one that it sent."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._host = HostMeter()
        self._sent = Snapshot()
        self._lock = threading.Lock()

    def send_sample(self) -> None:
        with self._lock:
            snapshot = self._take_snapshot()
            self.context.stop_watches(except_for=self.context.servers.current)
            self.context.send(snapshot.changes_since(self._sent))
            self._sent = snapshot

    def _take_snapshot(self) -> Snapshot:
        context = self.context
        events = context.events.latest()
        gpus = _with_recorded_xids(context.gpus.readings(), events)
        servers = {reading.id: reading for reading in context.servers.readings()}
        node = NodeReading(
            gpu_note=context.gpus.note,
            driver=context.gpus.driver,
            host=self._host.reading(time.monotonic()),
            disk_full=disk.is_full(context.records.root),
            activity=activity.recent(context.records),
            holds=holds.current(),
            presences=presences.of_others(),
            alerts=_recent_alerts(events),
            gpu_holders=self._gpu_holders(gpus, servers),
        )
        return Snapshot(round(time.time(), 2), node, tuple(gpus), servers)

    def _gpu_holders(self, gpus: list[GpuReading], servers: dict[str, ServerReading]) -> tuple[ProcessInfo, ...]:
        known = {holder.pid: holder for holder in self._sent.node.gpu_holders}
        of_servers = {process.pid for server in servers.values() for process in server.processes}
        holders = []
        for pid in sorted({pid for gpu in gpus for pid, _ in gpu.processes or ()}):
            process = None if pid in known else procs.process(pid)
            if process:
                holders.append(ownership.describe(process))
            elif pid in known:
                holders.append(known[pid])
        return tuple(holder if holder.pid in of_servers else self._with_command(holder) for holder in holders)

    def _with_command(self, stranger: ProcessInfo) -> ProcessInfo:
        if stranger.command:
            return stranger
        secrets = [mask for server in self.context.servers.current.values() for mask in server.masks]
        return replace(stranger, command=strangers.command_of(stranger.pid, secrets))

    def keep_sampling(self) -> None:
        context = self.context
        context.gpus.wait_for_readings(2)
        while True:
            try:
                self.send_sample()
            except Exception as error:  # one odd process or record must not end the samples
                context.send(Trouble(masking.mask_text(repr(error))))
            is_launching = any(server.is_launching for server in context.servers.current.values())
            period = LAUNCH_PERIOD_S if is_launching else context.settings.sample_s
            context.sample_now.wait(period - time.monotonic() % period)
            context.sample_now.clear()
