"""vLLM's flags: spellings, renames, defaults, and why it changes some."""

import re
from typing import Any

from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.engines.flags import FlagRules
from servedeck.backends.engines.json_flags import json_flag
from servedeck.backends.engines.overrides import Override
from servedeck.backends.engines.reading.patterns import any_case
from servedeck.backends.engines.syntax import Syntax
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.report import Report
from servedeck.profiles.values import Flags

DEFAULT_PORT = 8000
SHARE = "gpu_memory_utilization"
RENAMES = {
    "mem-fraction-static": "gpu-memory-utilization",
    "tp": "tensor-parallel-size",
    "tp-size": "tensor-parallel-size",
    "context-length": "max-model-len",
    "disable-log-requests": "enable-log-requests=false",
}
_SHORT = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "dpl": "data-parallel-size-local",
    "dpn": "data-parallel-rank",
    "dpr": "data-parallel-start-rank",
    "dpa": "data-parallel-address",
    "dpp": "data-parallel-rpc-port",
    "dpb": "data-parallel-backend",
    "dph": "data-parallel-hybrid-lb",
    "dpe": "data-parallel-external-lb",
    "pcp": "prefill-context-parallel-size",
    "dcp": "decode-context-parallel-size",
    "ep": "enable-expert-parallel",
    "q": "quantization",
    "n": "nnodes",
    "r": "node-rank",
    "sc": "speculative-config",
    "cc": "compilation-config",
    "ac": "attention-config",
    "asc": "api-server-count",
}
_OVERRIDES = (
    Override("max_num_batched_tokens|max_num_seqs", inferred="From the GPU's size."),
    Override(
        "max_model_len",
        logged=any_case(r"Auto-fit max_model_len"),
        inferred="From the model's config.",
    ),
    Override(
        "dtype",
        logged=any_case(r"casting", r"Falling back to torch"),
        inferred="From the checkpoint.",
    ),
    Override("block_size", logged=any_case(r"block size to")),
    Override(
        "compilation_config",
        logged=any_case(r"cudagraph_mode", r"CUDAGraphMode", r"Disabling CUDA Graphs", r"Truncating max_cudagraph"),
    ),
    Override(
        "enable_prefix_caching",
        logged=any_case(r"disabling (prefix caching|both)"),
        inferred="On by default for most models.",
    ),
    Override(
        "enable_chunked_prefill",
        logged=any_case(r"disabling (chunked|both)"),
        inferred="On by default for most models.",
    ),
    Override("async_scheduling", logged=any_case(r"Async scheduling")),
    Override("disable_custom_all_reduce", logged=any_case(r"Custom allreduce is disabled")),
    Override("quantization", inferred="From the checkpoint."),
)


class VllmFlags(FlagRules):
    """vLLM's flags, of which its log shows exactly those that were typed."""

    syntax = Syntax(
        aliases=_SHORT,
        short=frozenset(_SHORT),
        positional="model",
        writes_positional=True,
        repeatable=frozenset({"middleware"}),
        attached_letters={"O": "optimization-level"},
        negatable=re.compile(r"(?!(headless|grpc|disable-log-stats|aggregate-engine-logging)$).*"),
    )
    model_flags = {"model": ("model",)}
    key_flags = (
        "gpu_memory_utilization",
        "tensor_parallel_size",
        "max_model_len",
        "max_num_seqs",
        "max_num_batched_tokens",
    )
    defaults = {
        **dict.fromkeys(("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"), 1),
        **dict.fromkeys(("enforce_eager", "trust_remote_code", "disable_custom_all_reduce"), False),
        "kv_cache_dtype": "auto",
    }
    renames = RENAMES
    overrides = _OVERRIDES
    config_flag = "config"
    telltale_flags = re.compile(
        r"model|gpu_memory_utilization|max_(model_len|num_\w+)|enforce_eager|block_size|swap_space|uvicorn_\w+"
        r"|(speculative|compilation|kv_transfer)_config|enable_(prefix_caching|chunked_prefill|auto_tool_choice)"
    )

    def models(self, settings: Settings) -> dict[str, str]:
        models = super().models(settings)
        draft = json_flag(settings, "speculative_config").get("model")
        if isinstance(draft, str) and "/" in draft:
            models["draft"] = draft
        return models

    def reproduce(self, report: Report, catalog: Catalog | None) -> Flags:
        given = report.given or report.flags
        return {self.syntax.canonical(name, catalog): value for name, value in given.items() if value is not None}


def parse_length(value: Any) -> int | None:
    """`32k` is 32,000 and `32K` is 32,768."""
    found = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmMgGtT]?)", str(value))
    if not found:
        return None
    unit = found[2]
    power = ["", "k", "m", "g", "t"].index(unit.lower())
    scale: int = (1024 if unit.isupper() else 1000) ** power
    return int(float(found[1]) * scale)
