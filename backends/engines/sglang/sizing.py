"""How SGLang divides a GPU.

Its fraction is of the memory that is free before the weights. The weights and the pools take that much, and the rest
must hold the graphs and the activations.
"""

import math
import re

from servedeck.backends.engines.json_flags import json_flag
from servedeck.backends.engines.model_config import ModelConfig
from servedeck.backends.engines.sglang.default_fraction import (
    chunk_size,
    default_fraction,
    has_graphs,
    sizes_draft_with_model,
)
from servedeck.backends.engines.sglang.flags import FRACTION
from servedeck.backends.engines.sglang.gpu_kinds import is_hopper
from servedeck.backends.engines.sglang.memory import ACTIVATIONS_GIB, LAYOUT_FIELDS
from servedeck.backends.engines.sglang.topology import attention_replicas
from servedeck.backends.engines.sizing import families, torch_types
from servedeck.backends.engines.sizing.cache import SPARSE_FP8_LATENT_BYTES, Cache, CacheTypes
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
    parallel_settings,
    weights_do_not_fit,
)
from servedeck.backends.engines.sizing.weights import Layout, Loading
from servedeck.backends.engines.topology import parallel_size
from servedeck.backends.protocol.engines import Settings
from servedeck.profiles.values import flag_name, number, whole

WINDOW_POOL_RATIO = 0.8
STATE_POOL_RATIO = 0.9
COMFORTABLE_FRACTION = 0.88
STATES_FOR_A_REQUEST = 3
"""One recurrent state for the request, and two for the prefix cache. Its extra buffer takes up to two more."""
MOST_REQUESTS = 4096
MOST_SPECULATING_REQUESTS = 48
_OLD_WINDOW_POOL_FAMILIES = ("gptoss", "llama4", "gemma4", "gemma4unified")
"""Before 1.0, other models' windowed layers keep every token."""
_NOT_MODELLED = re.compile(
    r"enable_lora|lora_paths|offload_group_size|(attn_cp|dcp|moe_dp)_size|ep_num_redundant_experts|enable_hisparse"
    r"|torchao_config|enable_unified_memory|enable_memory_saver|pp_layer_partition|kt_\w+|encoder_only"
)


def _fraction(inputs: LaunchInputs, costs: Costs) -> float:
    given = number(inputs.settings.get(FRACTION))
    return round(default_fraction(inputs) + costs.default_share_offset, 3) if given is None else given


def _attends_with_fa3(inputs: LaunchInputs) -> bool:
    backend = inputs.settings.get("attention_backend")
    return backend == "fa3" if backend else is_hopper(inputs.device.name)


def _has_window_pool(inputs: LaunchInputs) -> bool:
    family = inputs.model.shape.family if inputs.model.shape else ""
    if inputs.settings.get("disable_hybrid_swa_memory"):
        return False
    if inputs.is_before(1, 0):
        return family in _OLD_WINDOW_POOL_FAMILIES
    return family != "gemma3n" and not (family == "gemma3" and _attends_with_fa3(inputs))


def _window_ratio(inputs: LaunchInputs, cache: Cache) -> float:
    """The tokens in the windowed layers' pool, for each token in the other layers'."""
    if not (cache.full_bytes and _has_window_pool(inputs)):
        return 1
    return number(inputs.settings.get("swa_full_tokens_ratio")) or WINDOW_POOL_RATIO


def _charged_for_draft(inputs: LaunchInputs, costs: Costs) -> float:
    """The bytes for each token that SGLang budgets for the draft.

    It takes the draft's layers to be as large as the model's, though it later allocates their real size.
    """
    cache = costs.cache
    shape = inputs.draft and inputs.draft.shape
    is_by_layers = str(inputs.settings.get("speculative_algorithm")).upper() in ("EAGLE", "EAGLE3", "STANDALONE")
    if shape and is_by_layers and costs.draft_token_bytes and cache.full_layers and not cache.window_layers:
        return cache.full_bytes / cache.full_layers * len(shape.layers)
    return costs.draft_token_bytes


