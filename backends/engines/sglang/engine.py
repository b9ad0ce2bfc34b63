import re
from typing import Any

from servedeck.backends.engines import remedies
from servedeck.backends.engines.base import (
    COMPLETION,
    EMBEDDING,
    MODEL_LIST,
    PYTHON,
    Counters,
    Engine,
    Json,
    Shape,
    series,
    total,
)
from servedeck.backends.engines.catalog import DESCRIBE_PARSER
from servedeck.backends.engines.findings import Prediction, Problem, Reason
from servedeck.backends.engines.sglang import fixes, flags, memory
from servedeck.backends.engines.sglang.graphs import graph_settings
from servedeck.backends.protocol.report import Fix, Report, Traffic
from servedeck.profiles.values import Flags, number, whole

_GAUGES = ("num_running_reqs", "num_queue_reqs", "token_usage", "spec_accept_length")
_METRICS = {
    "path": "/metrics",
    "series": [
        f"sglang:{name}"
        for name in (
            *_GAUGES,
            "realtime_tokens_total",
            "num_requests_total",
            "spec_verify_calls_total",
            "generation_tokens_total",
        )
    ],
    "labels": ["mode", "dp_rank", "tp_rank", "pp_rank", "is_streaming"],
    "busy": ["sglang:num_running_reqs", "sglang:num_queue_reqs"],
}
_LOADS = {
    "path": "/v1/loads",
    "keys": ["loads", "num_running_reqs", "num_waiting_reqs", "token_usage", "gen_throughput"],
    "busy": ["num_running_reqs", "num_waiting_reqs"],
}
_NOT_FLAGS = (
    "internal_states",
    "version",
    "max_total_num_tokens",
    "max_req_input_len",
    "launch_command",
    "startup_time",
    "status",
)
_FOLLOWER_READY = ("ummy health check server",)


