"""llama-server's HTTP API."""

from typing import Any

from servedeck.backends.engines.api import (
    COMPLETION,
    EMBEDDING,
    SLEEPING,
    Api,
    Condition,
    Counters,
    series,
    text_or_none,
    total,
)
from servedeck.backends.protocol.engines import EffectiveSettings, ReadyCheck, Route, Settings, TrialRequest
from servedeck.backends.protocol.report import Traffic
from servedeck.profiles.values import whole

_ROUTER = Route("/v1/models", keys=("data", "id", "status", "value"), pattern=r'"status": ?\{', lasting=True)
_ASLEEP = Route("/props", keys=("is_sleeping",), pattern=SLEEPING)
_ASLEEP_OR_ROUTER = Route("/props", pattern=rf'{SLEEPING}|"role": ?"router"')
_SLOTS = Route("/slots", keys=("is_processing", "id_task", "next_token", "n_decoded"), busy=("is_processing",))
_RUNNING = "llamacpp:requests_processing"
_QUEUED = "llamacpp:requests_deferred"
_METRICS = Route("/metrics", series=(_RUNNING, _QUEUED), busy=(_RUNNING, _QUEUED))


class LlamaApi(Api):
    """llama-server's routes. It may be asleep, or be a router that loads models on demand."""

    owner = "llamacpp"
    prefix_flag = "api-prefix"
    info_routes = ("/props",)

    def ready_check(self, settings: Settings) -> ReadyCheck:
        return ReadyCheck(requests=(COMPLETION, EMBEDDING), resting=(_ASLEEP_OR_ROUTER,), otherwise="/health")

    def watch_check(self, settings: Settings) -> ReadyCheck:
        if _may_sleep(settings):
            return ReadyCheck(requests=(TrialRequest("/health"),))
        return self.ready_check(settings)

    def routes(self, settings: Settings, has_log: bool) -> list[Route]:
        if _may_sleep(settings):  # each poll of its slots or metrics would start its idle time again
            return [_ROUTER, _ASLEEP]
        return [_ROUTER, _ASLEEP, _SLOTS, _METRICS]

    def read_poll(self, path: str, data: Any) -> Counters:
        """Its token counter moves only when a request ends, so the rate comes from the slots."""
        if path == _METRICS.path:
            return Counters(Traffic(running=total(series(data, _RUNNING)), queued=total(series(data, _QUEUED))))
        busy_slots = [slot for slot in data if slot.get("is_processing")]
        tokens = {slot.get("id_task"): _decoded_tokens(slot) for slot in data}
        return Counters(Traffic(running=len(busy_slots)), tokens)

    def read_condition(self, path: str, data: Any) -> Condition:
        if path == _ASLEEP.path:
            return Condition(asleep=True)
        return Condition(models=tuple((str(model["id"]), str(model["status"]["value"])) for model in data["data"]))

    def read_info(self, document: Any) -> EffectiveSettings:
        version = text_or_none(document.get("build_info"))
        if document.get("role") == "router":
            return EffectiveSettings(version=version)
        flags = {"model": document.get("model_path"), "parallel": document.get("total_slots")}
        return EffectiveSettings(flags=flags, version=version)


def _may_sleep(settings: Settings) -> bool:
    return whole(settings.get("sleep_idle_seconds")) > 0


def _decoded_tokens(slot: Any) -> float:
    state = slot.get("next_token") or {}
    if isinstance(state, list):
        state = state[0]
    return whole(state.get("n_decoded"))