def _state_slots(inputs: LaunchInputs, cache: Cache, budget: float) -> int:
    settings = inputs.settings
    replicas = attention_replicas(settings)
    if slots := whole(settings.get("max_mamba_cache_size")):
        return slots // replicas
    if settings.get("disable_radix_cache") and whole(settings.get("max_running_requests")):
        return whole(settings["max_running_requests"]) // replicas
    ratio = number(settings.get("mamba_full_memory_ratio")) or STATE_POOL_RATIO
    return int(budget * GIB * ratio / (1 + ratio) / cache.state_bytes)


def _extra_states(inputs: LaunchInputs) -> int:
    settings = inputs.settings
    overlaps = not settings.get("disable_overlap_schedule")
    strategy = settings.get("mamba_radix_cache_strategy") or settings.get("mamba_scheduler_strategy") or "auto"
    if strategy == "auto":
        family = inputs.model.shape.family if inputs.model.shape else ""
        can_buffer = not (inputs.is_before(0, 5, 14) or inputs.is_on_host or family in families.SHORT_CONVOLUTION)
        strategy = "extra_buffer" if can_buffer and (overlaps or whole(settings.get("page_size")) > 1) else "no_buffer"
    if strategy == "no_buffer":
        return 0
    return 2 if strategy == "extra_buffer" and overlaps else 1


def _requests_with_state(inputs: LaunchInputs, slots: int) -> int:
    if inputs.settings.get("disable_radix_cache"):
        return slots
    return slots // (STATES_FOR_A_REQUEST + _extra_states(inputs))


def _uncharged_bytes(inputs: LaunchInputs, cache: Cache) -> float:
    """The bytes for each token that older releases allocate but do not budget: the scales of a sparse 8-bit cache."""
    attentions = inputs.model.shape.attentions if inputs.model.shape else []
    is_sparse = bool(attentions) and bool(attentions[0].index_size)
    if not (is_sparse and inputs.is_before(0, 5, 17) and torch_types.cache_bytes(inputs) == 1):
        return 0
    return cache.full_layers * (SPARSE_FP8_LATENT_BYTES - attentions[0].key_size)


def _draft_embedding_gib(inputs: LaunchInputs, draft: Model, layout: Layout) -> float:
    """An EAGLE draft is built with an embedding that its files lack. Some releases size the pool before freeing it."""
    is_eagle = str(inputs.settings.get("speculative_algorithm")).upper().startswith("EAGLE")
    has_own = any(tensors.part == "embedding" for tensors in draft.files.tensors)
    if has_own or not (is_eagle and sizes_draft_with_model(inputs) and inputs.is_before(1, 0)):
        return 0
    elements = (draft.vocabulary or 0) * (draft.hidden_size or 0)
    return elements * torch_types.model_bytes(inputs) / layout.tensor / GIB


def _usable_fractions(free: float, weights: float, graphs: float) -> tuple[float, float]:
    lowest = math.floor(weights / free * 100 + 1) / 100
    highest = math.floor((1 - (graphs + ACTIVATIONS_GIB) / free) * 100) / 100
    return lowest, highest


