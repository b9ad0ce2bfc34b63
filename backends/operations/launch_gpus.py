"""The memory that a launch would find on its GPUs, once the servers that it replaces have stopped."""

from dataclasses import dataclass

from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import Gpu, Holder, NodeState
from servedeck.backends.operations.gpu_choice import choose_gpus
from servedeck.backends.operations.install import Install
from servedeck.backends.operations.server_specs import ServerSpec


@dataclass(frozen=True)
class GpuRoom:
    """One GPU's memory, as a launch would find it."""

    index: int
    name: str
    total_mib: int
    """As NVML gives it, with the driver's reserve."""
    free_mib: int
    """What CUDA would find free, which leaves that reserve out."""
    held_mib: int = 0
    """What the processes that keep running hold."""
    holders: tuple[Holder, ...] = ()
    assumption: str = ""
    """What had to be assumed of its free memory."""
    is_unified: bool = False
    """Whether it shares the host's memory."""


@dataclass(frozen=True)
class LaunchGpus:
    """The GPUs of one launch on one node."""

    visible: list[GpuRoom]
    """All the GPUs that it could use, in the order in which it would take them."""
    used: list[GpuRoom]
    """Those that it would take with its flags. Empty on a CPU, and where they are unknown."""
    assumption: str = ""
    """What was guessed of the GPUs or their free memory, in words that follow `This assumes that`."""


def launch_gpus(spec: ServerSpec, node: NodeState, install: Install, replaced: list[Server]) -> LaunchGpus:
    choice = choose_gpus(spec, node, install, replaced)
    rooms = {gpu.index: room for gpu in node.gpus if (room := _room(gpu, node, replaced))}
    visible = [rooms[gpu.index] for gpu in choice.usable if gpu.index in rooms]
    used = [rooms[gpu.index] for gpu in choice.taken if gpu.index in rooms]
    if choice.why_unknown or len(used) < max(choice.needed, len(choice.taken)):
        return LaunchGpus(visible, [])
    assumption = choice.assumption or next((room.assumption for room in used if room.assumption), "")
    if spec.engine.checks.takes_kept_weights(install.settings) and any(room.held_mib for room in used):
        # The daemons that keep them look like any other Python process.
        assumption = "none of the memory in use is its own weights, kept there by a daemon"
    return LaunchGpus(visible, used, assumption)


def _room(gpu: Gpu, node: NodeState, replaced: list[Server]) -> GpuRoom | None:
    """None where the driver does not give the GPU's memory."""
    if not gpu.total_mib or gpu.free_mib is None or gpu.used_mib is None:
        return None
    replaced_ids = {server.id for server in replaced}
    leaving = [holder for holder in gpu.holders if holder.server in replaced_ids]
    staying = [holder for holder in gpu.holders if holder.server not in replaced_ids]
    freed_mib = sum(holder.mib or 0 for holder in leaving)
    assumption = ""
    # Where the driver gives no size, or process ids that are not ours, memory without an owner may be the old server's.
    has_no_size = any(holder.mib is None for holder in leaving)
    is_unseen = any(server.alive and not node.gpus_of(server) for server in replaced)
    if (has_no_size or is_unseen) and gpu.unattributed_mib:
        freed_mib += gpu.unattributed_mib
        staying = [holder for holder in staying if holder.title]
        assumption = "the memory without a known owner is the running server's"
    if gpu.unified:
        assumption = "the host's own use of the memory that it shares with the GPU stays as it is"
    freed_mib = min(freed_mib, gpu.used_mib)
    held_mib = gpu.used_mib - freed_mib
    return GpuRoom(
        gpu.index,
        gpu.name or "",
        gpu.total_mib,
        gpu.free_mib + freed_mib,
        held_mib,
        tuple(staying),
        assumption,
        bool(gpu.unified),
    )
