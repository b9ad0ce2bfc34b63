"""vLLM's HTTP API."""

from typing import Any

from servedeck.backends.engines.api import SLEEPING, Api, Counters, series, total
from servedeck.backends.protocol.engines import EffectiveSettings, ReadyCheck, Route, Settings
from servedeck.backends.protocol.report import Traffic

_ASLEEP = Route("/is_sleeping", keys=("is_sleeping",), pattern=SLEEPING)
_METRICS = Route(
    "/metrics",
    series=(
        "vllm:num_requests_running",
        "vllm:num_requests_waiting",
        "vllm:kv_cache_usage_perc",
        "vllm:gpu_cache_usage_perc",
        "vllm:generation_tokens_total",
        "vllm:spec_decode_num_drafts_total",
        "vllm:spec_decode_num_accepted_tokens_total",
        "vllm:request_success_total",
    ),
    labels=("engine", "finished_reason"),
    busy=("vllm:num_requests_running", "vllm:num_requests_waiting"),
)


class VllmApi(Api):
    """vLLM's routes."""

    owner = "vllm"
    info_routes = ("/v1/models",)
    request_fields = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    harmful_sleep = (_ASLEEP,)

    def ready_check(self, settings: Settings) -> ReadyCheck:
        if settings.get("headless"):
            return ReadyCheck(
                markers=("headless multiproc executor", "init engine (profile"),
                announced=("in headless mode", "non-default args"),
            )
        return super().ready_check(settings)

    def routes(self, settings: Settings, has_log: bool) -> list[Route]:
        return [_ASLEEP, _METRICS] if settings.get("enable_sleep_mode") else [_METRICS]

    def read_poll(self, path: str, data: Any) -> Counters:
        usage = series(data, "vllm:kv_cache_usage_perc") or series(data, "vllm:gpu_cache_usage_perc")
        gauges = Traffic(
            running=total(series(data, "vllm:num_requests_running")),
            queued=total(series(data, "vllm:num_requests_waiting")),
            kv_usage=max(usage, default=None),
        )
        tokens = series(data, "vllm:generation_tokens_total")
        return Counters(
            gauges,
            tokens={"": sum(tokens)} if tokens else None,
            drafts=total(series(data, "vllm:spec_decode_num_drafts_total")),
            accepted=total(series(data, "vllm:spec_decode_num_accepted_tokens_total")),
            finished=total(series(data, "vllm:request_success_total")),
        )

    def read_info(self, document: Any) -> EffectiveSettings:
        model = document["data"][0]
        return EffectiveSettings(flags={"model": model.get("root"), "max_model_len": model.get("max_model_len")})
