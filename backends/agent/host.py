"""The node's own CPU and RAM, from /proc."""

from __future__ import annotations

import re
from typing import NamedTuple

from servedeck.backends.agent.processes import procs
from servedeck.backends.protocol.readings import HostReading

PERIOD_S = 5
FIRST_PERIOD_S = 0.9
"""CPU use is the difference of two readings, so the second reading comes sooner."""
RAM_STEP_MIB = 64


class _Ticks(NamedTuple):
    idle: int
    total: int


def _ticks(stat: str) -> _Ticks | None:
    """The columns after the eighth count guests a second time. Waiting for a disk is idle."""
    line = re.match(r"cpu((?: +\d+){5,8})", stat)
    if line is None:
        return None
    columns = [int(column) for column in line[1].split()]
    return _Ticks(idle=columns[3] + columns[4], total=sum(columns))


def _cpu_pct(before: _Ticks | None, after: _Ticks | None) -> int | None:
    if before is None or after is None or after.total <= before.total:
        return None
    idle_share = (after.idle - before.idle) / (after.total - before.total)
    return min(100, max(0, round(100 * (1 - idle_share))))


def _mib(meminfo: str, name: str) -> int | None:
    line = re.search(rf"^{name}: +(\d+) kB", meminfo, re.MULTILINE)
    return int(line[1]) // 1024 if line else None


def _numa_nodes(buddyinfo: str) -> int | None:
    return len(set(re.findall(r"^Node (\d+),", buddyinfo, re.MULTILINE))) or None


class HostMeter:
    """Gives the same reading for a few seconds at a time, so that most samples say nothing of it."""

    def __init__(self, proc: str = "/proc") -> None:
        self._proc = proc
        self._numa_nodes = _numa_nodes(procs.read(f"{proc}/buddyinfo"))
        self._ticks: _Ticks | None = None
        self._reading: HostReading | None = None
        self._due = 0.0

    def reading(self, now: float) -> HostReading:
        """`now` is on the monotonic clock."""
        if self._reading is None or now >= self._due:
            self._due = now + (FIRST_PERIOD_S if self._reading is None else PERIOD_S)
            self._reading = self._read()
        return self._reading

    def _read(self) -> HostReading:
        stat = procs.read(f"{self._proc}/stat")
        before = self._ticks
        self._ticks = _ticks(stat)
        meminfo = procs.read(f"{self._proc}/meminfo")
        total = _mib(meminfo, "MemTotal")
        available = _mib(meminfo, "MemAvailable")
        used = None
        if total is not None and available is not None:
            used = max(0, total - available) // RAM_STEP_MIB * RAM_STEP_MIB
        cpu_count = stat.count("\ncpu") or None
        return HostReading(_cpu_pct(before, self._ticks), cpu_count, used, total, self._numa_nodes)
