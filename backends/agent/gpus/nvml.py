"""GPU readings through NVML. A reading that fails is None, never 0."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.common import Json
from servedeck.backends.agent.processes import procs

MIB = 1 << 20
NOT_SUPPORTED, TIMEOUT, FUNCTION_NOT_FOUND = 3, 10, 13
XID_EVENT = 8
MISMATCH = "NVIDIA driver and library differ in version: it was upgraded without a reboot."
INIT_PROBLEMS = {
    12: "No NVIDIA driver on this node (libnvidia-ml.so.1 was not found).",
    9: "The NVIDIA driver is installed but not loaded.",
    4: "No permission to open the NVIDIA driver.",
    18: MISMATCH,
    999: "NVML failed to start (error 999). In a container, recreate the container.",
}
DEVICE_PROBLEMS = {15: "lost: fallen off the bus", 16: "needs a reset", 999: "unknown driver error", 4: "no permission"}


class Device:
    def __init__(self, nvml: Any, index: int) -> None:
        self.nvml = nvml
        self.index = index
        self.handle: Any = None
        self.identity: Json = {"index": index}
        self.health: Json = {}
        self.reading: Json = dict(self.identity)
        self.read_at = time.monotonic()
        self.first_read = threading.Event()
        self.code = 0
        self.problem: str | None = None
        self.samples = 0

    def ask(self, name: str, *arguments: Any, **options: Any) -> Any:
        """The single gate to the driver."""
        self.code = 0
        try:
            return getattr(self.nvml, "nvmlDevice" + name)(*arguments, **options)
        except AttributeError:
            self.code = FUNCTION_NOT_FOUND
        except self.nvml.NVMLError as error:
            self.code = error.value
            if self.code != 4 or self.handle is None:
                self.problem = DEVICE_PROBLEMS.get(self.code, self.problem)
        return None

    def get(self, name: str, *arguments: Any, older: str = "") -> Any:
        value = self.ask("Get" + name, self.handle, *arguments)
        if older and self.code == FUNCTION_NOT_FOUND:
            return self.ask("Get" + older, self.handle, *arguments)
        return value

    def sample(self) -> Json:
        self.problem = None
        if self.handle is None:
            self.handle = self.ask("GetHandleByIndex", self.index)
        reading = self._measure() if self.handle is not None else {}
        self.reading = {**self.identity, **self.health, **reading, "problem": self.problem}
        self.read_at = time.monotonic()
        self.first_read.set()
        return self.reading

    def _measure(self) -> Json:
        if not self.identity.get("uuid"):
            mig = self.get("MigMode")
            self.identity.update(uuid=self.get("UUID"), name=self.get("Name"), mig=bool(mig and mig[0]))
        if self.samples % 15 == 0:
            limit = self.get("EnforcedPowerLimit")
            self.health.update(power_limit_w=limit and round(limit / 1000), ecc_errors=self.get("TotalEccErrors", 1, 0))
        self.samples += 1
        rates, power, running = (
            self.get("UtilizationRates"),
            self.get("PowerUsage"),
            self.get("ComputeRunningProcesses"),
        )
        return {
            **self._memory(),
            "util": rates.gpu if rates else None,
            "temp_c": self.get("TemperatureV", 0, older="Temperature"),
            "power_w": None if power is None else round(power / 1000),
            "throttle": self.get("CurrentClocksEventReasons", older="CurrentClocksThrottleReasons"),
            "processes": running and [[p.pid, p.usedGpuMemory and p.usedGpuMemory // MIB] for p in running],
        }

    def _memory(self) -> Json:
        # Version 1 counts the driver's reserve as used, so an empty GPU never reads as empty.
        memory = self.ask("GetMemoryInfo", self.handle, version=self.nvml.nvmlMemory_v2)
        if self.code == FUNCTION_NOT_FOUND:
            memory = self.get("MemoryInfo")
        if memory and memory.total:
            return {"used_mib": memory.used // MIB, "free_mib": memory.free // MIB, "total_mib": memory.total // MIB}
        if self.code not in (0, NOT_SUPPORTED) or self.identity["mig"]:
            return {}
        host = {row.split(":")[0]: int(row.split()[1]) >> 10 for row in procs.read("/proc/meminfo").splitlines()}
        total, free = host["MemTotal"], host["MemAvailable"]
        return {"used_mib": total - free, "free_mib": free, "total_mib": total, "unified": True}


class Gpus:
    def __init__(self) -> None:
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
                source = self.devices[nvml.nvmlDeviceGetIndex(event.device)]
                source.health["xid"] = event.eventData
            except nvml.NVMLError as error:
                time.sleep(2 if error.value == TIMEOUT else 30)

    def wait_for_readings(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self.opened.wait(seconds)
        for device in self.devices:
            device.first_read.wait(max(0, deadline - time.monotonic()))

    def readings(self) -> list[Json]:
        ages = [time.monotonic() - device.read_at for device in self.devices]
        return [{**d.reading, "age_s": round(age) if age > 2.5 else 0} for d, age in zip(self.devices, ages)]
