"""How llama-server spreads over GPUs."""

import re

from servedeck.backends.engines.llamacpp.flags import DEFAULT_SLOTS
from servedeck.backends.engines.topology import GpuId, Parallelism, Placement, Topology
from servedeck.backends.protocol.engines import Settings
from servedeck.profiles.values import number, whole

_VARIABLES = {
    "device": "LLAMA_ARG_DEVICE",
    "gpu_layers": "LLAMA_ARG_N_GPU_LAYERS",
    "split_mode": "LLAMA_ARG_SPLIT_MODE",
    "tensor_split": "LLAMA_ARG_TENSOR_SPLIT",
    "main_gpu": "LLAMA_ARG_MAIN_GPU",
}


class LlamaTopology(Topology):
    """One server, which takes the GPUs that it finds, and runs on the CPU where it finds none."""

    def parallelism(self, settings: Settings) -> Parallelism:
        context = whole(settings.get("ctx_size")) or None
        return Parallelism(gpus=None, context=context, batch=whole(settings.get("parallel"), DEFAULT_SLOTS))

    def placement(self, settings: Settings, env: dict[str, str], visible: int) -> Placement:
        chosen = {field: settings.get(field, env.get(variable)) for field, variable in _VARIABLES.items()}
        if chosen["device"] == "none" or number(chosen["gpu_layers"]) == 0:
            return Placement()
        usable: list[GpuId] = list(range(visible))
        if chosen["device"]:
            numbers = [re.fullmatch(r"CUDA(\d{1,4})", name.strip()) for name in str(chosen["device"]).split(",")]
            if not all(numbers):
                return Placement(why_unknown="Only devices named CUDA0, CUDA1 and so on can be matched to GPUs.")
            usable = [int(found[1]) for found in numbers if found]
        taken = usable
        if chosen["split_mode"] == "none":
            main = max(0, whole(chosen["main_gpu"]))
            taken = usable[main : main + 1]
        elif chosen["tensor_split"]:
            shares = re.split("[,/]", str(chosen["tensor_split"]))
            taken = [device for device, share in zip(usable, shares, strict=False) if number(share)] or usable
        return Placement(usable, taken, needs_all=bool(chosen["device"]))
