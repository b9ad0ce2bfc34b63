"""vLLM's HTTP API."""

from typing import Any

from servedeck.backends.engines.api import SLEEPING, Api
from servedeck.backends.protocol.engines import EffectiveSettings, Metering, ReadyCheck, Route, Settings

_ASLEEP = Route("/is_sleeping", SLEEPING)


class VllmApi(Api):
    """vLLM's routes."""

    owner = "vllm"
    metrics_edit = "disable-log-stats="
    info_routes = ("/v1/models",)
    salt_field = "cache_salt"
    request_fields = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    harmful_sleep = (_ASLEEP,)

    def ready_check(self, settings: Settings) -> ReadyCheck:
        if settings.get("headless"):
            return ReadyCheck(
                markers=("headless multiproc executor", "init engine (profile"),
                announced=("in headless mode", "non-default args"),
            )
        return super().ready_check(settings)

    def metering(self, settings: Settings) -> Metering:
        if settings.get("headless"):
            return Metering()
        return Metering("vllm", may_sleep=bool(settings.get("enable_sleep_mode")))

    def times_requests(self, settings: Settings) -> bool:
        return not settings.get("disable_log_stats")

    def embeds(self, settings: Settings) -> bool:
        return settings.get("runner") == "pooling" or "embed" in (settings.get("task"), settings.get("convert"))

    def read_info(self, document: Any) -> EffectiveSettings:
        model = document["data"][0]
        return EffectiveSettings(flags={"model": model.get("root"), "max_model_len": model.get("max_model_len")})
