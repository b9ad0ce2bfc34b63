"""Which of a node's GPUs a launch would take: its container, then its variables, then its flags choose."""

from dataclasses import dataclass, field

from servedeck.backends.engines.topology import GpuId
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import Gpu, NodeState
from servedeck.backends.operations.install import Install
from servedeck.backends.operations.launch_env import VISIBLE_DEVICES, LaunchEnv, launch_env
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.backends.protocol.masking import MASK


@dataclass(frozen=True)
class GpuChoice:
    """The GPUs of one launch on one node."""

    usable: list[Gpu] = field(default_factory=list)
    """The GPUs that it can see, in the order in which it would take them."""
    taken: list[Gpu] = field(default_factory=list)
    needed: int = 0
    """The fewest GPUs that it can start with."""
    absent: list[str] = field(default_factory=list)
    """Names in its variables that match no GPU."""
    absent_from_container: list[str] = field(default_factory=list)
    assumption: str = ""
    """Empty where the choice is certain."""
    why_unknown: str = ""


def choose_gpus(spec: ServerSpec, node: NodeState, install: Install, replaced: list[Server]) -> GpuChoice:
    env = launch_env(spec, install)
    if install.has_cpu_build:
        return GpuChoice()
    if any(gpu.mig for gpu in node.gpus):
        return GpuChoice(why_unknown="They are split by MIG.")
    if env.variables.get(VISIBLE_DEVICES) == MASK:
        return GpuChoice(why_unknown=f"{VISIBLE_DEVICES} is hidden.")
    reachable, absent_from_container = _in_container(node, env)
    visible, absent = visible_gpus(reachable, env.variables.get(VISIBLE_DEVICES))
    placement = spec.engine.topology.placement(install.settings, env.variables, len(visible))
    assumption = env.assumption or _order_assumption(reachable, env)
    running = _gpus_of_same_command(spec, node, replaced)
    shows_choice = VISIBLE_DEVICES in env.variables or env.container_gpus is not None or placement.usable[:1] != [0]
    if env.assumption and running and not shows_choice:
        visible = [*running, *(gpu for gpu in visible if gpu not in running)]
        assumption = "it takes the GPUs of the running server"
    return GpuChoice(
        gpus_at(visible, placement.usable),
        gpus_at(visible, placement.taken),
        needed=len(placement.taken) if placement.needs_all else 0,
        absent=absent,
        absent_from_container=absent_from_container,
        assumption=assumption,
        why_unknown=placement.why_unknown,
    )


def _with_uuid(gpus: list[Gpu], start: str) -> Gpu | None:
    return next((gpu for gpu in gpus if start.startswith("GPU-") and (gpu.uuid or "").startswith(start)), None)


def _gpu_at(gpus: list[Gpu], device: GpuId) -> Gpu | None:
    if isinstance(device, str):
        return _with_uuid(gpus, device)
    return gpus[device] if 0 <= device < len(gpus) else None


def _named(gpus: list[Gpu], name: str) -> Gpu | None:
    return _gpu_at(gpus, int(name) if name.isdecimal() and len(name) < 9 else name)


def gpus_at(gpus: list[Gpu], devices: list[GpuId]) -> list[Gpu]:
    return [gpu for device in devices if (gpu := _gpu_at(gpus, device))]


def _in_container(node: NodeState, env: LaunchEnv) -> tuple[list[Gpu], list[str]]:
    """The container's GPUs, and the names that match none. They are in the node's order, however they were listed."""
    gpus = list(node.gpus)
    if env.container_gpus is None:
        return gpus, []
    named = {name: _named(gpus, name) for name in env.container_gpus if name not in ("none", "void")}
    return [gpu for gpu in gpus if gpu in named.values()], [name for name, gpu in named.items() if not gpu]


def visible_gpus(gpus: list[Gpu], listed: str | None) -> tuple[list[Gpu], list[str]]:
    """Applies CUDA_VISIBLE_DEVICES. CUDA stops at the first name that matches no GPU, which is returned too."""
    if listed is None:
        return gpus, []
    visible: list[Gpu] = []
    for name in map(str.strip, listed.split(",")):
        gpu = _named(gpus, name)
        if gpu is None:
            return visible, [] if name in ("", "-1") else [name]
        if gpu not in visible:
            visible.append(gpu)
    return visible, []


def _order_assumption(gpus: list[Gpu], env: LaunchEnv) -> str:
    """By default CUDA numbers the fastest GPU first, while NVML goes by the bus. That matters if the GPUs differ."""
    by_uuid = env.variables.get(VISIBLE_DEVICES, "").startswith("GPU-")
    are_alike = len({gpu.name for gpu in gpus if gpu.name}) < 2
    if are_alike or by_uuid or env.variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return ""
    return "CUDA numbers these unlike GPUs as nvidia-smi does, which `gpus` in the profile makes sure of"


def _gpus_of_same_command(spec: ServerSpec, node: NodeState, replaced: list[Server]) -> list[Gpu]:
    for server in replaced:
        if server.port == spec.port and server.record.argv[: len(spec.command)] == spec.masked_command:
            return node.gpus_of(server)
    return []
