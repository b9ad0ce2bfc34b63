"""When a server's trouble becomes an alert, and when it is over."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

from servedeck.backends.agent.monitoring.instruments import GpuNews
from servedeck.backends.protocol.alerts import EventKind, ServerEvent
from servedeck.backends.protocol.traffic import Serving

XID_REPEAT_S = 600
"""The same Xid is reported once in this time. A faulty program can raise it many times a second."""


@dataclass
class Alarm:
    """Trouble must last before it is raised, and be gone for a while before it is cleared."""

    kind: EventKind
    raise_after_s: float
    clear_after_s: float
    all_clear: str
    is_raised: bool = False
    changed_at: float | None = None
    """When the trouble came or went. None unless that change is still too recent to act on."""

    def update(self, now: float, trouble: str) -> ServerEvent | None:
        if bool(trouble) == self.is_raised:
            self.changed_at = None
            return None
        if self.changed_at is None:
            self.changed_at = now
        if now - self.changed_at < (self.clear_after_s if self.is_raised else self.raise_after_s):
            return None
        self.changed_at = None
        self.is_raised = bool(trouble)
        if trouble:
            return ServerEvent(now, self.kind, trouble)
        return ServerEvent(now, "recovered", self.all_clear, recovered_from=self.kind)


class Alarms:
    """The alarms of one server. `Alerter` adds the run to their events."""

    def __init__(self) -> None:
        # A stall has lasted 20 s by the time that it is one.
        self._stalled = Alarm("stalled", 0, 10, "Its stall is over.")
        # Health goes by the last minute, so a single burst of errors shows for a little over 60 s.
        self._limits = Alarm("limit_broken", 75, 30, "It is within its limits again.")
        self._gpus = Alarm("gpu_trouble", 30, 60, "Its GPUs are healthy again.")
        self._xids_told: dict[tuple[int, int], float] = {}
        self._ecc_errors: dict[int, int] = {}

    def on_serving(self, now: float, serving: Serving) -> Iterator[ServerEvent]:
        events = [self._stalled.update(now, serving.reason if serving.health == "stalled" else "")]
        is_benchmarked = serving.traffic is not None and serving.traffic.benchmark
        if serving.health != "stalled" and not is_benchmarked:  # neither says whether users' requests meet the limits
            events.append(self._limits.update(now, serving.reason if serving.health == "degraded" else ""))
        else:
            self._limits.changed_at = None
        return filter(None, events)

    def on_gpus(self, now: float, gpus: GpuNews) -> Iterator[ServerEvent]:
        troubles = [f"GPU {gpu.index}: {gpu.present_trouble}." for gpu in gpus.own_readings if gpu.present_trouble]
        lasting = self._gpus.update(now, " ".join(troubles))
        if lasting:
            yield lasting
        for gpu in gpus.own_readings:
            if gpu.ecc_errors is None:
                continue
            more = gpu.ecc_errors - self._ecc_errors.get(gpu.index, gpu.ecc_errors)
            self._ecc_errors[gpu.index] = gpu.ecc_errors
            if more > 0:
                message = f"GPU {gpu.index}: uncorrected ECC errors have risen by {more}, to {gpu.ecc_errors}."
                yield ServerEvent(now, "gpu_trouble", message, gpu=gpu.index)

    def on_xids(self, gpus: GpuNews) -> Iterator[ServerEvent]:
        """If the server's GPUs are unknown, as in a container, an Xid on any GPU counts as the server's trouble."""
        for gpu in gpus.readings:
            for xid in gpu.xids:
                told = self._xids_told.get((gpu.index, xid.code))
                if told is not None and xid.time - told < XID_REPEAT_S:
                    continue
                self._xids_told[gpu.index, xid.code] = xid.time
                kind: EventKind = "gpu_trouble" if gpu.index in gpus.own or not gpus.own else "xid"
                message = f"GPU {gpu.index}: Xid {xid.code}, {xid.meaning}."
                yield ServerEvent(xid.time, kind, message, gpu=gpu.index, xid=xid.code)
