"""The operation that sends a load to a server, and what it gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from servedeck.backends.protocol.engines import Route
from servedeck.backends.protocol.operations.base import LongChange, Target
from servedeck.backends.protocol.results import Excerpt
from servedeck.backends.protocol.timings import Distribution, LatencyLimits, RequestTiming

SHORTEST_STEP_S = 0.0005
"""Chunks that arrive faster than this after a long wait were buffered, and say nothing of decode speed."""


@dataclass(frozen=True)
class Prompt:
    """The start of one conversation. Its messages and tools are sent as they are."""

    messages: tuple[dict[str, Any], ...]
    tools: tuple[dict[str, Any], ...] = ()
    turns: tuple[str, ...] = ()
    """What the user says after each answer."""
    may_repeat: bool = False
    fields: dict[str, Any] = field(default_factory=dict)
    """Its own `max_tokens`, `temperature` and so on. They override those of the whole load."""
    input_tokens: int = 0
    """Filler text brings it up to this length."""


@dataclass(frozen=True)
class Filler:
    """How many tokens a server makes of filler text. The text is generated on the node, so it need not be sent."""

    tokens_per_word: float = 1
    overhead_tokens: float = 0
    """The tokens of a prompt with no filler: its chat template, its code word and its question."""


@dataclass(frozen=True)
class TimedRequest:
    """How one request of a load went. The token counts are the server's own."""

    chunks: int
    error: str | None = None
    ttft_s: float | None = None
    decode_s: float | None = None
    """From the last of the `first_chunks` to the end."""
    first_chunks: int = 1
    tokens: int | None = None
    first_tokens: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    suspect: Excerpt | None = None
    conversation: int = 0
    start_s: float = 0
    e2e_s: float | None = None
    late_s: float | None = None
    """How long after its scheduled time it was begun."""

    @property
    def output_tokens(self) -> int:
        return self.chunks if self.tokens is None else self.tokens

    @property
    def came_at_once(self) -> bool:
        later_chunks = self.chunks - self.first_chunks
        if later_chunks < 1 or not self.decode_s:
            return True
        return self.decode_s / later_chunks < SHORTEST_STEP_S and self.decode_s < (self.ttft_s or 0) / 10

    @property
    def decode_tok_s(self) -> float | None:
        """Tokens after the first chunk over the time after it. Undefined where all came at once."""
        if self.came_at_once or not self.decode_s:
            return None
        tokens = self.tokens or self.chunks
        if self.first_chunks > 1:
            in_first_chunk = round(tokens * self.first_chunks / self.chunks)
        elif self.first_tokens:
            in_first_chunk = self.first_tokens
        elif tokens % self.chunks == 0:
            in_first_chunk = tokens // self.chunks
        else:
            in_first_chunk = 1
        return (tokens - in_first_chunk) / self.decode_s if tokens > in_first_chunk else None

    def timing(self) -> RequestTiming:
        rate = self.decode_tok_s
        return RequestTiming(
            start_s=round(self.start_s, 4),
            ttft_ms=_milliseconds(self.ttft_s),
            tpot_ms=_milliseconds(1 / rate) if rate else None,
            e2e_ms=_milliseconds(self.e2e_s),
            input_tokens=self.prompt_tokens,
            output_tokens=self.output_tokens,
            failed=bool(self.error),
        )


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 3)


@dataclass(frozen=True)
class LoadProgress:
    """How far a load has come."""

    done: int = 0
    errors: int = 0
    quiet_s: float = 0
    """The time since any open stream had a token."""


@dataclass(frozen=True)
class LoadResult:
    """The timings of a whole load."""

    seconds: float
    stalled: int
    requests: tuple[TimedRequest, ...]
    gaps_ms: Distribution
    """The times between chunks."""
    client_cpu: float
    sample: str
    model: str | None = None


@dataclass(frozen=True)
class GiveUp:
    """When to end a load early.

    No more conversations begin once over `most_misses` requests of conversations `first` to `last` have missed the
    limits.
    """

    limits: LatencyLimits
    first: int
    last: int
    most_misses: int


@dataclass(frozen=True)
class RunLoad(LongChange[LoadResult, LoadProgress]):
    """Holds a number of streaming conversations with a server, and times them on the node."""

    needs_shell = False

    target: Target
    prompts: tuple[Prompt, ...]
    body: dict[str, Any]
    """Fields for every request."""
    conversations: int
    starts_s: tuple[float, ...]
    """The start time of each stream, in order. In an open loop, that of each conversation."""
    stall_s: float
    harmful_sleep: tuple[Route, ...]
    """Routes that show the server to be in a sleep in which a request could crash it."""
    is_open_loop: bool = False
    seed: str | None = None
    """Loads with the same seed give their conversations the same code words."""
    filler: Filler = Filler()
    shared_tokens: int = 0
    """Every prompt begins with the same filler of this length."""
    shares_system_prompt: bool = False
    give_up: GiveUp | None = None
