"""The results of probes, as they are stored, printed as JSON and exported.

The order of a row's fields is the order of an export's columns.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from servedeck.backends.protocol.codec import only_with, unknown_keys

Backend = Literal["nccl", "gloo"]
Bound = Literal["communication", "memory bandwidth"]
LinkPath = Literal["NV", "X", "PIX", "PXB", "PHB", "NODE", "SYS"]


@dataclass(frozen=True)
class Link:
    """How two GPUs are connected."""

    a: int
    b: int
    path: LinkPath | None
    p2p: bool | None
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class Topology:
    """The links between a node's GPUs, and each GPU's own bandwidth."""

    links: tuple[Link, ...]
    widths: tuple[tuple[int | None, int | None], ...]
    """Each GPU's PCIe lanes: now, and at most."""
    memory_gb_s: tuple[float | None, ...]
    iommu: tuple[str, ...]
    """The words of the kernel's command line that mention it."""
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class SizeTiming:
    """An allreduce's figures at one size."""

    bytes: int
    latency_us: float
    algbw_gb_s: float
    busbw_gb_s: float
    correct: bool
    range_us: tuple[float, float]
    graph_latency_us: float | None = None
    label: str | None = None
    wrong_ranks: tuple[int, ...] = ()
    unknown: dict[str, Any] = unknown_keys()

    @property
    def serving_latency_us(self) -> float:
        """A server decodes inside a CUDA graph, so that time counts where there is one."""
        return self.graph_latency_us or self.latency_us


@dataclass(frozen=True)
class Versions:
    """The libraries that a probe ran on."""

    torch: str
    nccl: str | None
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class Variant:
    """What one set of ranks measured, with `env` added to the server's own variables."""

    env: dict[str, str]
    label: str
    sizes: tuple[SizeTiming, ...]
    error: str | None
    unsafe: bool
    """A rank or a GPU was left stuck, so nothing more may be run."""
    transports: tuple[tuple[int, int, str], ...]
    """From rank, to rank and transport, for each of NCCL's connections."""
    versions: Versions | None
    notes: tuple[str, ...]
    logs: tuple[str, ...] | None = only_with("logs")
    """The logs that a failure left, each as NODE:PATH."""
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class PairSpeed:
    """The bandwidth between two GPUs."""

    gpus: tuple[int, int]
    busbw_gb_s: float
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class Interpretation:
    """What a probe means for a decode step. Every figure is an estimate."""

    sentence: str
    bound: Bound | None = None
    calls_per_step: int | None = only_with("calls_per_step")
    allreduce_ms: float | None = only_with("calls_per_step")
    step_ms: float | None = only_with("calls_per_step")
    memory_floor_ms: float | None = only_with("calls_per_step")
    share: float | None = only_with("share")
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class ProbeResult:
    """One allreduce probe, with the variants and the pairs that were asked for."""

    file_prefix: ClassVar[str] = "probe"

    backend: Backend
    world_size: int
    sizes: tuple[SizeTiming, ...]
    error: str | None
    unsafe: bool
    transports: tuple[tuple[int, int, str], ...]
    versions: Versions | None
    notes: tuple[str, ...]
    nodes: tuple[str, ...]
    python: str
    env: dict[str, str]
    busy: bool
    topology: Topology | None
    time: float
    node: str
    run: int | None
    hardware: str
    simulated: bool
    interpretation: Interpretation
    gpus: tuple[int, ...] | None = only_with("gpus")
    """The first node's GPUs, in the order of the ranks."""
    logs: tuple[str, ...] | None = only_with("logs")
    variants: tuple[Variant, ...] | None = only_with("variants")
    winner: dict[str, str] | None = only_with("variants")
    pairs: tuple[PairSpeed, ...] | None = only_with("pairs")
    pairs_sentence: str | None = only_with("pairs")
    sequence: int | None = only_with("sequence")
    unknown: dict[str, Any] = unknown_keys()

    @property
    def succeeded(self) -> bool:
        return not self.error and sums_are_right(self.sizes)


def sums_are_right(sizes: tuple[SizeTiming, ...]) -> bool:
    return all(size.correct for size in sizes)
