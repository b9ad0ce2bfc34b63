"""Takes pynvml's place in a simulated node's agent. Each simulated rank claims its memory in a file.

It is sent without the rest of the demo, so the types of those files are defined here.
"""

import contextlib
import functools
import json
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

MIB = 1 << 20
NODE_FOLDER = Path(os.environ.get("SERVEDECK_SCOPE", ""))
HARDWARE_FILE = "gpus.json"

nvmlMemory_v2 = 2
NOT_SUPPORTED = 3
ONE_SWITCH = 10
HOST_BRIDGE = 30
ACROSS_SOCKETS = 50


@dataclass(frozen=True)
class SimulatedNode:
    """A node's GPUs, which are all alike, and the load on its server."""

    gpu_name: str
    gpu_mib: int
    gpu_count: int
    memory_mhz: int
    narrow: int | None = None
    """The index of a GPU whose slot has half the lanes. probe_rank.py reads it too."""
    users: int = 0
    """About this many simulated requests are always running."""


@dataclass(frozen=True)
class Claim:
    """What one rank uses of its GPU."""

    pid: int
    mib: int
    load: float


class NVMLError(Exception):
    value = NOT_SUPPORTED


@functools.cache
def this_node() -> SimulatedNode:
    return SimulatedNode(**json.loads((NODE_FOLDER / HARDWARE_FILE).read_text()))


def _claims(gpu: int) -> list[Claim]:
    claims = []
    for path in NODE_FOLDER.glob(f"claim-{gpu}-*.json"):
        with contextlib.suppress(OSError, ValueError):
            claim = Claim(**json.loads(path.read_text()))
            if Path(f"/proc/{claim.pid}/cmdline").read_bytes():
                claims.append(claim)
    return claims


def _load(gpu: int) -> float:
    busy = max((claim.load for claim in _claims(gpu)), default=0)
    return busy * (0.95 + 0.05 * math.sin(time.time() * 0.9 + gpu * 1.7))


def _memory(gpu: int, version: int = 1) -> SimpleNamespace:
    used = sum(claim.mib for claim in _claims(gpu)) * MIB
    total = this_node().gpu_mib * MIB
    return SimpleNamespace(used=used, total=total, free=total - used)


def _processes(gpu: int) -> list[SimpleNamespace]:
    return [SimpleNamespace(pid=claim.pid, usedGpuMemory=claim.mib * MIB) for claim in _claims(gpu)]


def _common_ancestor(gpu: int, other_handle: int) -> int:
    other = other_handle - 1
    if gpu // 2 == other // 2:
        return ONE_SWITCH
    if gpu // 4 == other // 4:
        return HOST_BRIDGE
    return ACROSS_SOCKETS


# By the end of pynvml's name. A handle is the GPU's index plus one; these get the index as their first argument.
_CALLS: dict[str, Callable[..., Any]] = {
    "UUID": lambda gpu: f"GPU-simulated-{NODE_FOLDER.name}-{gpu}",
    "Name": lambda gpu: this_node().gpu_name,
    "MemoryInfo": _memory,
    "ComputeRunningProcesses": _processes,
    "UtilizationRates": lambda gpu: SimpleNamespace(gpu=round(100 * _load(gpu))),
    "TemperatureV": lambda gpu, sensor: round(34 + gpu % 3 + 33 * _load(gpu)),
    "PowerUsage": lambda gpu: 1000 * (48 + 390 * _load(gpu)),
    "EnforcedPowerLimit": lambda gpu: 600_000,
    "CurrentClocksEventReasons": lambda gpu: 0,
    "TopologyCommonAncestor": _common_ancestor,
    "P2PStatus": lambda gpu, other, kind: 0 if kind == 0 else NOT_SUPPORTED,
    "CurrPcieLinkWidth": lambda gpu: 8 if gpu == this_node().narrow else 16,
    "MaxPcieLinkWidth": lambda gpu: 16,
    "MemoryBusWidth": lambda gpu: 512,
    "MaxClockInfo": lambda gpu, clock: this_node().memory_mhz,
}


def nvmlInit() -> None:
    this_node()


def nvmlDeviceGetCount() -> int:
    return this_node().gpu_count


def nvmlDeviceGetHandleByIndex(index: int) -> int:
    return index + 1


def nvmlSystemGetDriverVersion() -> str:
    return "simulated"


def __getattr__(name: str) -> Callable[..., Any]:
    call = _CALLS.get(name.removeprefix("nvmlDeviceGet"))
    if call is None:
        raise AttributeError(name)
    return lambda handle, *arguments, **options: call(handle - 1, *arguments, **options)
