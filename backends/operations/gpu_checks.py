"""Whether a launch's GPUs are there, healthy and free, and whether its model can be split over them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from servedeck.backends.engines.checks import Problem, Severity
from servedeck.backends.engines.model_config import text_config
from servedeck.backends.engines.topology import Parallelism
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import Gpu, NodeState
from servedeck.backends.operations.install import Install
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.backends.protocol.readings import DRIVER_MISMATCH
from servedeck.profiles.values import whole

TOLERATED_SHARE = 0.1
"""SGLang refuses GPUs whose free memory differs by more than this."""
TOLERATED_MIB = 2048


@dataclass(frozen=True)
class _Occupied:
    """Memory on one GPU that the plan does not free."""

    gpu: int
    mib: int
    holders: str
    severity: Severity


@dataclass(frozen=True)
class GpuChecks:
    """The checks of the GPUs that one server would use."""

    spec: ServerSpec
    node: NodeState
    install: Install
    replaced: list[Server]

    def all(self) -> list[Problem]:
        return [*self._gpus(), *self._split()]

    @cached_property
    def _parallelism(self) -> Parallelism:
        return self.spec.engine.topology.parallelism(self.install.settings)

    @cached_property
    def _needed(self) -> int | None:
        """How many GPUs it takes on this node; None where the engine takes what it finds."""
        if not self._parallelism.gpus:
            return self._parallelism.gpus
        nodes = max(self.spec.ranks, whole(self.install.settings.get("nnodes"), 1))
        return max(1, self._parallelism.gpus // nodes)

    @property
    def _severity(self) -> Severity:
        """A problem is an error only where it is certain that the launch uses these GPUs."""
        knows_count = self.install.knows_all_flags or self._parallelism.tensor_parallel > 1
        return "error" if self.spec.gpus or (self._needed and knows_count) else "warning"

    def _gpus(self) -> Iterator[Problem]:
        if self._needed == 0 and not self.spec.gpus:
            return
        if self.node.gpu_note == DRIVER_MISMATCH:
            message = f"{DRIVER_MISMATCH} Running servers go on, but a new one cannot use the GPUs."
            yield Problem(self._severity, "broken_install", message)
            return
        if not self.node.gpus or any(gpu.mig for gpu in self.node.gpus):
            reason = self.node.gpu_note or "They are split by MIG."
            yield Problem("warning", None, f"The GPUs could not be checked. {reason}")
            return
        visible, absent = self._visible_gpus()
        gpus = visible[: self._needed] if self._needed else visible
        if absent:
            message = f"There is no GPU {', '.join(absent)}; the node has {len(self.node.gpus)}."
            yield Problem("error", "parallelism_mismatch", message)
        elif self._needed and self._needed > len(gpus):
            message = f"It needs {self._needed} GPUs here, and {len(gpus)} are visible to it."
            yield Problem(self._severity, "parallelism_mismatch", message)
        yield from self._faults(gpus)
        yield from self._occupancy(gpus)

    def _visible_gpus(self) -> tuple[list[Gpu], list[str]]:
        """The GPUs that it would see, and the names in CUDA_VISIBLE_DEVICES that match none."""
        devices = self.install.inspection.env.get("CUDA_VISIBLE_DEVICES")
        if devices is None:
            first = whole(self.install.settings.get("base_gpu_id"))
            return list(self.node.gpus[first:]), []
        names = [name.strip() for name in devices.split(",") if name.strip() and not name.startswith("MIG-")]
        gpus = {name: self._gpu_named(name) for name in names}
        return [gpu for gpu in gpus.values() if gpu], [name for name, gpu in gpus.items() if not gpu]

    def _gpu_named(self, name: str) -> Gpu | None:
        for gpu in self.node.gpus:
            if name == str(gpu.index) or (gpu.uuid or "").startswith(name):
                return gpu
        return None

    def _faults(self, gpus: list[Gpu]) -> Iterator[Problem]:
        for gpu in gpus:
            message = f"GPU {gpu.index}: {gpu.trouble}."
            if gpu.problem or gpu.age_s:
                yield Problem(self._severity, "cuda_fault", message)
            elif gpu.open_xids or gpu.ecc_errors:  # an Xid can be no more than the last server's own fault
                yield Problem("warning", "cuda_fault", message)

    def _occupancy(self, gpus: list[Gpu]) -> Iterator[Problem]:
        """GPUs that the same processes hold are named together."""
        groups: dict[tuple[Severity, str], list[_Occupied]] = {}
        for occupied in filter(None, map(self._occupied, gpus)):
            groups.setdefault((occupied.severity, occupied.holders), []).append(occupied)
        for (severity, holders), group in groups.items():
            indexes = ", ".join(str(occupied.gpu) for occupied in group)
            most_gib = max(occupied.mib for occupied in group) / 1024
            yield Problem(severity, "gpu_occupied", f"GPU {indexes}: up to {most_gib:.1f} GiB are held by {holders}.")

    def _occupied(self, gpu: Gpu) -> _Occupied | None:
        leaving = {server.id for server in self.replaced}
        staying = [holder for holder in gpu.holders if holder.server not in leaving]
        unowned_mib = 0 if gpu.unified else gpu.unattributed_mib
        held_mib = sum(holder.mib or 0 for holder in staying if holder.title) + unowned_mib
        if held_mib <= TOLERATED_MIB:
            return None
        share = held_mib / (gpu.total_mib or 1)
        claimed = self._parallelism.memory_share
        fits_beside = self._needed == 1 and claimed is not None and claimed + share <= 1
        # Where the driver's process ids are not ours, memory without an owner may be the old server's.
        has_unseen_server = any(server.alive and not self.node.gpus_of(server) for server in self.replaced)
        may_be_freed = has_unseen_server and unowned_mib > held_mib / 2
        is_tolerable = share <= TOLERATED_SHARE or fits_beside or may_be_freed
        holders = ", ".join(map(str, staying)) or "no process that can be seen"
        return _Occupied(gpu.index, held_mib, holders, "warning" if is_tolerable else self._severity)

    def _split(self) -> Iterator[Problem]:
        gpus = self._parallelism.gpus
        if gpus and gpus % self.spec.ranks:
            message = f"{gpus} GPUs cannot be split evenly over {self.spec.ranks} nodes."
            yield Problem("error", "parallelism_mismatch", message)
        if gpus == 0:  # on a CPU the engines pad the heads
            return
        model = self.install.inspection.models.get("model")
        config = text_config(model.config if model else None)
        heads = whole(config.get("num_attention_heads"))
        kv_heads = whole(config.get("num_key_value_heads"))
        ranks = self._parallelism.attention_parallel
        if heads and not _divides(ranks, heads, kv_heads):
            fitting = [count for count in range(1, 17) if _divides(count, heads, kv_heads)]
            message = f"{ranks} ranks do not divide {heads} attention and {kv_heads or heads} KV heads."
            yield Problem("error", "parallelism_mismatch", f"{message} These do: {fitting}.")


def _divides(ranks: int, heads: int, kv_heads: int) -> bool:
    """With more ranks than KV heads, each of those is copied to several."""
    return heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)
