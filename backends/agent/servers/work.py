"""Whether a quiet launch is still working."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass

from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.processes.procs import ProcessTable
from servedeck.backends.protocol.readings import Work

COMPILERS = {"nvcc", "ptxas", "cicc", "cc1plus", "ninja", "cc1", "ld"}
WINDOW_S = 1.9


@dataclass(frozen=True)
class _Totals:
    time: float
    cpu_ticks: int
    read_bytes: int
    gpu_mib: int


def _totals(processes: ProcessTable, gpus: Gpus) -> _Totals:
    counts = (re.search(r"read_bytes: (\d+)", procs.read(f"/proc/{pid}/io")) for pid in processes)
    return _Totals(
        time.monotonic(),
        cpu_ticks=sum(process.cpu_ticks for process in processes.values()),
        read_bytes=sum(int(count[1]) for count in counts if count),
        gpu_mib=sum(mib or 0 for gpu in gpus.readings() for pid, mib in gpu.processes or () if pid in processes),
    )


class WorkMeter:
    """Measures a server's use of CPU, disk and GPU memory over two seconds."""

    def __init__(self, gpus: Gpus) -> None:
        self._gpus = gpus
        self._before: _Totals | None = None
        self._work: Work | None = None

    def measure(self, processes: ProcessTable) -> Work | None:
        before = self._before
        if before and time.monotonic() - before.time < WINDOW_S:
            return self._work
        now = _totals(processes, self._gpus)
        self._before = now
        if before:
            seconds = now.time - before.time
            self._work = Work(
                gpu_mib=now.gpu_mib - before.gpu_mib,
                cpu_pct=max(0, round((now.cpu_ticks - before.cpu_ticks) / procs.TICKS / seconds * 100)),
                read_mb_s=max(0, round((now.read_bytes - before.read_bytes) / seconds / 1e6)),
                compilers=tuple(sorted({process.name for process in processes.values()} & COMPILERS)),
            )
        return self._work
