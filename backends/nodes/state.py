"""A node and its GPUs, as the operator sees them at one moment."""

import time
from dataclasses import dataclass
from typing import Any

from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.messages import SAMPLE_S
from servedeck.backends.protocol.readings import Activity, GpuReading, HostReading, ProcessInfo
from servedeck.backends.protocol.sharing import Presence
from servedeck.backends.protocol.xids import Xid

LATE_S = 2
"""A node is stale once its next sample is this late."""
POWER_CAP = 0x4
"""The bit among NVML's throttle reasons."""
IDLE_MIB = 1024
"""An idle GPU can show this much in use, for a display or the driver's own reserve."""


@dataclass(frozen=True)
class Holder:
    """A process that holds memory on a GPU."""

    pid: int
    mib: int | None
    title: str | None = None
    """None where the driver names a process that this node's /proc does not have."""
    owner: str | None = None
    server: str | None = None
    rank: str = ""
    command: str | None = None
    """Masked and cut. Like `started`, it is only known for a process that belongs to no server."""
    started: float | None = None

    def __str__(self) -> str:
        return f"{self.title} (pid {self.pid}, {self.owner})" if self.title else f"pid {self.pid} of another namespace"

    def document(self) -> dict[str, Any]:
        return {
            "pid": self.pid,
            "memory_mib": self.mib,
            "name": self.title,
            "user": self.owner,
            "rank": self.rank or None,
            "command": self.command,
            "started": self.started,
        }


@dataclass(frozen=True)
class Gpu(GpuReading):
    """A GPU's reading, with its processes named."""

    holders: tuple[Holder, ...] = ()
    utc_offset: int = 0
    came_up_at: float = 0
    """The launch time of the newest ready server on it. Xids from before then no longer count as trouble."""
    recent_util: tuple[float | None, ...] = ()
    """The mean of each finished 10 s step, oldest first. None is a step that was not seen."""

    @property
    def open_xids(self) -> list[Xid]:
        return [xid for xid in self.xids if xid.time > self.came_up_at]

    @property
    def trouble(self) -> str:
        troubles = [self.present_trouble] if self.present_trouble else []
        troubles += [f"Xid {xid.code} at {self._time_of(xid)}" for xid in self.open_xids]
        if self.ecc_errors:
            troubles.append(f"{self.ecc_errors} ECC errors")
        return "; ".join(troubles)

    def _time_of(self, xid: Xid) -> str:
        return time.strftime("%H:%M", time.gmtime(xid.time + self.utc_offset))

    @property
    def unattributed_mib(self) -> int:
        return max(0, (self.used_mib or 0) - sum(holder.mib or 0 for holder in self.holders if holder.title))

    def document(self) -> dict[str, Any]:
        return {
            "index": self.index,
            "uuid": self.uuid,
            "name": self.name,
            "memory_used_mib": self.used_mib,
            "memory_free_mib": self.free_mib,
            "memory_total_mib": self.total_mib,
            "utilization_pct": self.util,
            "temperature_c": self.temp_c,
            "power_w": self.power_w,
            "trouble": self.trouble or None,
            "processes": None if self.processes is None else [holder.document() for holder in self.holders],
            "xids": [{"code": xid.code, "time": xid.time, "meaning": xid.meaning} for xid in self.xids],
        }


def name_holders(
    readings: tuple[GpuReading, ...],
    servers: list[Server],
    processes: tuple[ProcessInfo, ...],
    utc_offset: int,
    recent_util: dict[int, tuple[float | None, ...]],
) -> tuple[Gpu, ...]:
    """`processes` are those on the GPUs, whether they are a server's or not."""
    others = {process.pid: process for process in processes}
    ours = {process.pid: (server, process) for server in servers for process in server.processes}

    def holder(pid: int, mib: int | None) -> Holder:
        if pid in ours:
            server, process = ours[pid]
            rank = server.engine.topology.rank_of(process.title)
            return Holder(pid, mib, process.title, process.owner, server.id, rank)
        if pid in others:
            other = others[pid]
            return Holder(pid, mib, other.title, other.owner, command=other.command, started=other.started or None)
        return Holder(pid, mib)

    launched = {server.id: server.record.started for server in servers if server.state == "ready"}

    def named(gpu: GpuReading) -> Gpu:
        holders = tuple(holder(pid, mib) for pid, mib in gpu.processes or ())
        came_up_at = max((launched.get(one.server or "", 0) for one in holders), default=0)
        recent = recent_util.get(gpu.index, ())
        return Gpu(**vars(gpu), holders=holders, utc_offset=utc_offset, came_up_at=came_up_at, recent_util=recent)

    return tuple(map(named, readings))


@dataclass(frozen=True)
class MemoryUse:
    """MiB on one GPU, which add up to its measured use."""

    weights: float = 0
    kv: float = 0
    graphs: float = 0
    other_server_memory: float = 0
    other_processes: float = 0


@dataclass(frozen=True)
class NodeState:
    """All that is known of a node."""

    name: str
    link: str
    simulated: bool = False
    error: str | None = None
    age_s: float | None = None
    """Since the last sample; None before the first."""
    sample_s: float = SAMPLE_S
    now: float = 0
    """The node's clock. Every age is worked out on it, so clocks that disagree do no harm."""
    gpus: tuple[Gpu, ...] = ()
    gpu_note: str | None = None
    driver: str | None = None
    host: HostReading | None = None
    servers: tuple[Server, ...] = ()
    replaced_servers: tuple[Server, ...] = ()
    """Launches that are followed although others have taken their place."""
    activity: tuple[Activity, ...] = ()
    presences: tuple[Presence, ...] = ()
    """What the node's other connections are doing."""
    utc_offset: int = 0
    disk_note: str | None = None

    @property
    def stale(self) -> bool:
        return self.age_s is not None and (self.age_s > self.sample_s + LATE_S or self.error is not None)

    def server(self, key: str) -> Server | None:
        return next((server for server in (*self.servers, *self.replaced_servers) if server.id == key), None)

    def gpus_of(self, server: Server) -> list[Gpu]:
        return [gpu for gpu in self.gpus if any(holder.server == server.id for holder in gpu.holders)]

    def memory_by_purpose(self, gpu: Gpu) -> MemoryUse:
        """Splits a GPU's used memory by the sizes in each server's log, capped at what that server really holds."""
        use = MemoryUse(other_processes=gpu.used_mib or 0)
        for server in self.servers:
            held = min(use.other_processes, sum(h.mib or 0 for h in gpu.holders if h.server == server.id))
            logged = server.report.memory
            weights = min(held, _mib(logged.weights))
            kv = min(held - weights, _mib(logged.kv))
            graphs = min(held - weights - kv, _mib(logged.graphs))
            use = MemoryUse(
                use.weights + weights,
                use.kv + kv,
                use.graphs + graphs,
                use.other_server_memory + held - weights - kv - graphs,
                use.other_processes - held,
            )
        return use

    @property
    def shown_servers(self) -> list[Server]:
        return [server for server in self.servers if server.present or server.awaits_dismissal]

    def document(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "error": self.error,
            "gpus": [gpu.document() for gpu in self.gpus],
            "gpu_note": self.gpu_note,
            "disk_note": self.disk_note,
            "servers": [
                {**server.document(), "gpus": [gpu.index for gpu in self.gpus_of(server)]}
                for server in self.shown_servers
            ],
        }


def _mib(gib: float | None) -> float:
    return max(0, gib or 0) * 1024
