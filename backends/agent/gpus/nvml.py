"""GPU readings through NVML. A reading that fails is None, never 0."""

from __future__ import annotations

import contextlib
import threading
import time
from dataclasses import dataclass, replace
from typing import Any

from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.processes import procs
from servedeck.backends.protocol.readings import (
    DRIVER_MISMATCH,
    GPU_LOST,
    NEEDS_RESET,
    UNKNOWN_ERROR,
    GpuReading,
    GpuUse,
)
from servedeck.backends.protocol.xids import Xid, worst_first

MIB = 1 << 20
NOT_SUPPORTED = 3
NO_PERMISSION = 4
FUNCTION_NOT_FOUND = 13
XID_EVENT = 8
SLOW_READINGS_EVERY = 15
OTHER_PROCESSES_EVERY = 5
FRESH_S = 0.9
ANSWER_S = 0.5
HUNG_S = 2.5
XID_PAUSE_S = 2
INIT_PROBLEMS = {
    12: "No NVIDIA driver on this node (libnvidia-ml.so.1 was not found).",
    9: "The NVIDIA driver is installed but not loaded.",
    4: "No permission to open the NVIDIA driver.",
    18: DRIVER_MISMATCH,
    999: "NVML failed to start (error 999). In a container, recreate the container.",
}
DEVICE_PROBLEMS = {15: GPU_LOST, 16: NEEDS_RESET, 999: UNKNOWN_ERROR, 4: "no permission"}


@dataclass(frozen=True)
class _Memory:
    used_mib: int | None = None
    free_mib: int | None = None
    total_mib: int | None = None
    unified: bool | None = None


def _host_memory() -> _Memory:
    rows = procs.read("/proc/meminfo").splitlines()
    mib = {row.split(":")[0]: int(row.split()[1]) >> 10 for row in rows}
    return _Memory(mib["MemTotal"] - mib["MemAvailable"], mib["MemAvailable"], mib["MemTotal"], unified=True)


def _watts(milliwatts: int | None) -> int | None:
    return None if milliwatts is None else round(milliwatts / 1000)


