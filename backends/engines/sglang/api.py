"""SGLang's HTTP API."""

from typing import Any

from servedeck.backends.engines.api import COMPLETION, EMBEDDING, MODEL_LIST, Api, text_or_none
from servedeck.backends.engines.sglang.flags import DECODE_LOG_INTERVAL
from servedeck.backends.engines.sglang.graphs import graph_settings
from servedeck.backends.engines.sglang.log_patterns import FOLLOWER_READY
from servedeck.backends.engines.sglang.topology import role_of
from servedeck.backends.protocol.engines import EffectiveSettings, Metering, ReadyCheck, Settings, TrialRequest
from servedeck.profiles.values import whole

_HEALTH_GENERATE = TrialRequest("/health_generate")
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
    metrics_edit = "enable-metrics=true"
    info_routes = ("/server_info", "/get_server_info")
    salt_field = "cache_salt"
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

    def metering(self, settings: Settings) -> Metering:
        if role_of(settings) in ("follower", "router"):
            return Metering()
        return Metering("sglang", steps_per_line=whole(settings.get("decode_log_interval"), DECODE_LOG_INTERVAL))

    def times_requests(self, settings: Settings) -> bool:
        return bool(settings.get("enable_metrics"))

    def embeds(self, settings: Settings) -> bool:
        return bool(settings.get("is_embedding"))

    def read_info(self, document: Any) -> EffectiveSettings:
        flags = {key: value for key, value in document.items() if key not in _NOT_FLAGS}
        return EffectiveSettings(
            flags=flags,
            derived=graph_settings(flags),
            kv_tokens=whole(document.get("max_total_num_tokens")) or None,
            version=text_or_none(document.get("version")),
        )
