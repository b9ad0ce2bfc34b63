"""How llama-server uses memory: weights, a cache of the size that is asked for, and compute buffers.

It spreads the layers over its GPUs by their free memory, so they are sized as one. What is left unset, it cuts to fit:
first the context, and then the layers on the GPU.
"""

import math
import re
from dataclasses import replace

from servedeck.backends.engines.flags import is_off
from servedeck.backends.engines.llamacpp.flags import DEFAULT_SLOTS, DEFAULT_UBATCH
from servedeck.backends.engines.sizing.cache import Cache, CacheTypes, cache_of
from servedeck.backends.engines.sizing.inputs import EarlierRun, LaunchInputs
from servedeck.backends.engines.sizing.model import GIB, Model
from servedeck.backends.engines.sizing.rule import (
    USEFUL_CONTEXT,
    Allocation,
    Costs,
    GibRange,
    Measured,
    MemoryRule,
    Overhead,
    Saving,
    logged_token_bytes,
    measured_cuda_context,
    weights_do_not_fit,
)
from servedeck.backends.engines.sizing.shape import UnknownShapeError
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.operations.models import Tensors
from servedeck.profiles.values import flag_name, whole

CELL_STEP = 256
FIT_TARGET_MIB = 1024
FIT_CONTEXT = 4096
FIRST_CONTEXT = 32768
_CACHE_BYTES = {
    "f32": 4,
    "f16": 2,
    "bf16": 2,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
    "iq4_nl": 18 / 32,
}
_NOT_MODELLED = re.compile(r"override_(tensor|kv)|tensor_split|mmproj|lora\w*|rpc|gpu_layers_draft|\w*spec\w*")
_DRAFT_FIELDS = ("spec_draft_model", "spec_draft_type_k", "spec_draft_type_v")


def _padded(cells: float) -> int:
    return math.ceil(cells / CELL_STEP) * CELL_STEP


def _slots(settings: Settings) -> int:
    return max(0, whole(settings.get("parallel"))) or DEFAULT_SLOTS


def _pools(settings: Settings) -> int:
    """How many separate KV caches there are. Slots share one, unless their number is given."""
    if settings.get("kv_unified"):
        return 1
    has_default_slots = whole(settings.get("parallel")) <= 0
    return 1 if has_default_slots and not is_off(settings, "kv_unified") else _slots(settings)


