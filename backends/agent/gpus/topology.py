"""How a node's GPUs are connected to each other and to the host."""

from __future__ import annotations

import itertools

from servedeck.backends.agent.gpus.nvml import Device, Gpus
from servedeck.backends.agent.processes import procs
from servedeck.backends.protocol.probe_results import Link, LinkPath, Topology

PATHS: dict[int, LinkPath] = {0: "X", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
P2P_READ = 0
P2P_NVLINK = 2
MOST_NVLINKS = 36
MEMORY_CLOCK = 2


def _has_p2p(a: Device, b: Device, capability: int) -> bool | None:
    status = a.get("P2PStatus", b.handle, capability)
    return None if status is None else status == 0


def _link(a: Device, b: Device) -> Link:
    is_nvlink = _has_p2p(a, b, P2P_NVLINK) and any(a.get("NvLinkState", link) for link in range(MOST_NVLINKS))
    path: LinkPath | None = "NV" if is_nvlink else PATHS.get(a.get("TopologyCommonAncestor", b.handle))
    return Link(a.index, b.index, path, _has_p2p(a, b, P2P_READ))


def _lanes(device: Device) -> tuple[int | None, int | None]:
    if not device.handle:
        return None, None
    return device.get("CurrPcieLinkWidth"), device.get("MaxPcieLinkWidth")


def _memory_gb_s(device: Device) -> float | None:
    if not device.handle:
        return None
    bits = device.get("MemoryBusWidth")
    megahertz = device.get("MaxClockInfo", MEMORY_CLOCK)
    return bits / 8 * megahertz * 2 / 1000 if bits and megahertz else None


def read(gpus: Gpus) -> Topology:
    # Devices of its own, since those of `gpus` belong to the threads that sample them.
    devices = [Device(device.nvml, device.index) for device in gpus.devices]
    for device in devices:
        device.sample()
    return Topology(
        links=tuple(_link(a, b) for a, b in itertools.combinations(devices, 2) if a.handle and b.handle),
        widths=tuple(map(_lanes, devices)),
        memory_gb_s=tuple(map(_memory_gb_s, devices)),
        iommu=tuple(word for word in procs.read("/proc/cmdline").split() if "iommu" in word),
    )
