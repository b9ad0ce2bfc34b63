"""All that a monitor can read of a server: its API, its log, its clients, its GPUs and its processes."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from servedeck.backends.agent.gpus.nvml import FRESH_S, Gpus
from servedeck.backends.agent.logs.following import TROUBLE, Follower
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.processes.connections import Client, clients_of
from servedeck.backends.agent.server_api import client
from servedeck.backends.agent.servers.work import COMPILERS
from servedeck.backends.engines.reading.meter import Get
from servedeck.backends.protocol.readings import GpuReading

if TYPE_CHECKING:
    from servedeck.backends.agent.servers.server import TrackedServer

POLL_TIMEOUT_S = 3
_TROUBLE = [word.decode() for word in TROUBLE]
BUSY_CPU_SHARE = 0.15
BUSY_GPU_PCT = 50
BUSY_POWER_SHARE = 0.4
"""A GPU that spins in a hung collective shows full use too, but draws little power."""


@dataclass(frozen=True)
class LogNews:
    """The text that was added to a log since the last read."""

    text: str = ""
    has_gap: bool = False


@dataclass(frozen=True)
class GpuNews:
    """The latest reading of every GPU."""

    readings: tuple[GpuReading, ...] = ()
    own: frozenset[int] = frozenset()
    """The indexes of the GPUs that the server has been seen on."""

    @property
    def own_readings(self) -> list[GpuReading]:
        return [gpu for gpu in self.readings if gpu.index in self.own]


@dataclass(frozen=True)
class Effort:
    """What a server's processes have been doing since the last time."""

    suspended: str = ""
    """The name of a process that a signal has stopped, if there is one."""
    is_cpu_busy: bool = False
    is_compiling: bool = False


def is_computing(gpu: GpuReading) -> bool:
    if (gpu.util or 0) < BUSY_GPU_PCT:
        return False
    return gpu.power_w is None or not gpu.power_limit_w or gpu.power_w >= BUSY_POWER_SHARE * gpu.power_limit_w


def getter_of(endpoint: client.Endpoint) -> Get:
    def get(path: str) -> tuple[int, str]:
        status, content = client.request(endpoint, path, timeout=POLL_TIMEOUT_S)
        return status, content.decode(errors="replace")

    return get


class Instruments:
    """Reads only a server's API, which is all that a URL allows."""

    def __init__(self, endpoint: client.Endpoint | None = None) -> None:
        self._endpoint = endpoint

    def close(self) -> None:
        pass

    def clock(self) -> float:
        return time.monotonic()

    def wall_clock(self) -> float:
        return time.time()

    def getter(self) -> Get | None:
        """None where no request may be sent."""
        return getter_of(self._endpoint) if self._endpoint else None

    def read_log(self) -> LogNews | None:
        """None where it has no log."""
        return None

    def clients(self) -> list[Client] | None:
        return None

    def gpus(self) -> GpuNews:
        return GpuNews()

    def effort(self) -> Effort:
        return Effort()


def _closed_port(path: str) -> tuple[int, str]:
    raise client.NoAnswerError("its port is closed")


class NodeInstruments(Instruments):
    """Reads everything, for a server on this node."""

    def __init__(self, server: TrackedServer, gpus: Gpus) -> None:
        super().__init__()
        self.logged_trouble_at = -math.inf
        self._server = server
        self._gpus = gpus
        self._own_gpus: frozenset[int] = frozenset()
        self._follower: Follower | None = None
        self._cpu_ticks: dict[int, int] = {}
        self._cpu_read_at = 0.0

    def close(self) -> None:
        if self._follower:
            self._follower.close()

    def getter(self) -> Get | None:
        reach = self._server.reach()
        self._endpoint = reach.endpoint
        if reach.endpoint:
            return getter_of(reach.endpoint)
        return None if reach.unproved else _closed_port

    def read_log(self) -> LogNews | None:
        """Only numbers are taken from it, so it is not masked."""
        server = self._server
        if self._follower is None:
            path = server.log_path()
            if path is None:
                return None
            self._follower = Follower(path, server.engine, appended=server.record.adopted)
        pieces = self._follower.read()
        if any(piece.kind == "reset" for piece in pieces):  # the file may begin with earlier launches
            markers = server.engine.launch_markers
            starts = [number for number, piece in enumerate(pieces) if any(mark in piece.text for mark in markers)]
            pieces = pieces[max(starts, default=0) :]
            text = "".join(piece.text for piece in pieces)
            return LogNews(text[max(0, *map(text.rfind, markers)) :], any(piece.kind == "gap" for piece in pieces))
        text = "".join(piece.text for piece in pieces)
        if any(word in text for word in _TROUBLE):
            self.logged_trouble_at = self.clock()
        return LogNews(text, any(piece.kind == "gap" for piece in pieces))

    def clients(self) -> list[Client] | None:
        network = self._server.status.network
        if network and network.is_own:  # the node's kernel forwards most of their connections without a socket
            return None
        if self._endpoint is None:
            self.getter()
        return clients_of(self._endpoint.host, self._endpoint.port) if self._endpoint else None

    def gpus(self, fresh_s: float = FRESH_S) -> GpuNews:
        """A failed GPU no longer lists its processes, so a GPU stays the server's once the server was seen on it."""
        readings = tuple(self._gpus.readings(fresh_s))
        pids = self._server.processes.keys()
        self._own_gpus |= {gpu.index for gpu in readings if any(pid in pids for pid, _ in gpu.processes or ())}
        return GpuNews(readings, self._own_gpus)

    def effort(self) -> Effort:
        processes = [process for process in map(procs.process, list(self._server.processes)) if process]
        vital = {self._server.status.pid, *self._server.worker_pids}
        suspended = next((process for process in processes if process.pid in vital and process.state == "T"), None)
        # Its front end is busy with our own polls.
        computing = [process for process in processes if process.pid in self._server.worker_pids] or processes
        before = self._cpu_ticks
        ticks = sum(process.cpu_ticks - before.get(process.pid, process.cpu_ticks) for process in computing)
        seconds = self.clock() - self._cpu_read_at
        self._cpu_ticks = {process.pid: process.cpu_ticks for process in processes}
        self._cpu_read_at += seconds
        return Effort(
            suspended=f"{procs.title(suspended.pid)} (pid {suspended.pid})" if suspended else "",
            is_cpu_busy=ticks / procs.TICKS > BUSY_CPU_SHARE * seconds,
            is_compiling=any(process.name in COMPILERS for process in processes),
        )
