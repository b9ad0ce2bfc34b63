"""How vLLM divides a GPU: its share of the whole card holds the weights, the activations and the cache."""

import math
import re

from servedeck.backends.engines.flags import is_off
from servedeck.backends.engines.json_flags import json_flag
from servedeck.backends.engines.model_config import ModelConfig
from servedeck.backends.engines.sizing import torch_types
from servedeck.backends.engines.sizing.cache import CacheTypes
from servedeck.backends.engines.sizing.inputs import EarlierRun, LaunchInputs
from servedeck.backends.engines.sizing.model import GIB, Model
from servedeck.backends.engines.sizing.rule import (
    ZERO,
    Allocation,
    Costs,
    GibRange,
    Measured,
    MemoryRule,
    Overhead,
    Saving,
    logged_token_bytes,
    parallel_settings,
    weights_do_not_fit,
)
from servedeck.backends.engines.sizing.weights import Layout, Loading
from servedeck.backends.engines.topology import parallel_size
from servedeck.backends.engines.vllm import releases
from servedeck.backends.engines.vllm.blocks import Blocks, batched_tokens, most_requests
from servedeck.backends.engines.vllm.flags import SHARE, parse_length
from servedeck.backends.protocol.engines import Settings
from servedeck.profiles.values import flag_name, number

HOST_CACHE = "VLLM_CPU_KVCACHE_SPACE"
OLD_HOST_SHARE = 0.5
"""The share of a NUMA node that each rank's cache takes on a CPU. Before 0.20, no flag changes it."""
EXTENSIBLE_MARGIN_GIB = 1
SAMPLER_BYTES = 16
SORTING_SAMPLER_BYTES = 40
"""Both are bytes for each request and each token of the vocabulary. Before 0.17, top-k sorts, which takes more."""
_NOT_MODELLED = re.compile(
    r"enable_lora|(decode|prefill)_context_parallel_size|enable_eplb|kv_sharing_fast_prefill|offload_\w+"
    r"|kv_cache_dtype_skip_layers|enable_elastic_ep|num_gpu_blocks_override"
)


def _total_gib(inputs: LaunchInputs) -> float:
    """The memory that gpu-memory-utilization is a share of. On a CPU, that is a whole NUMA node for each rank."""
    return inputs.numa_node_gib if inputs.is_on_host and inputs.numa_node_gib else inputs.device.total


def _fixed_cache_gib(inputs: LaunchInputs) -> float | None:
    if inputs.is_on_host:
        if given_gib := number(inputs.env.get(HOST_CACHE)):
            return given_gib
        if inputs.is_before(0, 20):
            return OLD_HOST_SHARE * _total_gib(inputs)
    given = parse_length(inputs.settings.get("kv_cache_memory_bytes"))
    return given / GIB if given else None


def _sizes_cache_last(inputs: LaunchInputs) -> bool:
    if inputs.is_before(*releases.EXTENSIBLE_CACHE) or is_off(inputs.settings, "enable_extensible_kv_cache"):
        return False
    return not (inputs.is_on_host or _fixed_cache_gib(inputs))


def _default_share(inputs: LaunchInputs) -> float:
    if _sizes_cache_last(inputs):
        return 1
    return releases.OLD_DEFAULT_SHARE if inputs.is_before(*releases.HIGHER_DEFAULT_SHARE) else releases.DEFAULT_SHARE


def _share(inputs: LaunchInputs) -> float:
    return number(inputs.settings.get(SHARE)) or _default_share(inputs)


def _allowance(inputs: LaunchInputs, cuda_context: float) -> float:
    """The GiB that vLLM allows itself for the weights, the activations and the cache together."""
    device = inputs.device
    asked = _share(inputs) * _total_gib(inputs)
    if inputs.is_on_host:  # all that the process holds counts against it
        return asked - cuda_context
    return min(asked, device.free - cuda_context - EXTENSIBLE_MARGIN_GIB) if _sizes_cache_last(inputs) else asked


def _given_length(inputs: LaunchInputs) -> int | None:
    """The context length that must fit. None if the engine is told to shorten it to what fits."""
    given = inputs.settings.get("max_model_len")
    return inputs.model.longest_context if given is None else parse_length(given)