def _use_of(process: Any) -> GpuUse:
    held = process.usedGpuMemory
    return (process.pid, None if held is None else held // MIB)


def _address(handle: Any) -> int | None:
    import ctypes

    return ctypes.cast(handle, ctypes.c_void_p).value


class Device:
    """One GPU, with its last reading."""

    def __init__(self, nvml: Any, index: int) -> None:
        self.nvml = nvml
        self.index = index
        self.handle: Any = None
        self.reading = GpuReading(index)
        self.read_at = time.monotonic()
        self.first_read = threading.Event()
        self.xids: tuple[Xid, ...] = ()
        self.is_wanted = threading.Event()
        self.is_done = threading.Event()
        """Set when a reading that `is_wanted` asked for has been taken. Both are used only for readings on demand."""
        self._other_processes: list[GpuUse] = []
        self._slow_readings = GpuReading(index)
        """Its identity, and the figures that are read only now and then."""
        self._error_code = 0
        self._problem: str | None = None
        self._samples = 0

    def ask(self, name: str, *arguments: Any, **options: Any) -> Any:
        """Every call to the driver goes through here. Returns None on an error, and remembers the problem."""
        self._error_code = 0
        try:
            return getattr(self.nvml, "nvmlDevice" + name)(*arguments, **options)
        except AttributeError:
            self._error_code = FUNCTION_NOT_FOUND
        except self.nvml.NVMLError as error:
            self._error_code = error.value
            if error.value != NO_PERMISSION or self.handle is None:
                self._problem = DEVICE_PROBLEMS.get(error.value, self._problem)
        return None

    def get(self, name: str, *arguments: Any, older: str = "") -> Any:
        value = self.ask("Get" + name, self.handle, *arguments)
        if older and self._error_code == FUNCTION_NOT_FOUND:
            return self.ask("Get" + older, self.handle, *arguments)
        return value

    def sample(self) -> None:
        self._problem = None
        if self.handle is None:
            self.handle = self.ask("GetHandleByIndex", self.index)
        self.reading = replace(self._slow_readings, problem=self._problem) if self.handle is None else self._measure()
        self.read_at = time.monotonic()
        self.first_read.set()

    def _take_slow_readings(self) -> None:
        if not self._slow_readings.uuid:
            mig = self.get("MigMode")
            self._slow_readings = replace(
                self._slow_readings, uuid=self.get("UUID"), name=self.get("Name"), mig=bool(mig and mig[0])
            )
        if self._samples % SLOW_READINGS_EVERY == 0:
            limit = _watts(self.get("EnforcedPowerLimit"))
            self._slow_readings = replace(
                self._slow_readings, power_limit_w=limit, ecc_errors=self.get("TotalEccErrors", 1, 0)
            )
        self._samples += 1

    def _measure(self) -> GpuReading:
        self._take_slow_readings()
        rates = self.get("UtilizationRates")
        memory = self._memory()
        return replace(
            self._slow_readings,
            used_mib=memory.used_mib,
            free_mib=memory.free_mib,
            total_mib=memory.total_mib,
            unified=memory.unified,
            util=rates.gpu if rates else None,
            temp_c=self.get("TemperatureV", 0, older="Temperature"),
            power_w=_watts(self.get("PowerUsage")),
            throttle=self.get("CurrentClocksEventReasons", older="CurrentClocksThrottleReasons"),
            processes=self._processes(),
            problem=self._problem,  # last, since any of the calls above may set it
        )

    def _processes(self) -> tuple[GpuUse, ...] | None:
        """Merges the compute, graphics and MPS lists. The last two are mostly empty, and are then read less often."""
        computing = self.get("ComputeRunningProcesses")
        if computing is None:
            return None
        if self._other_processes or self._samples % OTHER_PROCESSES_EVERY == 1:
            lists = [self.get("GraphicsRunningProcesses"), self.get("MPSComputeRunningProcesses")]
            self._other_processes = [_use_of(process) for found in lists for process in found or ()]
        held: dict[int, int | None] = {}
        for pid, mib in [*map(_use_of, computing), *self._other_processes]:
            if held.get(pid) is None:
                held[pid] = mib
        return tuple(held.items())

    def _memory(self) -> _Memory:
        # Version 1 counts the driver's reserve as used, so an empty GPU never reads as empty.
        memory = self.ask("GetMemoryInfo", self.handle, version=self.nvml.nvmlMemory_v2)
        if self._error_code == FUNCTION_NOT_FOUND:
            memory = self.get("MemoryInfo")
        if memory and memory.total:
            return _Memory(memory.used // MIB, memory.free // MIB, memory.total // MIB)
        if self._error_code not in (0, NOT_SUPPORTED) or self._slow_readings.mig:
            return _Memory()
        return _host_memory()


class Gpus:
    """All of the node's GPUs."""

    def __init__(self, on_demand: bool = False) -> None:
        """A keeper needs few readings, so its GPUs are read `on_demand` and not every second."""
        self.on_demand = on_demand
        self.devices: list[Device] = []
        self.note: str | None = "The NVIDIA driver has not answered yet."
        self.driver: str | None = None
        self.opened = threading.Event()

    def open(self) -> bool:
        import pynvml

        try:
            pynvml.nvmlInit()
            self.devices = [Device(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
            self.note = None if self.devices else "The NVIDIA driver reports no GPU."
            with contextlib.suppress(pynvml.NVMLError):
                self.driver = pynvml.nvmlSystemGetDriverVersion()
        except pynvml.NVMLError as error:
            self.note = INIT_PROBLEMS.get(error.value, f"NVML failed to start: {error}.")
        self.opened.set()
        return bool(self.devices)

    def keep_sampling(self) -> None:
        """One thread a GPU, so that a hung one holds up neither the others nor the agent."""
        while not self.open():
            time.sleep(10)
        for device in self.devices:
            in_background(self._sample_forever, device)
        self._wait_for_xids()

    def _sample_forever(self, device: Device) -> None:
        while True:
            device.sample()
            if self.on_demand:
                device.is_wanted.clear()
                device.is_done.set()
                device.is_wanted.wait()
            else:
                time.sleep(1 - (time.monotonic() + 0.05) % 1)  # just before the agent's report, on the full second

    def _wait_for_xids(self) -> None:
        nvml = self.devices[0].nvml
        self.wait_for_readings(5)
        try:
            events = nvml.nvmlEventSetCreate()
        except (AttributeError, nvml.NVMLError):
            return
        for device in self.devices:
            device.ask("RegisterEvents", device.handle, XID_EVENT, events)
        while True:
            try:
                event = nvml.nvmlEventSetWait_v2(events, 0)
            except nvml.NVMLError:
                time.sleep(XID_PAUSE_S)
                continue
            for device in self.devices:
                # By its handle, since a GPU that has fallen off the bus no longer tells its index.
                if device.handle and _address(device.handle) == _address(event.device):
                    device.xids = worst_first([*device.xids, Xid(event.eventData, round(time.time(), 2))])

    def wait_for_readings(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self.opened.wait(seconds)
        for device in self.devices:
            device.first_read.wait(max(0, deadline - time.monotonic()))

    def _read_again(self, fresh_s: float) -> None:
        now = time.monotonic()
        stale = [device for device in self.devices if device.is_done.is_set() and now - device.read_at > fresh_s]
        for device in stale:
            device.read_at = now  # from here on its age is that of the question
            device.is_done.clear()
            device.is_wanted.set()
        for device in stale:
            device.is_done.wait(max(0, now + ANSWER_S - time.monotonic()))

    def readings(self, fresh_s: float = FRESH_S) -> list[GpuReading]:
        """On demand, a GPU is read again where its last reading is older than `fresh_s`."""
        if self.on_demand:
            self._read_again(fresh_s)
        readings = []
        for device in self.devices:
            reading = replace(device.reading, xids=device.xids) if device.xids else device.reading
            age = time.monotonic() - device.read_at
            is_hung = age > HUNG_S and not device.is_done.is_set()
            readings.append(replace(reading, age_s=round(age)) if is_hung else reading)
        return readings