class SGLang(Engine):
    name = "sglang"
    title = "SGLang"
    command = ("python3", "-m", "sglang.launch_server")
    entry = re.compile(
        rf"{PYTHON}-m\x00sglang(?:\.launch_server|_router\.launch_router|\.srt\.disaggregation\.launch_lb)\x00"
        rf"|(?:{PYTHON})?(?:[^\x00]*/)?sglang\x00serve\x00|{PYTHON}[^\x00]*sglang/launch_server\.py\x00"
    )
    port = 30000
    package = "sglang"
    signature = re.compile(
        r"sglang[/.:_]|launch_server|sglang serve|#running-req|Load weight (begin"
        r"|end)|Init (torch distributed|parallel)"
        r"|fired up and ready|Capture .{0,20}cuda graph|Capturing batches|Scheduler hit an"
        r"|Received sigquit|max_total_num_tokens="
    )
    launch_markers = ("server_args=ServerArgs(", "server_args={")
    landmarks = {
        "init": ("server_args=",),
        "weights": ("Load weight begin",),
        "kv_cache": ("Using KV cache dtype", "Cache is allocated", "Memory pool end"),
        "graph_capture": ("graph begin",),
        "warmup": ("Started server process", "Uvicorn running"),
        "serving": ("fired up and ready to roll", *_FOLLOWER_READY),
    }
    traffic_markers = ("Prefill batch", "Decode batch")
    worker = r"sglang::(sched|detok)"
    model_flags = {
        "model": ("model-path", "model"),
        "draft": ("speculative-draft-model-path", "speculative-draft-model"),
    }
    config_flag = "config"
    telltale_flags = re.compile(
        r"model_path|mem_fraction\w*|[tdpe]p(_size)?|context_length|max_(running_requests|total_tokens)|enable_metrics"
        r"|chunked_prefill_size|\w*cuda_graph\w*|speculative_(?!config)\w+|disaggregation_\w+|\w*radix\w*|page_size"
    )
    syntax = flags.SYNTAX
    catalog_script = (
        "import argparse\nfrom sglang.srt.server_args import ServerArgs\n"
        "parser = argparse.ArgumentParser()\nServerArgs.add_cli_args(parser)\n" + DESCRIBE_PARSER
    )
    renames = flags.RENAMES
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
    defaults = flags.DEFAULTS
    volatile = frozenset({"random_seed", "nccl_port"})
    role_flags = re.compile(r"disaggregation_(mode|bootstrap_port|ib_device)|host|port|node_rank|disable_radix_cache")
    must_agree = re.compile(
        r"model_path|revision|quantization|dtype|kv_cache_dtype|page_size|context_length|speculative_\w+|sglang"
        r"|disaggregation_transfer_backend|dsv4_attn_backend|\w*(LAYOUT|_KV_|FP8)\w*"
    )
    drains_on_term = True
    info_routes = ("/server_info", "/get_server_info")
    owner = "sglang"
    rate_lifetime_s = 6
    request_fields = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}

    def role_of(self, settings: Json) -> str:
        if settings.get("pd_disaggregation") or settings.get("worker_urls"):
            return "router"
        if whole(settings.get("node_rank")) > 0:
            return "follower"
        mode = settings.get("disaggregation_mode")
        return mode if mode in ("prefill", "decode") else ""

    def ready_check(self, settings: Json) -> Json:
        role = self.role_of(settings)
        if role == "follower":  # it has no API, and opens its port for a health route once it has joined
            return {"marker": _FOLLOWER_READY, "listens": True}
        if role in ("prefill", "decode"):  # a direct request is refused; this one runs a token with a fake transfer
            return {"requests": [{"path": "/health_generate"}]}
        return {"gate": "/ready", "requests": [COMPLETION, EMBEDDING, {"path": "/health_generate"}][: 1 if role else 3]}

    def watch_check(self, settings: Json) -> Json:
        if settings.get("enable_memory_saver") and not self.role_of(settings):
            # It may have released its memory, which no route shows. A request would then crash it.
            return {"gate": "/ready", "requests": [MODEL_LIST]}
        return self.ready_check(settings)

    def across_nodes(self, rank: int, count: int, address: str, port: int) -> Flags:
        return {"nnodes": count, "node-rank": rank, "dist-init-addr": f"{address}:{port}"}

    def flags_for_role(self, role: str, peers: dict[str, list[tuple[str, Json]]]) -> Flags:
        if role != "router":
            return {"disaggregation-mode": role}
        return {
            "pd-disaggregation": True,
            "prefill": [[url, whole(s.get("disaggregation_bootstrap_port"), 8998)] for url, s in peers["prefill"]],
            "decode": [[url] for url, _ in peers["decode"]],
            "host": "127.0.0.1",
        }

    def router_command(self, command: list[str]) -> list[str]:
        python = command[0] if "-m" in command else re.sub(r"[^/]*$", "python3", command[0], count=1)
        return [python, "-m", "sglang_router.launch_router"]

    def read_info(self, route: str, document: Any) -> Json:
        settings = {key: value for key, value in document.items() if key not in _NOT_FLAGS}
        found = {"flags": settings, "derived": graph_settings(settings), "version": document.get("version")}
        return {**found, "kv_tokens": whole(document.get("max_total_num_tokens")) or None}

    def collective_env(self) -> dict[str, str]:
        return {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0", "CUDA_DEVICE_MAX_CONNECTIONS": "8"}

    def check(self, settings: Json, env: dict[str, str], models: Json) -> list[Problem]:
        limits = {role: remedies.context_limit(model["config"]) for role, model in models.items()}
        problems = remedies.out_of_range(settings, {f"{kind}_size": 1 for kind in ("tp", "dp", "pp")}, memory.FRACTION)
        if settings.get("json_model_override_args") not in (None, "{}"):
            return problems
        allowed = env.get(fixes.LONGER_CONTEXT, "").lower() in ("1", "true")
        wanted = whole(settings.get("context_length")) or limits.get("model")
        for role, limit in limits.items():
            if wanted and limit and wanted > limit:
                advice = f"Set context-length={limit}, or env.{fixes.LONGER_CONTEXT}=1."
                whose = "The draft model" if role == "draft" else "The model"
                message = (
                    f"{whose} allows {limit:,} positions, but the context is {wanted:,}. {'' if allowed else advice}"
                )
                problems.append(Problem("warning" if allowed else "error", "context_exceeds_model", message.strip()))
        return problems

    def suggestions(self, settings: Json) -> list[str]:
        return [] if settings.get("enable_metrics") else ["enable-metrics would give tok/s from counters."]

    def is_derived(self, field: str, report: Report) -> bool:
        if field in ("tokenizer_path", "served_model_name"):
            return bool(report.flags[field] == report.flags.get("model_path"))
        if (given := report.flags.get(f"_{field}_explicitly_set")) is not None:
            return not given
        switches = [switch for prefix, switch in flags.FEATURES.items() if field.startswith(prefix)]
        if any(report.flags.get(switch) in (None, False, "null") for switch in switches):
            return True
        by_itself = field in (
            "cuda_graph_bs",
            "cuda_graph_config",
            "piecewise_cuda_graph_tokens",
            "disable_piecewise_cuda_graph",
        )
        return by_itself or super().is_derived(field, report)

    def reproduce(self, report: Report, catalog: Any) -> Flags:
        found = super().reproduce(report, catalog)
        if report.flags.get("enable_dp_attention"):  # the engine divides these again
            found.pop("schedule-conservativeness", None)
            chunk = whole(report.flags.get("chunked_prefill_size"))
            found["chunked-prefill-size"] = chunk * flags.divisor_of_chunks(report.flags)
        return found

    def remedies(self, report: Report, good: Report | None) -> tuple[list[str], list[Fix]]:
        remedy = fixes.REMEDIES.get(report.cause or "")
        return remedy(report, good, report.failure.text) if remedy and report.failure else ([], [])

    def predict(self, report: Report, changed: Json) -> Prediction:
        return memory.predict(report, changed)

    def reason(self, field: str, report: Report, model: Json | None) -> Reason | None:
        return remedies.find_reason(flags.OVERRIDES, field, report, model)

    def shape(self, settings: Json) -> Shape:
        tp, dp, pp = (max(1, whole(settings.get(f"{kind}_size"))) for kind in ("tp", "dp", "pp"))
        split = max(1, whole(settings.get("attn_dp_size")), dp if settings.get("enable_dp_attention") else 1)
        on_gpus = settings.get("device") != "cpu" and self.role_of(settings) != "router"
        return Shape(
            tensor_parallel=tp,
            gpus=tp * pp * (dp if split == 1 else 1) if on_gpus else 0,
            attention_parallel=max(1, tp // split),
            context=whole(settings.get("context_length")) or None,
            draft_tokens=whole(settings.get("speculative_num_draft_tokens"), 1),
            batch=min(256, whole(settings.get("max_running_requests"), 64)),
            prefill_chunk=max(0, whole(settings.get("chunked_prefill_size"))) or 8192,
            memory_share=number(settings.get(memory.FRACTION)),
        )

    def routes(self, settings: Json, has_log: bool) -> list[Json]:
        return [_METRICS] if has_log else [_METRICS, _LOADS]

    def read_poll(self, path: str, data: Any) -> Counters:
        if path == _LOADS["path"]:
            column = {key: [number(row.get(key)) or 0 for row in data.get("loads", [])] for key in _LOADS["keys"][1:]}
            running, rate = total(column["num_running_reqs"]), sum(column["gen_throughput"])
            usage = max(column["token_usage"], default=None)
            # 0.5.9 leaves the rate at 0 unless metrics are on.
            return Counters(
                Traffic(
                    (rate or None) if running else 0, running, total(column["num_waiting_reqs"]), usage, source="API"
                )
            )
        running_each, queued, usage_each, accepted = (series(data, f"sglang:{name}") for name in _GAUGES)
        decoded = series(data, "sglang:realtime_tokens_total", mode="decode")
        gauges = Traffic(
            None, total(running_each), total(queued), max(usage_each, default=None), max(accepted, default=0) or None
        )
        verified, generated = (
            total(series(data, f"sglang:{n}_total")) for n in ("spec_verify_calls", "generation_tokens")
        )
        return Counters(
            gauges,
            tokens={"": sum(decoded)} if "sglang:realtime_tokens_total" in data else None,
            drafts=verified or None,
            accepted=generated - verified if generated and verified else None,
            finished=total(series(data, "sglang:num_requests_total")),
        )