class VllmMemory(MemoryRule):
    context_field = "max_model_len"
    layout_fields = re.compile(
        r"model|revision|\w+_parallel_size|enable_expert_parallel|kv_cache_dtype|dtype|quantization|cpu_offload_gb"
        r"|(speculative_config|hf_overrides)(\..*)?|language_model_only|enable_lora"
    )
    overhead_fields = re.compile(
        r"enforce_eager|max_num_\w+|(compilation_config|limit_mm_per_prompt|mm_\w+)(\..*)?|\w*cudagraph\w*"
        r"|optimization_level|attention_backend"
    )

    def config_overrides(self, settings: Settings) -> ModelConfig:
        return json_flag(settings, "hf_overrides")

    def uses_host_memory(self, settings: Settings, env: dict[str, str], has_gpus: bool) -> bool:
        return HOST_CACHE in env and not has_gpus

    def layout(self, settings: Settings, model: Model) -> Layout:
        """Data-parallel replicas share one copy of the experts."""
        tensor = parallel_size(settings, "tensor_parallel_size")
        replicas = parallel_size(settings, "data_parallel_size")
        return Layout(tensor, tensor, tensor * replicas, parallel_size(settings, "pipeline_parallel_size"), replicas)

    def loading(self, inputs: LaunchInputs) -> Loading:
        method = str(json_flag(inputs.settings, "speculative_config").get("method"))
        return Loading(
            is_float32=torch_types.model_bytes(inputs) == 4,
            quantization=str(inputs.settings.get("quantization") or ""),
            loads_prediction_layers=method.endswith("mtp") and inputs.draft is None,
            loads_encoders=not inputs.settings.get("language_model_only"),
        )

    def weights(self, inputs: LaunchInputs, model: Model, stage: int) -> float:
        offloaded = number(inputs.settings.get("cpu_offload_gb")) if model is inputs.model else 0
        return max(0, super().weights(inputs, model, stage) - (offloaded or 0))

    def cache_types(self, inputs: LaunchInputs) -> CacheTypes:
        settings = inputs.settings
        config = inputs.model.config
        size = torch_types.cache_bytes(inputs)
        if size == 1 and inputs.is_on_host and inputs.is_before(0, 21):  # it warns, and keeps the model's type
            size = torch_types.model_bytes(inputs)
        convolution = torch_types.element_bytes(settings.get("mamba_cache_dtype")) or torch_types.model_bytes(inputs)
        named = [
            settings.get("mamba_ssm_cache_dtype"),
            config.get("mamba_ssm_cache_dtype"),
            config.get("mamba_ssm_dtype"),
        ]
        if config.get("model_type") == "nemotron_h":
            named.append("float16" if inputs.is_before(0, 20) else "float32")
        recurrent = next(filter(None, map(torch_types.element_bytes, named)), convolution)
        return CacheTypes(size, size, convolution, recurrent)

    def assumptions(self, inputs: LaunchInputs) -> list[str]:
        given = [field for field, value in inputs.settings.items() if value is True or value not in (None, False, 1)]
        fields = [field for field in given if _NOT_MODELLED.fullmatch(field)]
        if not self.loading(inputs).is_known_for(inputs.model):
            fields.append("quantization")
        assumptions = [f"{flag_name(field)} changes nothing in memory" for field in fields]
        if inputs.env.get("VLLM_MLA_DISABLE", "0") != "0":
            assumptions.append("VLLM_MLA_DISABLE changes nothing in memory")
        if inputs.model.shape and not (inputs.model.longest_context or "max_model_len" in inputs.settings):
            assumptions.append("the cache holds the model's longest request, which its config does not give")
        return assumptions if inputs.version else [*assumptions, "this is vLLM 0.35 or later"]

    def overhead(self, inputs: LaunchInputs) -> Overhead:
        if inputs.is_on_host:
            return Overhead(cuda_context=GibRange(0.5, 2))
        model = inputs.model
        layout = self.layout(inputs.settings, model)
        step = batched_tokens(inputs) * (model.hidden_size or 8192) * 2 / GIB  # one tensor of hidden states
        sampler_bytes = SORTING_SAMPLER_BYTES if inputs.is_before(0, 17) else SAMPLER_BYTES
        sampler = most_requests(inputs) * (model.vocabulary or 262144) * sampler_bytes / GIB
        low = 0.1 + 4 * step
        high = 0.4 + max(sampler, 30 * step)
        if layout.tensor * layout.pipeline * layout.replicas > 1:  # NCCL's buffers count against the share
            high += 2.2
        if model.is_multimodal and self.loading(inputs).loads_encoders:
            high += 3
        graphs = ZERO
        if not inputs.settings.get("enforce_eager"):
            graphs = GibRange(0.1, 1.5 if inputs.device.total < 40 else 3)
        if inputs.is_before(0, 20):
            return Overhead(GibRange(0.25, 0.6), GibRange(low, high), graphs)
        return Overhead(GibRange(0.25, 0.6), GibRange(low + graphs.low, high + graphs.high))

    def measure(self, earlier: EarlierRun) -> Measured:
        inputs = earlier.inputs
        memory = earlier.report.memory
        has_known_allowance = inputs.knows_free_memory or not _sizes_cache_last(inputs)
        activations = None
        if memory.weights and memory.kv and has_known_allowance and not (inputs.is_on_host or _fixed_cache_gib(inputs)):
            allowance = _allowance(inputs, self.overhead(inputs).cuda_context.middle)
            activations = max(0, allowance - memory.weights - memory.kv)
        return Measured(memory.weights, logged_token_bytes(earlier), activations=activations)

    def allocate(self, inputs: LaunchInputs, costs: Costs) -> Allocation:
        device = inputs.device
        free = device.free - costs.cuda_context
        weights = costs.weights + costs.draft_weights
        if weights >= free:
            return weights_do_not_fit(weights, free)
        allowance = _allowance(inputs, costs.cuda_context)
        if allowance > free and not inputs.is_on_host:
            why = f"It asks for {_share(inputs):g} of the GPU, which is {allowance:.1f} GiB, and {free:.1f} are free."
            return Allocation("gpu_occupied", why, weights=weights)
        kv = _fixed_cache_gib(inputs) or allowance - weights - costs.activations
        if kv <= 0:
            why = f"Weights and activations take {weights + costs.activations:.1f} of its {allowance:.1f} GiB."
            return Allocation("kv_budget_too_small", why, weights=weights)
        if not costs.cache.token_bytes:
            return Allocation("unknown", "It has no attention layers.", weights=weights)
        blocks = Blocks.of(inputs, costs, kv)
        length = _given_length(inputs) or blocks.longest_request(inputs.model.longest_context)
        tokens = blocks.logged_tokens(length)
        left = free - weights - costs.activations - kv
        if blocks.requests(length) < 1:
            need = blocks.bytes_for(length) / GIB
            why = f"One request of {length:,} tokens takes {need:.2f} GiB, and the cache has {kv:.2f}."
            is_guess = bool(costs.cache.window_bytes or costs.cache.state_bytes)  # releases group these differently
            return Allocation("context_exceeds_kv", why, tokens, weights, kv, is_guess=is_guess)
        if left < 0:
            why = f"With a cache of {kv:.1f} GiB it needs {-left:.1f} more than are free."
            if inputs.is_on_host:
                why += f" env.{HOST_CACHE} sets the cache's GiB."
            return Allocation("oom_runtime", why, tokens, weights, kv, is_guess=True)
        if left < costs.graphs:
            why = f"The cache leaves {left:.1f} GiB, and graphs need {costs.graphs:.1f}."
            return Allocation("oom_graph_capture", why, tokens, weights, kv, is_guess=True)
        return Allocation("fits", "", tokens, weights, kv)

    def context(self, inputs: LaunchInputs, allocation: Allocation) -> int | None:
        return _given_length(inputs) or min(allocation.tokens, inputs.model.longest_context or 0) or None

    def requests(self, inputs: LaunchInputs, costs: Costs, allocation: Allocation, length: int) -> int:
        return min(most_requests(inputs), int(Blocks.of(inputs, costs, allocation.kv).requests(length)))

    def settings_for_gpus(self, inputs: LaunchInputs, count: int) -> list[Settings]:
        splits = parallel_settings(inputs.model, count, "tensor_parallel_size", "pipeline_parallel_size")
        return [{"data_parallel_size": None, **sizes} for sizes in splits]

    def best_share(self, inputs: LaunchInputs, costs: Costs) -> Settings:
        if _sizes_cache_last(inputs):
            return {SHARE: None}
        highest = math.floor((inputs.device.free - costs.cuda_context - costs.graphs) / _total_gib(inputs) * 100) / 100
        return {SHARE: min(highest, 0.95)} if highest > 0 else {}

    def savings(self, inputs: LaunchInputs) -> list[Saving]:
        return torch_types.eight_bit_savings(inputs, cache_type="fp8")
