"""A run's fingerprint, which is its answers to fixed prompts, and how two fingerprints compare."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from servedeck.backends.protocol.codec import unknown_keys

PromptKind = Literal["short", "long", "cache hit", "tool call", "own"]
AnswersVerdict = Literal["same", "changed", "unknown"]


@dataclass(frozen=True)
class Answer:
    """A greedy answer to one prompt."""

    text: str = ""
    tokens: tuple[str, ...] = ()
    """Empty where the server gives no log-probabilities."""
    top_logprobs: tuple[dict[str, float], ...] = ()
    """For each of `tokens`, the likeliest tokens at that position, with their log-probabilities."""
    prompt_tokens: int | None = None
    tool_calls: tuple[str, ...] = ()
    """The names of the tools, as the server's parser found them."""
    refusal: str | None = None
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class PromptAnswers:
    """One prompt's answer by itself, and while all the other prompts were being answered too."""

    label: str
    kind: PromptKind
    alone: Answer
    under_load: Answer
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class Fingerprint:
    """answers-ID.json in a run's folder. It holds no prompt, only their `prompts_id`."""

    prompts_id: str
    answers: tuple[PromptAnswers, ...]
    model: dict[str, Any] = field(default_factory=dict)
    """What is known of the model's shape, under the names of a config.json."""
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class Fork:
    """The point at which two answers to one prompt begin to differ."""

    prompt: str
    shared: str
    """The text that both answers have up to that point."""
    a: str
    b: str
    width: float | None
    """How far A preferred its own token to B's, in nats."""
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class AnswersComparison:
    """Whether B answers as A does. It says nothing of which is better."""

    verdict: AnswersVerdict
    sentence: str
    kl: float | None = None
    floor_kl: float | None = None
    examples: tuple[Fork, ...] = ()
    """The widest forks first."""
    not_compared: tuple[str, ...] = ()
    unknown: dict[str, Any] = unknown_keys()
