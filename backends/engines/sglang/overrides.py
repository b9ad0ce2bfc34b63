"""The settings that SGLang chooses or changes, and why."""

from servedeck.backends.engines.model_config import ModelConfig
from servedeck.backends.engines.overrides import Inference, Override
from servedeck.backends.engines.reading.patterns import any_case
from servedeck.backends.protocol.engines import Settings
from servedeck.profiles.values import whole

_SPECULATING = "speculative_algorithm"
_NO_PIECEWISE_ARCHITECTURES = {
    "DeepseekV32ForCausalLM",
    "Qwen3NextForCausalLM",
    "GlmMoeDsaForCausalLM",
    "BailingMoeV2_5ForCausalLM",
    "LLaDAModelLM",
}
_NO_PIECEWISE_SWITCHES = [
    "enable_dp_attention",
    "enable_torch_compile",
    "lora_paths",
    "enable_lora",
    "dllm_algorithm",
    "cpu_offload_gb",
    "enable_hierarchical_cache",
    "enable_deterministic_inference",
    "enable_symm_mem",
    "enable_eplb",
    "expert_distribution_recorder_mode",
    "debug_cuda_graph",
]


def _why_no_piecewise(flags: Settings, model: ModelConfig | None) -> str | None:
    """0.5.11 turns these graphs off silently, and then logs that the operator did so."""
    if not flags.get("disable_piecewise_cuda_graph"):
        return None
    config = model or {}
    architectures = set(config.get("architectures") or ())
    conditions = {
        "the model's architecture": bool(_NO_PIECEWISE_ARCHITECTURES & architectures or config.get("index_topk")),
        "the model is multimodal, even when it serves only text": any(
            key in config for key in ("vision_config", "audio_config", "visual", "image_token_id")
        ),
        **{name.replace("_", "-"): bool(flags.get(name)) for name in _NO_PIECEWISE_SWITCHES},
        "pipeline parallelism": whole(flags.get("pp_size")) > 1,
        "context parallelism": whole(flags.get("attn_cp_size")) > 1,
        "the device is not CUDA": flags.get("device") not in (None, "cuda"),
        "moe-a2a-backend": flags.get("moe_a2a_backend") not in (None, "none"),
        "GGUF weights": "gguf" in (flags.get("load_format"), flags.get("quantization")),
        "prefill/decode disaggregation": flags.get("disaggregation_mode") not in (None, "null"),
        "moe-runner-backend": flags.get("moe_runner_backend") in ("flashinfer_trtllm", "flashinfer_mxfp4")
        and "GptOssForCausalLM" not in architectures,
    }
    found = [name for name, holds in conditions.items() if holds]
    if found or model is None:
        cause = "; ".join(found) or "probably the model, whose config could not be read"
        return f"Piecewise graphs are off: {cause}. This affects prefill only; decode graphs are separate."
    return None


def _why_no_prefill_graphs(flags: Settings, model: ModelConfig | None) -> str | None:
    if flags.get("disaggregation_mode") == "decode":
        return "A decode server captures no prefill graphs."
    return "Context parallelism turns prefill graphs off." if whole(flags.get("attn_cp_size")) > 1 else None


def _why_no_overlap(flags: Settings, model: ModelConfig | None) -> str | None:
    if not flags.get("disable_overlap_schedule"):
        return None
    if whole(flags.get("pp_size")) > 1:
        return "Pipeline parallelism rules it out."
    return "It needs a speculative-eagle-topk of 1." if whole(flags.get("speculative_eagle_topk")) > 1 else None


def _why_no_overlap_with_speculation(flags: Settings, model: ModelConfig | None) -> str | None:
    if flags.get("disable_overlap_schedule") and flags.get(_SPECULATING):
        return "Off with speculation in this version."
    return None


def _why_larger_pages(flags: Settings, model: ModelConfig | None) -> str | None:
    return "The attention backend requires it." if whole(flags.get("page_size")) > 1 else None


def _when_equal(field: str, value: object, text: str) -> Inference:
    return lambda flags, model: text if flags.get(field) == value else None


def _when_set(field: str, text: str) -> Inference:
    return lambda flags, model: text if flags.get(field) not in (None, False, "null", "none", 1) else None


