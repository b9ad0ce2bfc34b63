"""Takes the place of `agent/host.py` on a simulated node, whose CPU and RAM follow from what its GPUs do."""

import math

from servedeck.backends.protocol.readings import HostReading

PERIOD_S = 5
CPUS_PER_GPU = 16
RAM_MIB_PER_GPU = 128 << 10
SYSTEM_MIB = 9 << 10
RANK_MIB = 14 << 10


class HostMeter:
    """Invents its figures."""

    def __init__(self) -> None:
        self._reading: HostReading | None = None
        self._due = 0.0

    def reading(self, now: float) -> HostReading:
        if self._reading is None or now >= self._due:
            self._due = now + PERIOD_S
            self._reading = _invented(now)
        return self._reading


def _invented(now: float) -> HostReading:
    import pynvml  # the simulated one, which finds its node only once the agent has its settings

    gpus = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    ranks = sum(len(pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)) for gpu in gpus)
    mean_util = sum(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu for gpu in gpus) / len(gpus)
    return HostReading(
        cpu_pct=round(1 + mean_util * (0.16 + 0.03 * math.sin(now / 20))),
        cpu_count=CPUS_PER_GPU * len(gpus),
        ram_used_mib=SYSTEM_MIB + RANK_MIB * ranks,
        ram_total_mib=RAM_MIB_PER_GPU * len(gpus),
    )
