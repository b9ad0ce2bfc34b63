"""An engine's HTTP API: how to tell that it is ready, how to meter it, and how to read its settings."""

from typing import Any

from servedeck.backends.protocol.engines import EffectiveSettings, Metering, ReadyCheck, Route, Settings, TrialRequest

COMPLETION = TrialRequest("/v1/completions", body={"prompt": "Hello", "max_tokens": 1}, expect='"choices"')
EMBEDDING = TrialRequest("/v1/embeddings", body={"input": "Hello"}, expect='"embedding"')
MODEL_LIST = TrialRequest("/v1/models", expect='"data"')
SLEEPING = r'"is_sleeping": ?true'


class Api:
    """What any OpenAI-compatible server offers, which each engine adds to.

    `read_info` takes a raw answer. It raises AttributeError, TypeError, LookupError or ValueError for one of another
    shape.
    """

    owner: str = ""
    """`owned_by` in its /v1/models."""
    prefix_flag: str = ""
    """Moves all of its routes under a path."""
    info_routes: tuple[str, ...] = ()
    """Routes that give its effective settings, best first."""
    request_fields: dict[str, Any] = {"stream_options": {"include_usage": True}}
    """Added to a benchmark's requests."""
    salt_field: str = ""
    """A request's field that keeps it from hitting what requests with another value have put in the prefix cache."""
    uncached_fields: dict[str, Any] = {}
    """They keep a request from using the prefix cache at all."""
    metrics_edit: str = ""
    """Turns its metrics on."""
    wakes_on_request: bool = False
    harmful_sleep: tuple[Route, ...] = ()
    """Routes that show a sleep which a request does not end, and in which one can crash the server."""

    def ready_check(self, settings: Settings) -> ReadyCheck:
        """For a server that has just been launched."""
        return ReadyCheck(requests=(COMPLETION, EMBEDDING), resting=self.harmful_sleep, otherwise="/health")

    def watch_check(self, settings: Settings) -> ReadyCheck:
        """For a server that may have run for long, and that asking must not wake or keep awake."""
        return self.ready_check(settings)

    def metering(self, settings: Settings) -> Metering:
        return Metering()

    def times_requests(self, settings: Settings) -> bool:
        """Whether it tells how long requests take, which limits are judged by."""
        return True

    def embeds(self, settings: Settings) -> bool:
        """Whether it serves embeddings, and no chat."""
        return False

    def read_info(self, document: Any) -> EffectiveSettings:
        """The answer of one of `info_routes`."""
        return EffectiveSettings()


def text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) else None