def _cells(settings: Settings, context: int) -> int:
    """The cache's size in tokens, rounded as llama.cpp rounds it."""
    pools = _pools(settings)
    return _padded(_padded(context) // pools) * pools


def _kv_gib(settings: Settings, cache: Cache, cells: int) -> float:
    pools = _pools(settings)
    window = cache.window * _slots(settings) // pools + whole(settings.get("ubatch_size"), DEFAULT_UBATCH)
    window_cells = cells if settings.get("swa_full") else _padded(min(cells // pools, window)) * pools
    return (cells * cache.full_bytes + window_cells * cache.window_bytes) / GIB


def _cache_types(key_type: object, value_type: object) -> CacheTypes:
    names = [str(key_type or "f16"), str(value_type or "f16")]
    for name in names:
        if name not in _CACHE_BYTES:
            raise UnknownShapeError(f"The size of a {name[:40]} cache is not known.")
    return CacheTypes(_CACHE_BYTES[names[0]], _CACHE_BYTES[names[1]], convolution=4, recurrent=4)


def _with_draft(inputs: LaunchInputs, costs: Costs) -> Cache:
    """Adds the draft's cache, which holds as many tokens as the model's but has types of its own."""
    if not (costs.draft_token_bytes and inputs.draft and inputs.draft.shape):
        return costs.cache
    settings = inputs.settings
    types = _cache_types(
        settings.get("spec_draft_type_k") or settings.get("cache_type_k_draft"),
        settings.get("spec_draft_type_v") or settings.get("cache_type_v_draft"),
    )
    draft = cache_of(inputs.draft.shape.layers, types)
    return replace(
        costs.cache,
        full_bytes=costs.cache.full_bytes + draft.full_bytes,
        window_bytes=costs.cache.window_bytes + draft.window_bytes,
        state_bytes=costs.cache.state_bytes + draft.state_bytes,
        window=max(costs.cache.window, draft.window),
    )


def _given_layers(settings: Settings) -> int | None:
    """The number of layers that the flags put on the GPU. None where the engine chooses."""
    layers = settings.get("gpu_layers")
    if layers == "all":
        return 1 << 16
    return whole(layers) if whole(layers, -1) >= 0 else None


def _share_on_gpus(inputs: LaunchInputs, model: Model) -> float:
    """The share of the layers that is on the GPUs. The output layer counts as one, and is put there first."""
    given = _given_layers(inputs.settings)
    if given is None or inputs.is_on_host or not model.layer_count:
        return 1
    return min(1, max(0, given - 1) / model.layer_count)


def _is_on_gpu(tensors: Tensors, inputs: LaunchInputs, model: Model) -> bool:
    settings = inputs.settings
    count = model.layer_count or 0
    if tensors.part == "embedding":  # it stays on the host, but is copied where it serves as the output too
        return not any(other.part == "head" for other in model.files.tensors)
    if tensors.layer is None or model is inputs.draft:
        return True
    if tensors.part == "experts" and (settings.get("cpu_moe") or tensors.layer < whole(settings.get("n_cpu_moe"))):
        return False
    if count and tensors.layer >= count:  # a prediction layer, which is not loaded
        return False
    layers_on_host = count * (1 - _share_on_gpus(inputs, model))  # these are the first ones
    return tensors.layer + 0.5 >= layers_on_host


class LlamaMemory(MemoryRule):
    formats = ("gguf",)
    context_field = "ctx_size"
    layout_fields = re.compile(
        r"(model|cache_type_[kv])(_draft)?|spec_draft_(model|type_[kv])|gpu_layers|(n_)?cpu_moe|override_tensor"
        r"|swa_full"
    )
    overhead_fields = re.compile(r"u?batch_size|flash_attn|ctx_size|parallel")

    def first_settings(self, model: Model) -> Settings:
        """Caps the context, since llama-server would otherwise fill the GPU with the model's longest."""
        context = min(FIRST_CONTEXT, model.longest_context or FIRST_CONTEXT)
        return {"ctx_size": context, "metrics": True, "verbosity": 4}

    def uses_host_memory(self, settings: Settings, env: dict[str, str], has_gpus: bool) -> bool:
        return not has_gpus or settings.get("device") == "none" or _given_layers(settings) == 0

    def weights(self, inputs: LaunchInputs, model: Model, stage: int) -> float:
        tensors = [one for one in model.files.tensors if inputs.is_on_host or _is_on_gpu(one, inputs, model)]
        return sum(one.bytes for one in tensors) / GIB

    def cache_types(self, inputs: LaunchInputs) -> CacheTypes:
        return _cache_types(inputs.settings.get("cache_type_k"), inputs.settings.get("cache_type_v"))

    def assumptions(self, inputs: LaunchInputs) -> list[str]:
        fields = [field for field, value in inputs.settings.items() if value and _NOT_MODELLED.fullmatch(field)]
        if inputs.draft:
            fields = [field for field in fields if field not in _DRAFT_FIELDS]
        names = [*map(flag_name, fields), *(name for name in inputs.env if name.startswith("LLAMA_ARG_"))]
        assumptions = [f"{name} changes nothing in memory" for name in names]
        if inputs.env.get("GGML_CUDA_ENABLE_UNIFIED_MEMORY"):
            assumptions.append("nothing spills into the host's memory")
        return assumptions

    def overhead(self, inputs: LaunchInputs) -> Overhead:
        settings = inputs.settings
        model = inputs.model
        step = whole(settings.get("ubatch_size"), DEFAULT_UBATCH) * 4 / GIB  # one float for each token of a step
        logits = step * ((model.vocabulary or 262144) + 2 * (model.hidden_size or 8192))
        cells = whole(settings.get("ctx_size")) or model.longest_context or 0
        heads = whole(model.config.get("attention.head_count"), 64)
        scores = step * cells * (heads if is_off(settings, "flash_attn") else 2)
        copies = 4 if len(inputs.devices) > 1 else 1  # pipelined GPUs keep several steps' inputs
        activations = GibRange(logits / max(1, len(inputs.devices)), logits + scores * copies + 0.2)
        if inputs.is_on_host:
            return Overhead(activations=activations)
        return Overhead(cuda_context=GibRange(0.2, 0.6), activations=activations)

    def measure(self, earlier: EarlierRun) -> Measured:
        """The weights are left out, since the files give them exactly.

        The log's figures are those of the fullest GPU.
        """
        inputs = earlier.inputs
        memory = earlier.report.memory
        cuda_context = measured_cuda_context(earlier, self.overhead(inputs).cuda_context)
        if not (earlier.is_same_model and earlier.came_up):
            return Measured(cuda_context=cuda_context)
        has_all_on_one_device = (memory.weights or 0) >= 0.9 * self.weights(inputs, inputs.model, 0)
        token_bytes = logged_token_bytes(earlier) if has_all_on_one_device else None
        return Measured(token_bytes=token_bytes, cuda_context=cuda_context, activations=memory.graphs)

    def allocate(self, inputs: LaunchInputs, costs: Costs) -> Allocation:
        count = len(inputs.devices)
        allocation = self._allocate_all(inputs, costs, sum(one.free - costs.overhead for one in inputs.devices))
        return replace(
            allocation,
            weights=allocation.weights / count,
            kv=allocation.kv / count,
            state=allocation.state / count,
            is_guess=True,  # a build without CUDA serves from the CPU, whatever it is told
        )

    def _allocate_all(self, inputs: LaunchInputs, costs: Costs, free: float) -> Allocation:
        settings = inputs.settings
        weights = costs.weights + costs.draft_weights
        keeps_cache_on_host = is_off(settings, "kv_offload") and not inputs.is_on_host
        share = 0 if keeps_cache_on_host else _share_on_gpus(inputs, inputs.model)
        cache = _with_draft(inputs, costs)
        state = share * _slots(settings) * cache.state_bytes / GIB
        may_cut = not is_off(settings, "fit")
        target = free - len(inputs.devices) * whole(settings.get("fit_target"), FIT_TARGET_MIB) / 1024
        cells = _cells(settings, whole(settings.get("ctx_size")) or inputs.model.longest_context or FIT_CONTEXT)
        why = ""
        if (
            may_cut
            and "ctx_size" not in settings
            and weights + state + share * _kv_gib(settings, cache, cells) > target
        ):
            cells = self._most_cells(settings, cache, (target - weights - state) / (share or 1), cells)
            why = f"The engine cuts the context to about {cells:,} tokens."
        kv = share * _kv_gib(settings, cache, cells)
        need = weights + state + kv
        is_short = bool(why) and cells < USEFUL_CONTEXT
        may_move_layers = may_cut and _given_layers(settings) is None and not inputs.is_on_host
        if need <= (target if may_move_layers else free):
            return Allocation("fits", why, cells, weights, kv, state, is_short)
        if inputs.is_on_host:  # the weights are mapped from their file, so this is slow and not fatal
            why = f"It needs {need:.1f} GiB, and the host has {max(0, free):.1f} free."
            return Allocation("unknown", why, cells, weights, kv, state)
        if may_move_layers:
            kept = max(0, target / need)
            spilled = (kv + state) * (1 - kept)
            if inputs.host_free is not None and spilled > inputs.host_free:
                why = (
                    f"A cache of {cells:,} tokens takes {kv + state:.1f} GiB, more than the GPU and the host can hold."
                )
                return Allocation("context_exceeds_kv", why, cells, weights, kv, state)
            why = f"Only about {kept:.0%} of it fits the GPU. The rest runs on the CPU, which is slow."
            return Allocation("fits", why, cells, weights * kept, kv * kept, state * kept, is_cramped=True)
        if weights >= free:
            return weights_do_not_fit(weights, free)
        why = f"A cache of {cells:,} tokens takes {kv + state:.1f} GiB, and the weights leave {free - weights:.1f}."
        return Allocation("context_exceeds_kv", why, cells, weights, kv, state)

    def _most_cells(self, settings: Settings, cache: Cache, gib: float, wanted: int) -> int:
        """The largest cache that fits into `gib`, between `fit-ctx` and `wanted` tokens."""
        least = min(wanted, whole(settings.get("fit_ctx"), FIT_CONTEXT))
        windows = _kv_gib(settings, cache, wanted) - wanted * cache.full_bytes / GIB
        fitting = int((gib - windows) * GIB / cache.full_bytes) if cache.full_bytes else wanted
        return max(least, min(wanted, fitting - fitting % CELL_STEP))

    def context(self, inputs: LaunchInputs, allocation: Allocation) -> int | None:
        cells = allocation.tokens or whole(inputs.settings.get("ctx_size"))
        limits = [cells // _pools(inputs.settings), inputs.model.longest_context]
        return min(filter(None, limits), default=None)

    def requests(self, inputs: LaunchInputs, costs: Costs, allocation: Allocation, length: int) -> int:
        return min(_slots(inputs.settings), allocation.tokens // length)

    def savings(self, inputs: LaunchInputs) -> list[Saving]:
        savings = []
        if not (inputs.settings.get("cache_type_k") or is_off(inputs.settings, "flash_attn")):
            cache_types = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}
            savings.append(Saving(cache_types, "An 8-bit cache can change answers."))
        if inputs.model.has_experts and not inputs.is_on_host:
            savings.append(Saving({"cpu_moe": True}, "The experts run on the CPU, which is slower."))
        return savings
