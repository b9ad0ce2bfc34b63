"""An engine's HTTP API: how to tell that it is ready, what to poll, and how to read the answers."""

from dataclasses import dataclass
from typing import Any

from servedeck.backends.protocol.engines import EffectiveSettings, ReadyCheck, Route, Settings, TrialRequest
from servedeck.backends.protocol.report import Traffic

COMPLETION = TrialRequest("/v1/completions", body={"prompt": "Hello", "max_tokens": 1}, expect='"choices"')
EMBEDDING = TrialRequest("/v1/embeddings", body={"input": "Hello"}, expect='"embedding"')
MODEL_LIST = TrialRequest("/v1/models", expect='"data"')
SLEEPING = r'"is_sleeping": ?true'


@dataclass(frozen=True)
class Counters:
    """One poll of a server: its gauges, and the counters whose growth gives rates."""

    gauges: Traffic
    tokens: dict[Any, float] | None = None
    """Tokens decoded so far, by whatever the engine counts them by."""
    drafts: float | None = None
    accepted: float | None = None
    finished: float | None = None


@dataclass(frozen=True)
class Condition:
    """A state in which a server is ready, but must not be asked for a token or for its counters."""

    asleep: bool = False
    models: tuple[tuple[str, str], ...] = ()
    """A router's models, each with its status."""

    @property
    def note(self) -> str:
        if self.asleep:
            return "asleep, and left so"
        return "a router: " + ", ".join(f"{name} is {status}" for name, status in self.models)


class Api:
    """What any OpenAI-compatible server offers, which each engine adds to.

    The `read_` methods take raw answers. They raise AttributeError, TypeError, LookupError or ValueError for one of
    another shape.
    """

    owner: str = ""
    """`owned_by` in its /v1/models."""
    prefix_flag: str = ""
    """Moves all of its routes under a path."""
    info_routes: tuple[str, ...] = ()
    """Routes that give its effective settings, best first."""
    request_fields: dict[str, Any] = {"stream_options": {"include_usage": True}}
    """Added to a benchmark's requests."""
    harmful_sleep: tuple[Route, ...] = ()
    """Routes that show a sleep which a request does not end, and in which one can crash the server."""

    def ready_check(self, settings: Settings) -> ReadyCheck:
        """For a server that has just been launched."""
        return ReadyCheck(requests=(COMPLETION, EMBEDDING), resting=self.harmful_sleep, otherwise="/health")

    def watch_check(self, settings: Settings) -> ReadyCheck:
        """For a server that may have run for long, and that asking must not wake or keep awake."""
        return self.ready_check(settings)

    def routes(self, settings: Settings, has_log: bool) -> list[Route]:
        """What the agent may poll, best first."""
        return []

    def read_poll(self, path: str, data: Any) -> Counters:
        return Counters(Traffic())

    def read_condition(self, path: str, data: Any) -> Condition:
        """What a route with a `pattern` has shown."""
        return Condition(asleep=True)

    def read_info(self, document: Any) -> EffectiveSettings:
        """The answer of one of `info_routes`."""
        return EffectiveSettings()


def series(data: Any, name: str, **wanted: str) -> list[float]:
    """One value of a metric for each data-parallel rank. Other ranks repeat it, where they report at all."""
    values: dict[frozenset[tuple[str, str]], float] = {}
    for labels, value in data.get(name, []):
        if wanted.items() <= labels.items():
            key = frozenset((label, text) for label, text in labels.items() if label not in ("tp_rank", "pp_rank"))
            values[key] = max(value, values.get(key, value))
    return list(values.values())


def total(values: list[float]) -> int | None:
    return int(sum(values)) if values else None


def text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) else None
