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
    settings: Settings
    model: Model
    devices: tuple[Device, ...]
    """Those that it would use on one node. Empty where they are unknown."""
    draft: Model | None = None
    env: dict[str, str] = field(default_factory=dict)
    version: str = ""
    """The engine's. Where it is unknown, the newest that was read is assumed."""
    assumptions: tuple[str, ...] = ()
    """What had to be assumed of its flags and devices, each in words that follow `This assumes that`."""
    knows_free_memory: bool = True
    host_free: int | None = None
    """In whole GiB, for what the GPUs cannot hold."""
    numa_node_gib: float | None = None
    """The host's memory divided by its NUMA nodes."""

    @property
    def device(self) -> Device:
        """The one with the least free memory, which limits all."""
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
    """With the free memory that it started with. Where that is not known, its GPUs are taken to have been empty."""
    is_same_model: bool
    came_up: bool