class SGLangMemory(MemoryRule):
    layout_fields = LAYOUT_FIELDS
    overhead_fields = re.compile(
        r"\w*cuda_graph\w*|max_running_requests|speculative_\w+|\w*attention_backend|chunked_prefill_size|moe_\w+"
    )

    def first_settings(self, model: Model) -> Settings:
        return {"enable_metrics": True}

    def config_overrides(self, settings: Settings) -> ModelConfig:
        return json_flag(settings, "json_model_override_args")

    def layout(self, settings: Settings, model: Model) -> Layout:
        tensor = parallel_size(settings, "tp_size")
        groups = attention_replicas(settings)
        replicas = groups if groups > 1 else parallel_size(settings, "dp_size")
        return Layout(tensor, max(1, tensor // groups), tensor, parallel_size(settings, "pp_size"), replicas)

    def loading(self, inputs: LaunchInputs) -> Loading:
        settings = inputs.settings
        speculates = str(settings.get("speculative_algorithm")).upper() in ("NEXTN", "EAGLE")
        return Loading(
            is_float32=torch_types.model_bytes(inputs) == 4,
            quantization=str(settings.get("quantization") or ""),
            loads_prediction_layers=speculates and inputs.draft is None,
            loads_encoders=not (settings.get("language_only") or settings.get("language_model_only")),
        )

    def weights(self, inputs: LaunchInputs, model: Model, stage: int) -> float:
        in_files = super().weights(inputs, model, stage)
        if model is not inputs.model:
            return in_files + _draft_embedding_gib(inputs, model, self.layout(inputs.settings, inputs.model))
        return max(0, in_files - (number(inputs.settings.get("cpu_offload_gb")) or 0))

    def cache_types(self, inputs: LaunchInputs) -> CacheTypes:
        size = torch_types.cache_bytes(inputs)
        recurrent = inputs.settings.get("mamba_ssm_dtype") or inputs.model.config.get("mamba_ssm_dtype")
        recurrent_size = torch_types.element_bytes(recurrent) or 4
        return CacheTypes(size, size, recurrent=recurrent_size, allocates_for_sharing_layers=True)

    def assumptions(self, inputs: LaunchInputs) -> list[str]:
        fields = [field for field, value in inputs.settings.items() if value and _NOT_MODELLED.fullmatch(field)]
        if not self.loading(inputs).is_known_for(inputs.model):
            fields.append("quantization")
        if inputs.env.get("SGLANG_ENABLE_POST_CAPTURE_KV_SIZING"):
            fields.append("sizing the pool after capture")
        return [f"{flag_name(field)} changes nothing in memory" for field in fields]

    def overhead(self, inputs: LaunchInputs) -> Overhead:
        if inputs.is_on_host:
            return Overhead(cuda_context=GibRange(0.3, 2))  # its own processes, which start before it looks
        layout = self.layout(inputs.settings, inputs.model)
        cuda_context = GibRange(0.3, 0.9) if layout.tensor * layout.pipeline == 1 else GibRange(0.6, 2.2)
        most = 0.8  # the table of requests, and the attention backend's workspace
        if has_graphs(inputs.settings):
            most += 0.4 + min(2.4, chunk_size(inputs) / 4096)
            most += 2 if inputs.settings.get("speculative_algorithm") else 0
        return Overhead(cuda_context=cuda_context, graphs=GibRange(0.3, most))

    def measure(self, earlier: EarlierRun) -> Measured:
        report = earlier.report
        memory = report.memory
        fraction = number(report.flags.get(FRACTION))
        cuda_context = measured_cuda_context(earlier, self.overhead(earlier.inputs).cuda_context)
        has_loaded = memory.free_after_weights is not None and report.cause != "oom_weights"
        if not (has_loaded and memory.free_before and fraction) or earlier.inputs.is_on_host:
            return Measured(memory.weights if has_loaded else None, logged_token_bytes(earlier), cuda_context)
        is_sized_by_fraction = not report.flags.get("max_total_tokens") and not report.derived.get(
            "post_capture_kv_sizing"
        )
        if report.flags.get("speculative_algorithm") and not sizes_draft_with_model(earlier.inputs):
            is_sized_by_fraction = False
        left = memory.free_before * (1 - fraction)
        ran_out = report.cause in ("oom_graph_capture", "oom_runtime") and not earlier.came_up
        has_given_fraction = FRACTION in earlier.inputs.settings
        return Measured(
            memory.weights,
            logged_token_bytes(earlier),
            cuda_context,
            graphs=left - memory.free_at_ready if is_sized_by_fraction and memory.free_at_ready is not None else None,
            too_little_for_graphs=left if is_sized_by_fraction and ran_out else None,
            default_share_offset=0 if has_given_fraction else fraction - default_fraction(earlier.inputs),
        )

    def allocate(self, inputs: LaunchInputs, costs: Costs) -> Allocation:
        free = inputs.device.free - costs.cuda_context
        weights = costs.weights + costs.draft_weights
        if weights >= free:
            return weights_do_not_fit(weights, free)
        cache = costs.cache
        fraction = _fraction(inputs, costs)
        token_bytes = cache.full_bytes + cache.window_bytes * _window_ratio(inputs, cache)
        with_draft = sizes_draft_with_model(inputs)
        budget = free * fraction - (weights if with_draft else costs.weights)
        lowest, highest = _usable_fractions(free, weights, costs.graphs)
        usable = f" Usable fractions: {lowest:.2f} to {highest:.2f}." if lowest <= highest else ""
        if budget <= 0:
            why = f"A fraction of {fraction:g} is {free * fraction:.1f} GiB, and the weights take {weights:.1f}."
            is_guess = FRACTION not in inputs.settings
            return Allocation("kv_budget_too_small", why + usable, weights=weights, is_guess=is_guess)
        if not token_bytes:
            return Allocation("unknown", "It has no attention layers.", weights=weights)
        slots = _state_slots(inputs, cache, budget) if cache.state_bytes else 0
        state = slots * cache.state_bytes / GIB
        draft_bytes = _charged_for_draft(inputs, costs) if with_draft else 0
        tokens = int((budget - state) * GIB / (token_bytes + draft_bytes - _uncharged_bytes(inputs, cache)))
        tokens = min(tokens, whole(inputs.settings.get("max_total_tokens")) or tokens)
        tokens -= tokens % max(1, whole(inputs.settings.get("page_size")))
        if tokens <= 0 or (cache.state_bytes and not _requests_with_state(inputs, slots)):
            why = f"The {budget:.2f} GiB beside the weights do not hold one request."
            return Allocation("kv_budget_too_small", why + usable, weights=weights, is_guess=True)
        kv = tokens * (token_bytes + costs.draft_token_bytes) / GIB
        left = free - weights - state - kv
        if left < costs.graphs:
            why = f"The pool leaves {max(0, left):.1f} GiB, and graphs and workspaces need {costs.graphs:.1f}."
            return Allocation("oom_graph_capture", why + usable, tokens, weights, kv, state, is_guess=True)
        context = self._longest(inputs) or USEFUL_CONTEXT
        is_capped = bool(inputs.settings.get("max_total_tokens"))
        why = "" if is_capped or inputs.is_on_host else usable.strip()
        if tokens < context:
            why = f"The pool is shorter than the context of {context:,}, so longer requests are refused."
        elif left < costs.graphs + ACTIVATIONS_GIB and FRACTION in inputs.settings and not inputs.is_on_host:
            why = f"Little memory is left for long prefills.{usable}"
        is_cramped = tokens < min(context, USEFUL_CONTEXT) and not is_capped
        return Allocation("fits", why, tokens, weights, kv, state, is_cramped)

    def _longest(self, inputs: LaunchInputs) -> int | None:
        return whole(inputs.settings.get("context_length")) or inputs.model.longest_context

    def context(self, inputs: LaunchInputs, allocation: Allocation) -> int | None:
        longest = self._longest(inputs)
        return min(longest, allocation.tokens) if longest and allocation.tokens else longest

    def requests(self, inputs: LaunchInputs, costs: Costs, allocation: Allocation, length: int) -> int:
        settings = inputs.settings
        cache = costs.cache
        usual = MOST_SPECULATING_REQUESTS if settings.get("speculative_algorithm") else MOST_REQUESTS
        limits = [allocation.tokens // length]
        limits.append(max(1, whole(settings.get("max_running_requests"), usual) // attention_replicas(settings)))
        if cache.window:
            limits.append(int(allocation.tokens * _window_ratio(inputs, cache)) // min(length, cache.window))
        if cache.state_bytes:
            limits.append(_requests_with_state(inputs, round(allocation.state * GIB / cache.state_bytes)))
        return min(limits)

    def settings_for_gpus(self, inputs: LaunchInputs, count: int) -> list[Settings]:
        unset = dict.fromkeys(("dp_size", "attn_dp_size", "enable_dp_attention", "ep_size"))
        return [{**unset, **sizes} for sizes in parallel_settings(inputs.model, count, "tp_size", "pp_size")]

    def best_share(self, inputs: LaunchInputs, costs: Costs) -> Settings:
        free = inputs.device.free - costs.cuda_context
        if free <= 0:
            return {}
        lowest, highest = _usable_fractions(free, costs.weights + costs.draft_weights, costs.graphs)
        highest = min(highest, max(round(default_fraction(inputs), 2), COMFORTABLE_FRACTION, lowest + 0.04))
        return {FRACTION: round(highest, 2)} if lowest <= highest else {}

    def savings(self, inputs: LaunchInputs) -> list[Saving]:
        return torch_types.eight_bit_savings(inputs, cache_type="fp8_e4m3")
