"""What a launch's memory is worked out from."""

from dataclasses import dataclass, field

from servedeck.backends.engines import versions
from servedeck.backends.engines.sizing.model import Model
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.report import Report


@dataclass(frozen=True)
class Device:
    """One GPU, or the host's memory, in GiB as the engine would find it."""

    total: float
    free: float
    index: int | None = None
    """None for the host."""
    name: str = ""


@dataclass(frozen=True)
class LaunchInputs:
    """The model, flags and devices of one launch on one node."""

    settings: Settings
    model: Model
    devices: tuple[Device, ...]
    """The GPUs that it would use, or the host's memory. Empty if they are unknown."""
    draft: Model | None = None
    env: dict[str, str] = field(default_factory=dict)
    version: str = ""
    """The engine's version. If it is unknown, the newest that servedeck knows is assumed."""
    assumptions: tuple[str, ...] = ()
    """What had to be assumed of its flags and devices, each in words that follow `This assumes that`."""
    knows_free_memory: bool = True
    host_free: int | None = None
    """The host's free memory in whole GiB, which takes what the GPUs cannot hold."""
    numa_node_gib: float | None = None
    """The host's memory divided by its NUMA nodes."""

    @property
    def device(self) -> Device:
        """The device with the least free memory, which limits all others."""
        return min(self.devices, key=lambda device: device.free)

    @property
    def is_on_host(self) -> bool:
        return bool(self.devices) and self.devices[0].index is None

    def is_before(self, *release: int) -> bool:
        """An unknown version counts as the newest."""
        return bool(versions.is_before(self.version, *release))


@dataclass(frozen=True)
class EarlierRun:
    """A launch on the same node whose log says how it used its memory."""

    number: int
    report: Report
    inputs: LaunchInputs
    """Its devices have the free memory that it started with. If that was not recorded, they count as empty."""
    is_same_model: bool
    came_up: bool
