"""An engine's HTTP API: how to tell that it is ready, how to meter it, and how to read its settings."""

from typing import Any

from servedeck.backends.protocol.engines import EffectiveSettings, Metering, ReadyCheck, Route, Settings, TrialRequest

COMPLETION = TrialRequest("/v1/completions", body={"prompt": "Hello", "max_tokens": 1}, expect='"choices"')
EMBEDDING = TrialRequest("/v1/embeddings", body={"input": "Hello"}, expect='"embedding"')
MODEL_LIST = TrialRequest("/v1/models", expect='"data"')
SLEEPING = r'"is_sleeping": ?true'


class Api:
    """The routes that any OpenAI-compatible server offers. Each engine's subclass adds its own."""

    owner: str = ""
    """The value of `owned_by` in its answer to /v1/models."""
    prefix_flag: str = ""
    """The flag that moves all of its routes under a path."""
    info_routes: tuple[str, ...] = ()
    """Routes that give its effective settings, best first."""
    request_fields: dict[str, Any] = {"stream_options": {"include_usage": True}}
    """Fields that are added to a benchmark's requests."""
    salt_field: str = ""
    """The request field that partitions the prefix cache: requests with different values share nothing."""
    uncached_fields: dict[str, Any] = {}
    """Request fields that turn the prefix cache off for that request."""
    metrics_edit: str = ""
    """The edit that turns its metrics on."""
    wakes_on_request: bool = False
    """Whether a request wakes it from sleep."""
    harmful_sleep: tuple[Route, ...] = ()
    """Routes that show whether it is in a sleep during which a request can crash it."""

    def ready_check(self, settings: Settings) -> ReadyCheck:
        """How to tell that a server which has just been launched is ready."""
        return ReadyCheck(requests=(COMPLETION, EMBEDDING), resting=self.harmful_sleep, otherwise="/health")

    def watch_check(self, settings: Settings) -> ReadyCheck:
        """How to tell that a server which was already running is ready, without waking it or keeping it awake."""
        return self.ready_check(settings)

    def metering(self, settings: Settings) -> Metering:
        return Metering()

    def times_requests(self, settings: Settings) -> bool:
        """Whether it reports request latencies, without which a profile's `[slo]` cannot be checked."""
        return True

    def embeds(self, settings: Settings) -> bool:
        """Whether it serves embeddings, and no chat."""
        return False

    def read_info(self, document: Any) -> EffectiveSettings:
        """Reads the answer of one of `info_routes`.

        An answer of another shape raises AttributeError, TypeError, LookupError or ValueError.
        """
        return EffectiveSettings()


def text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) else None