OVERRIDES = (
    Override("disable_piecewise_cuda_graph", inferred=_why_no_piecewise, override="enforce-piecewise-cuda-graph=true"),
    Override(
        "cuda_graph_backend_prefill|disable_prefill_cuda_graph",
        logged=any_case(r"disabling .*prefill CUDA graph"),
        inferred=_why_no_prefill_graphs,
        override="cuda-graph-backend-prefill=breakable",
    ),
    Override(
        "cuda_graph_backend_decode|disable_decode_cuda_graph",
        inferred=_when_equal("disaggregation_mode", "prefill", "A prefill server captures no decode graphs."),
    ),
    Override(
        r"disable_(decode_)?cuda_graph|cuda_graph_backend_\w+",
        logged=any_case(r"^(WARNING \S+ )?Cuda graph is disabled"),
    ),
    Override("mem_fraction_static", inferred="From the GPU's size, less a reserve for graphs and activations."),
    Override(
        "cuda_graph_max_bs(_decode|_prefill)?|cuda_graph_bs",
        inferred="From the GPU's size, tp-size and the request limit.",
    ),
    Override(
        "chunked_prefill_size",
        logged=any_case(r"chunked prefill size is adjusted", r"turn off --chunked"),
        inferred=_when_set("enable_dp_attention", "Divided by the DP size under DP attention, even when given."),
    ),
    Override("chunked_prefill_size", inferred="From the GPU's size."),
    Override(
        "schedule_conservativeness", inferred=_when_set("enable_dp_attention", "Multiplied by 0.3 under DP attention.")
    ),
    Override("max_prefill_tokens", logged=any_case(r"Raising max_prefill_tokens")),
    Override(
        "attention_backend",
        logged=any_case(r"backend by default"),
        inferred="Chosen by GPU generation and attention type.",
    ),
    Override(
        "page_size",
        logged=any_case(r"page.size to", r"page_size from"),
        inferred=_why_larger_pages,
        override="attention-backend",
    ),
    Override("kv_cache_dtype", logged=any_case(r"Setting KV cache dtype")),
    Override(_SPECULATING, inferred=_when_set(_SPECULATING, "NEXTN is another name for EAGLE.")),
    Override("speculative_draft_model_path", inferred=_when_set(_SPECULATING, "An MTP model is its own draft.")),
    Override(
        "speculative_num_draft_tokens",
        logged=any_case(r"speculative_num_draft_tokens is adjusted"),
        inferred=_when_equal("speculative_eagle_topk", 1, "Steps + 1 when topk is 1, even when given."),
        override="speculative-num-steps",
    ),
    Override(
        "speculative_(num_steps|eagle_topk|num_draft_tokens)",
        inferred=_when_set(
            _SPECULATING, "Steps, topk and draft tokens default to 5, 4, 8 for Llama and Grok, else 3, 1, 4."
        ),
    ),
    Override(
        "max_running_requests",
        logged=any_case(r"running.requests (is reset|is capped|was reduced)"),
        inferred=_when_set(_SPECULATING, "48 under speculation when unset."),
    ),
    Override("max_running_requests", inferred="From the KV pool and the context length, for each DP rank."),
    Override("context_length", inferred="From the model's config."),
    Override(
        "disable_overlap_schedule",
        logged=any_case(r"Pipeline parallelism is incompatible", r"Spec v1.*topk"),
        inferred=_why_no_overlap,
    ),
    Override(
        "disable_overlap_schedule",
        logged=any_case(r"overlap schedule", r"Spec v1", r"Non-overlap"),
        inferred=_why_no_overlap_with_speculation,
        override="env.SGLANG_ENABLE_SPEC_V2=1",
    ),
    Override("enable_mixed_chunk", logged=any_case(r"Mixed chunked prefill is disabled")),
    Override(
        "ep_size",
        logged=any_case(r"expert parallel size is adjusted"),
        inferred=_when_set("moe_a2a_backend", "All-to-all MoE sets it to tp-size."),
    ),
    Override(
        "disable_radix_cache",
        logged=any_case(r"forced as chunk cache", r"Radix cache is disabled"),
        inferred=_when_equal("disaggregation_mode", "decode", "Off on a decode server."),
    ),
    Override(
        "max_total_tokens",
        logged=any_case(r"larger than the profiled"),
        override="mem-fraction-static",
    ),
)
