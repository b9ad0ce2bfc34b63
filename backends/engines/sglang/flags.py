"""SGLang's flags: spellings, renames and defaults."""

import re

from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.engines.flags import FlagRules
from servedeck.backends.engines.sglang.overrides import OVERRIDES
from servedeck.backends.engines.sglang.topology import attention_replicas
from servedeck.backends.engines.syntax import Syntax
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.report import Report
from servedeck.profiles.values import Flags, whole

DEFAULT_PORT = 30000
DECODE_LOG_INTERVAL = 40
FRACTION = "mem_fraction_static"
LONGER_CONTEXT = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
_SYNTAX = Syntax(
    aliases={
        "model": "model-path",
        "tensor-parallel-size": "tp-size",
        "data-parallel-size": "dp-size",
        "pipeline-parallel-size": "pp-size",
        "expert-parallel-size": "ep-size",
        "ep": "ep-size",
        "nccl-init-addr": "dist-init-addr",
        "speculative-draft-model": "speculative-draft-model-path",
        # Not aliases but prefixes that argparse resolves; common enough to be known without a catalog.
        "tp": "tp-size",
        "dp": "dp-size",
        "mem-fraction": "mem-fraction-static",
        "context-len": "context-length",
        "speculative-algo": "speculative-algorithm",
    },
    positional="model-path",
    repeatable=frozenset({"prefill", "decode"}),
)

RENAMES = {
    "cuda-graph-max-bs": "cuda-graph-max-bs-decode",
    "cuda-graph-bs": "cuda-graph-bs-decode",
    "disable-cuda-graph": "disable-decode-cuda-graph disable-prefill-cuda-graph",
    "enable-dp-attention": "attn-dp-size",
    "disable-piecewise-cuda-graph": "disable-prefill-cuda-graph",
    "enforce-piecewise-cuda-graph": "cuda-graph-backend-prefill=breakable",
    "enable-piecewise-cuda-graph": "cuda-graph-backend-prefill=breakable",
    "piecewise-cuda-graph-max-tokens": "cuda-graph-max-bs-prefill",
    "piecewise-cuda-graph-tokens": "cuda-graph-bs-prefill",
    "nsa-prefill-backend": "dsa-prefill-backend",
    "nsa-decode-backend": "dsa-decode-backend",
    "enable-ep-moe": "ep-size",
    "enable-deepep-moe": "moe-a2a-backend=deepep",
    "enable-flashinfer-cutlass-moe": "moe-runner-backend=flashinfer_cutlass",
    "enable-flashinfer-trtllm-moe": "moe-runner-backend=flashinfer_trtllm",
    "enable-flashinfer-allreduce-fusion": "flashinfer-allreduce-fusion-backend=auto",
    "max-loras-per-batch": "max-device-loras",
    "max-loaded-loras": "max-host-loras",
    "lora-eviction-policy": "device-lora-eviction-policy",
    "stream-output": "incremental-streaming-output",
}

_DEFAULTS: Settings = {
    **dict.fromkeys(("tp_size", "dp_size", "pp_size", "ep_size", "attn_dp_size", "nnodes", "page_size"), 1),
    **dict.fromkeys(("dtype", "kv_cache_dtype", "load_format", "moe_runner_backend"), "auto"),
    **dict.fromkeys(
        [
            "model_path",
            "tokenizer_path",
            "served_model_name",
            "revision",
            "chat_template",
            "quantization",
            "context_length",
            "mem_fraction_static",
            "max_running_requests",
            "max_total_tokens",
            "chunked_prefill_size",
            "attention_backend",
            "cuda_graph_max_bs",
            "cuda_graph_max_bs_decode",
            "dist_init_addr",
            "reasoning_parser",
            "tool_call_parser",
            "api_key",
            "lora_paths",
            "speculative_algorithm",
            "speculative_draft_model_path",
            "speculative_num_steps",
            "speculative_eagle_topk",
            "speculative_num_draft_tokens",
            "disaggregation_ib_device",
        ]
    ),
    "host": "127.0.0.1",
    "port": DEFAULT_PORT,
    "device": "cuda",
    "node_rank": 0,
    "sleep_on_idle": False,
    "schedule_policy": "fcfs",
    "decode_log_interval": DECODE_LOG_INTERVAL,
    "watchdog_timeout": 300,
    "moe_a2a_backend": "none",
    "disaggregation_mode": "null",
    "disaggregation_transfer_backend": "mooncake",
    "json_model_override_args": "{}",
}

_FEATURES = {
    "hicache_": "enable_hierarchical_cache",
    "speculative_": "speculative_algorithm",
    "disaggregation_": "disaggregation_mode",
    "expert_distribution_": "expert_distribution_recorder_mode",
}
"""Settings, by their prefix, that the engine fills in although the feature that they belong to is off."""
_ALWAYS_DERIVED = ("cuda_graph_bs", "cuda_graph_config", "piecewise_cuda_graph_tokens", "disable_piecewise_cuda_graph")


class SGLangFlags(FlagRules):
    """SGLang's flags, of which its log shows the resolved values and not those that were typed."""

    syntax = _SYNTAX
    model_flags = {
        "model": ("model-path", "model"),
        "draft": ("speculative-draft-model-path", "speculative-draft-model"),
    }
    key_flags = (
        "mem_fraction_static",
        "tp_size",
        "max_running_requests",
        "context_length",
        "cuda_graph_max_bs",
        "cuda_graph_max_bs_decode",
        "chunked_prefill_size",
        "attention_backend",
        "speculative_algorithm",
        "speculative_num_steps",
    )
    defaults = _DEFAULTS
    renames = RENAMES
    volatile = frozenset({"random_seed", "nccl_port"})
    overrides = OVERRIDES
    config_flag = "config"
    telltale_flags = re.compile(
        r"model_path|mem_fraction\w*|[tdpe]p(_size)?|context_length|max_(running_requests|total_tokens)|enable_metrics"
        r"|chunked_prefill_size|\w*cuda_graph\w*|speculative_(?!config)\w+|disaggregation_\w+|\w*radix\w*|page_size"
    )

    def effective_as_flags(self, report: Report) -> Settings:
        """With DP attention, the log has one group's share of what the flags give in total."""
        settings = report.effective
        groups = attention_replicas(report.flags)
        if groups == 1:
            return settings
        settings.pop("schedule_conservativeness", None)
        for field in ("chunked_prefill_size", "max_running_requests"):
            if whole(settings.get(field)) > 0:
                settings[field] = whole(settings[field]) * groups
        return settings

    def reproduce(self, report: Report, catalog: Catalog | None) -> Flags:
        flags = super().reproduce(report, catalog)
        if report.flags.get("enable_dp_attention"):  # the engine divides these again
            flags.pop("schedule-conservativeness", None)
            chunk = whole(report.flags.get("chunked_prefill_size"))
            flags["chunked-prefill-size"] = chunk * attention_replicas(report.flags)
        return flags

    def _is_derived(self, field: str, report: Report) -> bool:
        if field in ("tokenizer_path", "served_model_name"):
            return bool(report.flags[field] == report.flags.get("model_path"))
        was_given = report.flags.get(f"_{field}_explicitly_set")
        if was_given is not None:
            return not was_given
        for prefix, switch in _FEATURES.items():
            if field.startswith(prefix) and report.flags.get(switch) in (None, False, "null"):
                return True
        return field in _ALWAYS_DERIVED or super()._is_derived(field, report)
