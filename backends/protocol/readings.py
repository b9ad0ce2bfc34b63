"""What a sample says of a node, its GPUs and its servers. Unknown is None, never 0."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional, Tuple

from servedeck.backends.protocol.alerts import ServerEvent
from servedeck.backends.protocol.records import RunRecord, RunStatus, StopRecord
from servedeck.backends.protocol.report import Report
from servedeck.backends.protocol.sharing import Hold, Presence
from servedeck.backends.protocol.states import CauseId
from servedeck.backends.protocol.xids import Xid

GPU_LOST = "lost: fallen off the bus"
NEEDS_RESET = "needs a reset"
UNKNOWN_ERROR = "unknown driver error"
DRIVER_MISMATCH = "NVIDIA driver and library differ in version: it was upgraded without a reboot."
SECONDARY_CAUSES: tuple[CauseId, ...] = ("rendezvous_timeout", "nccl_failure", "watchdog_timeout", "unknown")
"""What a server reports when it is really a peer that has failed."""
URL_SERVER = "url"
"""The id of the one server behind a URL."""
_THROTTLES = {0x8: "hardware slowdown", 0x20: "thermal", 0x40: "thermal", 0x80: "power brake"}
GpuUse = Tuple[int, Optional[int]]
"""A pid, and the MiB that it holds."""


@dataclass(frozen=True)
class GpuReading:
    index: int
    uuid: str | None = None
    name: str | None = None
    used_mib: int | None = None
    free_mib: int | None = None
    total_mib: int | None = None
    util: int | None = None
    temp_c: int | None = None
    power_w: int | None = None
    power_limit_w: int | None = None
    throttle: int | None = None
    ecc_errors: int | None = None
    xids: tuple[Xid, ...] = ()
    """Its Xid errors, worst first."""
    mig: bool | None = None
    unified: bool | None = None
    problem: str | None = None
    age_s: int | None = None
    """Set once the driver has not answered for a while."""
    processes: tuple[GpuUse, ...] | None = None

    @property
    def throttled(self) -> str:
        return ", ".join(dict.fromkeys(text for bit, text in _THROTTLES.items() if (self.throttle or 0) & bit))

    @property
    def is_unusable(self) -> bool:
        """An unknown error from one sensor does not count, as long as the driver still reports the GPU's memory."""
        return self.problem in (GPU_LOST, NEEDS_RESET) or (self.problem == UNKNOWN_ERROR and self.total_mib is None)

    @property
    def present_trouble(self) -> str:
        """What is wrong at this moment, as against errors that it has had."""
        troubles = [self.problem] if self.problem else []
        if self.age_s:
            troubles.append(f"no answer for {self.age_s}s")
        if self.throttled:
            troubles.append(f"throttled: {self.throttled}")
        return "; ".join(troubles)


@dataclass(frozen=True)
class ProcessInfo:
    pid: int
    title: str
    owner: str | None = None
    started: float = 0
    command: str | None = None
    """Its command line, masked and shortened. Set only for a GPU process that belongs to no server."""


@dataclass(frozen=True)
class HostReading:
    """The node's CPUs and RAM."""

    cpu_pct: int | None = None
    """The use of all CPUs together."""
    cpu_count: int | None = None
    ram_used_mib: int | None = None
    """The memory that is not available to a new process. The page cache does not count as used."""
    ram_total_mib: int | None = None
    numa_nodes: int | None = None
    """The number of NUMA nodes that have memory."""


@dataclass(frozen=True)
class Activity:
    """Who did what on a node."""

    time: float
    user: str
    text: str
    uid: int | None = None


@dataclass(frozen=True)
class NodeReading:
    gpu_note: str | None = None
    driver: str | None = None
    host: HostReading | None = None
    disk_full: bool = False
    activity: tuple[Activity, ...] = ()
    holds: tuple[Hold, ...] = ()
    presences: tuple[Presence, ...] = ()
    """What the node's other connections are doing."""
    alerts: tuple[ServerEvent, ...] = ()
    """The latest alerts of the last week, oldest first."""
    gpu_holders: tuple[ProcessInfo, ...] = ()
    """The processes on the GPUs, as far as this node's /proc shows them."""


@dataclass(frozen=True)
class Work:
    """Whether a quiet launch is still working."""

    gpu_mib: int
    cpu_pct: int
    read_mb_s: int
    compilers: tuple[str, ...] = ()


@dataclass(frozen=True)
class LogGrowth:
    """A log that is filling its disk. Its figures are None until it has been measured twice."""

    bytes_s: float | None = None
    full_in_s: float | None = None


@dataclass(frozen=True)
class ServerReading:
    """One server, with the node's verdict on its run."""

    id: str
    port: int
    record: RunRecord
    status: RunStatus
    report: Report
    """What its log says, with the judged state and failure."""
    note: str = ""
    """An explanation of the state, if it needs one."""
    settled: bool = True
    """False while more of a failure's lines may follow."""
    alive: bool = False
    has_keeper: bool = False
    restarts: int | None = None
    """How often its owner has started it again by itself."""
    is_retried: bool = False
    """It has ended, and its owner keeps starting it."""
    replaced: bool = False
    """A later run has taken its port or its profile. It is reported only because the operator follows it."""
    stop: StopRecord | None = None
    argv: tuple[str, ...] = ()
    env: dict[str, str] | None = None
    processes: tuple[ProcessInfo, ...] = ()
    has_key: bool = False
    listening: bool = False
    """Set only while a server with no keeper is not yet known to be ready."""
    work: Work | None = None
    has_log: bool = False
    log_written: float | None = None
    log_growth: LogGrowth | None = None
    throughput_logged: float | None = None
    """When the report's traffic was logged, on the node's clock."""


def server_id(run: int) -> str:
    return f"run-{run}"


def run_of(server: str) -> int | None:
    """The run behind a server's id. A server that could not be recorded has none."""
    kind, _, number = server.partition("-")
    return int(number) if kind == "run" else None


def blame_order(report: Report, alive: bool) -> tuple[bool, bool, bool]:
    """A sort key for a deployment's failed servers. The one that caused the failure sorts first."""
    return (report.cause in SECONDARY_CAUSES, report.cause != "unknown", alive)
