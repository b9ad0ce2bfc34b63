import json
import re
from typing import Any

from servedeck.backends.engines import remedies
from servedeck.backends.engines.base import PYTHON, SLEEPING, Counters, Engine, Json, Shape, series, total
from servedeck.backends.engines.catalog import DESCRIBE_PARSER
from servedeck.backends.engines.findings import Prediction, Problem, Reason, Severity
from servedeck.backends.engines.remedies import Override
from servedeck.backends.engines.syntax import Syntax
from servedeck.backends.engines.vllm import fixes
from servedeck.backends.protocol.report import Fix, Report, Traffic
from servedeck.profiles.values import Flags, number, whole

_SHORT = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "dpl": "data-parallel-size-local",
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
_SERIES = [
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "gpu_cache_usage_perc",
    "generation_tokens_total",
    "spec_decode_num_drafts_total",
    "spec_decode_num_accepted_tokens_total",
    "request_success_total",
]
_BY_GPU_SIZE = "From the GPU's size."
OVERRIDES = [
    Override("max_num_batched_tokens|max_num_seqs", "", _BY_GPU_SIZE),
    Override("max_model_len", "Auto-fit max_model_len", "From the model's config."),
    Override("dtype", "casting|Falling back to torch", "From the checkpoint."),
    Override("block_size", "block size to"),
    Override("compilation_config", "cudagraph_mode|CUDAGraphMode|Disabling CUDA Graphs|Truncating max_cudagraph"),
    Override("enable_prefix_caching", "disabling (prefix caching|both)", "On by default for most models."),
    Override("enable_chunked_prefill", "disabling (chunked|both)", "On by default for most models."),
    Override("async_scheduling", "Async scheduling"),
    Override("disable_custom_all_reduce", "Custom allreduce is disabled"),
    Override("quantization", "", "From the checkpoint."),
]


