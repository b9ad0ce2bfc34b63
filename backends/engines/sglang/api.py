"""SGLang's HTTP API."""

from typing import Any

from servedeck.backends.engines.api import COMPLETION, EMBEDDING, MODEL_LIST, Api, Counters, series, text_or_none, total
from servedeck.backends.engines.sglang.graphs import graph_settings
from servedeck.backends.engines.sglang.log_patterns import FOLLOWER_READY
from servedeck.backends.engines.sglang.topology import role_of
from servedeck.backends.protocol.engines import EffectiveSettings, ReadyCheck, Route, Settings, TrialRequest
from servedeck.backends.protocol.report import Traffic
from servedeck.profiles.values import number, whole

_HEALTH_GENERATE = TrialRequest("/health_generate")
_METRICS = Route(
    "/metrics",
    series=(
        "sglang:num_running_reqs",
        "sglang:num_queue_reqs",
        "sglang:token_usage",
        "sglang:spec_accept_length",
        "sglang:realtime_tokens_total",
        "sglang:num_requests_total",
        "sglang:spec_verify_calls_total",
        "sglang:generation_tokens_total",
    ),
    labels=("mode", "dp_rank", "tp_rank", "pp_rank", "is_streaming"),
    busy=("sglang:num_running_reqs", "sglang:num_queue_reqs"),
)
_LOADS = Route(
    "/v1/loads",
    keys=("loads", "num_running_reqs", "num_waiting_reqs", "token_usage", "gen_throughput"),
    busy=("num_running_reqs", "num_waiting_reqs"),
)
_NOT_FLAGS = (
    "internal_states",
    "version",
    "max_total_num_tokens",
    "max_req_input_len",
    "launch_command",
    "startup_time",
    "status",
)


class SGLangApi(Api):
    """SGLang's routes, which depend on the server's role."""

    owner = "sglang"
    info_routes = ("/server_info", "/get_server_info")
    request_fields = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}

    def ready_check(self, settings: Settings) -> ReadyCheck:
        role = role_of(settings)
        if role == "follower":  # it has no API, and opens its port for a health route once it has joined
            return ReadyCheck(markers=FOLLOWER_READY, listens=True)
        if role in ("prefill", "decode"):  # a direct request is refused; this one runs a token with a fake transfer
            return ReadyCheck(requests=(_HEALTH_GENERATE,))
        if role == "router":
            return ReadyCheck(requests=(COMPLETION,), gate="/ready")
        return ReadyCheck(requests=(COMPLETION, EMBEDDING, _HEALTH_GENERATE), gate="/ready")

    def watch_check(self, settings: Settings) -> ReadyCheck:
        if settings.get("enable_memory_saver") and not role_of(settings):
            # It may have released its memory, which no route shows. A request would then crash it.
            return ReadyCheck(requests=(MODEL_LIST,), gate="/ready")
        return self.ready_check(settings)

    def routes(self, settings: Settings, has_log: bool) -> list[Route]:
        return [_METRICS] if has_log else [_METRICS, _LOADS]

    def read_poll(self, path: str, data: Any) -> Counters:
        return _read_loads(data) if path == _LOADS.path else _read_metrics(data)

    def read_info(self, document: Any) -> EffectiveSettings:
        flags = {key: value for key, value in document.items() if key not in _NOT_FLAGS}
        return EffectiveSettings(
            flags=flags,
            derived=graph_settings(flags),
            kv_tokens=whole(document.get("max_total_num_tokens")) or None,
            version=text_or_none(document.get("version")),
        )


def _read_loads(data: Any) -> Counters:
    def column(key: str) -> list[float]:
        return [number(row.get(key)) or 0 for row in data.get("loads", [])]

    running = total(column("num_running_reqs"))
    rate = sum(column("gen_throughput")) or None  # 0.5.9 leaves it at 0 unless metrics are on
    gauges = Traffic(
        total_tok_s=rate if running else 0,
        running=running,
        queued=total(column("num_waiting_reqs")),
        kv_usage=max(column("token_usage"), default=None),
        source="API",
    )
    return Counters(gauges)


def _read_metrics(data: Any) -> Counters:
    gauges = Traffic(
        running=total(series(data, "sglang:num_running_reqs")),
        queued=total(series(data, "sglang:num_queue_reqs")),
        kv_usage=max(series(data, "sglang:token_usage"), default=None),
        accept_length=max(series(data, "sglang:spec_accept_length"), default=0) or None,
    )
    decoded = sum(series(data, "sglang:realtime_tokens_total", mode="decode"))
    verified = total(series(data, "sglang:spec_verify_calls_total"))
    generated = total(series(data, "sglang:generation_tokens_total"))
    return Counters(
        gauges,
        tokens={"": decoded} if "sglang:realtime_tokens_total" in data else None,
        drafts=verified or None,
        accepted=generated - verified if generated and verified else None,
        finished=total(series(data, "sglang:num_requests_total")),
    )
