"""llama-server's HTTP API."""

from typing import Any

from servedeck.backends.engines.api import COMPLETION, EMBEDDING, SLEEPING, Api, text_or_none
from servedeck.backends.protocol.engines import EffectiveSettings, Metering, ReadyCheck, Route, Settings, TrialRequest
from servedeck.profiles.values import whole

_ASLEEP_OR_ROUTER = Route("/props", rf'{SLEEPING}|"role": ?"router"')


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
        context = whole(document.get("default_generation_settings", {}).get("n_ctx"))
        return EffectiveSettings(flags=flags, derived={"slot_context": context} if context else {}, version=version)


def _may_sleep(settings: Settings) -> bool:
    return whole(settings.get("sleep_idle_seconds")) > 0