class Vllm(Engine):
    name = "vllm"
    title = "vLLM"
    command = ("vllm", "serve")
    entry = re.compile(
        rf"(?:{PYTHON})?(?:[^\x00]*/)?vllm\x00serve\x00"
        rf"|{PYTHON}-m\x00vllm\.entrypoints\.(?:openai\.api_server|cli\.main\x00serve)\x00"
    )
    port = 8000
    host = "0.0.0.0"
    package = "vllm"
    signature = re.compile(
        r"vllm[/:.]|vllm serve|vLLM|EngineCore|APIServer|VllmWorker|Avg generation throughput"
        r"|Capturing CUDA graph|GPU KV cache|api_server\.py"
    )
    launch_markers = ("non-default args: {", "vLLM API server version", "vLLM server version")
    landmarks = {
        "init": ("non-default args",),
        "weights": ("Starting to load model", "Loading model from scratch"),
        "compile": ("Starting torch.compile", "Using cache directory"),
        "kv_cache": ("Available KV cache memory", "GPU KV cache size"),
        "graph_capture": ("CUDA graphs (",),
        "warmup": ("init engine (profile",),
        "serving": ("Application startup complete",),
    }
    traffic_markers = ('"POST /', "Avg generation throughput")
    worker = r"VLLM::(Engine|Worker)"
    key_variable = "VLLM_API_KEY"
    model_flags = {"model": ("model",)}
    config_flag = "config"
    telltale_flags = re.compile(
        r"model|gpu_memory_utilization|max_(model_len|num_\w+)|enforce_eager|block_size|swap_space|uvicorn_\w+"
        r"|(speculative|compilation|kv_transfer)_config|enable_(prefix_caching|chunked_prefill|auto_tool_choice)"
    )
    syntax = Syntax(
        aliases=_SHORT,
        short=frozenset(_SHORT),
        positional="model",
        writes_positional=True,
        glued={"O": "optimization-level"},
        negatable=re.compile(r"(?!(headless|grpc|disable-log-stats|aggregate-engine-logging)$).*"),
    )
    catalog_script = (
        "try:\n from vllm.entrypoints.common.cli_args import make_arg_parser\n"
        "except ImportError:\n from vllm.entrypoints.openai.cli_args import make_arg_parser\n"
        "try:\n from vllm.utils.argparse_utils import FlexibleArgumentParser\n"
        "except ImportError:\n from vllm.utils import FlexibleArgumentParser\n"
        "parser = make_arg_parser(FlexibleArgumentParser())\n" + DESCRIBE_PARSER
    )
    catalog_env = {"VLLM_NO_USAGE_STATS": "1"}
    renames = fixes.RENAMES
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
    role_flags = re.compile(r"host|port|node_rank|headless|kv_transfer_config")
    info_routes = ("/v1/models",)
    owner = "vllm"
    rate_lifetime_s = 15
    request_fields = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    harmful_sleep = [{"path": "/is_sleeping", "pattern": SLEEPING}]

    def models(self, settings: Json) -> dict[str, str]:
        draft = _speculation(settings).get("model")
        return {**super().models(settings), **({"draft": draft} if isinstance(draft, str) and "/" in draft else {})}

    def role_of(self, settings: Json) -> str:
        return "follower" if settings.get("headless") else ""

    def ready_check(self, settings: Json) -> Json:
        if self.role_of(settings):
            joined = ("headless multiproc executor", "init engine (profile")
            return {"marker": joined, "announced": ("in headless mode", "non-default args")}
        return super().ready_check(settings)

    def across_nodes(self, rank: int, count: int, address: str, port: int) -> Flags:
        flags = {"nnodes": count, "node-rank": rank, "master-addr": address, "master-port": port}
        return {**flags, "headless": True} if rank else flags

    def read_info(self, route: str, document: Any) -> Json:
        model = document["data"][0]
        return {"flags": {"model": model.get("root"), "max_model_len": model.get("max_model_len")}}

    def check(self, settings: Json, env: dict[str, str], models: Json) -> list[Problem]:
        limit = remedies.context_limit(models.get("model", {}).get("config"))
        wanted = fixes.length(settings.get("max_model_len"))
        sizes = {f"{kind}_parallel_size": 1 for kind in ("tensor", "pipeline", "data")}
        problems = remedies.out_of_range(settings, sizes, fixes.SHARE)
        if not (limit and wanted and wanted > limit) or settings.get("hf_overrides") or settings.get("rope_scaling"):
            return problems
        severity: Severity = "warning" if env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") == "1" else "error"
        message = f"The model allows {limit:,} positions, but max-model-len is {wanted:,}."
        return [*problems, Problem(severity, "context_exceeds_model", message)]

    def reproduce(self, report: Report, catalog: Any) -> Flags:
        """vLLM logs exactly what was given."""
        given = report.given or report.flags
        return {self.syntax.canonical(name, catalog): value for name, value in given.items() if value is not None}

    def remedies(self, report: Report, good: Report | None) -> tuple[list[str], list[Fix]]:
        return fixes.remedy(report, good)

    def predict(self, report: Report, changed: Json) -> Prediction:
        return fixes.predict(report, changed)

    def reason(self, field: str, report: Report, model: Json | None) -> Reason | None:
        return remedies.find_reason(OVERRIDES, field, report, model)

    def shape(self, settings: Json) -> Shape:
        tp, pp, dp = (max(1, whole(settings.get(f"{kind}_parallel_size"))) for kind in ("tensor", "pipeline", "data"))
        elsewhere = settings.get("distributed_executor_backend") == "ray" or "data_parallel_size_local" in settings
        return Shape(
            tensor_parallel=tp,
            gpus=None if elsewhere else tp * pp * dp,
            attention_parallel=tp,
            context=fixes.length(settings.get("max_model_len")),
            draft_tokens=whole(_speculation(settings).get("num_speculative_tokens")) + 1,
            batch=min(256, whole(settings.get("max_num_seqs"), 64)),
            prefill_chunk=fixes.length(settings.get("max_num_batched_tokens")) or 8192,
            memory_share=number(settings.get(fixes.SHARE)),
        )

    def routes(self, settings: Json, has_log: bool) -> list[Json]:
        names = [f"vllm:{name}" for name in _SERIES]
        metrics = {"path": "/metrics", "series": names, "labels": ["engine", "finished_reason"], "busy": names[:2]}
        if settings.get("enable_sleep_mode"):
            return [{**self.harmful_sleep[0], "keys": ["is_sleeping"]}, metrics]
        return [metrics]

    def read_poll(self, path: str, data: Any) -> Counters:
        running, waiting, usage, old_usage, tokens, drafts, accepted, done = (
            series(data, f"vllm:{n}") for n in _SERIES
        )
        gauges = Traffic(None, total(running), total(waiting), max(usage or old_usage, default=None))
        return Counters(gauges, {"": sum(tokens)} if tokens else None, total(drafts), total(accepted), total(done))


def _speculation(settings: Json) -> Json:
    config = settings.get("speculative_config")
    try:
        config = json.loads(config) if isinstance(config, str) else config
    except (ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}
