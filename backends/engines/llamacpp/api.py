"""llama-server's HTTP API."""

from typing import Any

from servedeck.backends.engines.api import COMPLETION, EMBEDDING, SLEEPING, Api, text_or_none
from servedeck.backends.protocol.engines import EffectiveSettings, Metering, ReadyCheck, Route, Settings, TrialRequest
from servedeck.profiles.values import whole

_ASLEEP_OR_ROUTER = Route("/props", rf'{SLEEPING}|"role": ?"router"')
_SWITCHES = {"endpoint_metrics": "metrics", "endpoint_slots": "slots", "endpoint_props": "props"}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "typical_p": "typical",
    "repeat_penalty": "repeat_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "dry_multiplier": "dry_multiplier",
    "xtc_probability": "xtc_probability",
    "mirostat": "mirostat",
}


class LlamaApi(Api):
    """llama-server's routes. It may be asleep, or be a router that loads models on demand."""

    owner = "llamacpp"
    metrics_edit = "metrics=true"
    prefix_flag = "api-prefix"
    uncached_fields = {"cache_prompt": False}
    wakes_on_request = True
    info_routes = ("/props",)

    def ready_check(self, settings: Settings) -> ReadyCheck:
        return ReadyCheck(requests=(COMPLETION, EMBEDDING), resting=(_ASLEEP_OR_ROUTER,), otherwise="/health")

    def watch_check(self, settings: Settings) -> ReadyCheck:
        if _may_sleep(settings):
            return ReadyCheck(requests=(TrialRequest("/health"),))
        return self.ready_check(settings)

    def metering(self, settings: Settings) -> Metering:
        return Metering("llamacpp", may_sleep=_may_sleep(settings))

    def embeds(self, settings: Settings) -> bool:
        return bool(settings.get("embedding") or settings.get("embeddings"))

    def read_info(self, document: Any) -> EffectiveSettings:
        version = text_or_none(document.get("build_info"))
        if document.get("role") == "router":
            return EffectiveSettings(version=version)
        flags = {"model": document.get("model_path"), "parallel": document.get("total_slots")}
        generation = document.get("default_generation_settings", {})
        derived = {**_named(_SWITCHES, document), **_named(_SAMPLING, generation.get("params", {}))}
        if context := whole(generation.get("n_ctx")):
            derived["slot_context"] = context
        return EffectiveSettings(flags=flags, derived=derived, version=version)


def _named(fields: dict[str, str], table: dict[str, Any]) -> Settings:
    """The numbers in `table`, under their flags' names. They are rounded, since its 32-bit 0.8 is 0.800000011920929."""
    values = {field: table[key] for key, field in fields.items() if isinstance(table.get(key), int | float)}
    return {field: float(f"{value:.6g}") if isinstance(value, float) else value for field, value in values.items()}


def _may_sleep(settings: Settings) -> bool:
    return whole(settings.get("sleep_idle_seconds")) > 0
