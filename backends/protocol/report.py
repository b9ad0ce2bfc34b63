"""What is known about one launch. Unknown is None, never 0."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, Union, get_args

from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.states import CauseId, Phase, State

PHASES: tuple[Phase, ...] = get_args(Phase)
Stage = Union[Phase, Literal["", "arguments", "joined", "loaded", "captured"]]
"""How far one rank has come: a phase, or a point between two. Empty if that is not known."""
Platform = Literal["cuda", "rocm", "vulkan", "ascend"]
"""The kind of GPU. A log that shows none of them is assumed to be CUDA's."""


@dataclass(frozen=True)
class Progress:
    """One progress bar: the weights' shards, or a kind of graph capture."""

    kind: str
    done: int | None = None
    total: int | None = None
    size: str = ""
    free_gib: float | None = None
    first_free_gib: float | None = None
    left_s: int | None = None
    """Estimated from the pace after the first steps, which can be far slower than the rest."""


@dataclass(frozen=True)
class Memory:
    """GiB on one GPU; a free figure is the lowest of all ranks."""

    free_before: float | None = None
    free_after_weights: float | None = None
    free_at_capture: float | None = None
    free_at_ready: float | None = None
    total: float | None = None
    weights: float | None = None
    kv: float | None = None
    graphs: float | None = None


@dataclass(frozen=True)
class Throughput:
    """A server's load over the last seconds."""

    total_tok_s: float | None = None
    running: int | None = None
    queued: int | None = None
    kv_usage: float | None = None
    accept_length: float | None = None
    graphs: bool | None = None
    source: Literal["log", "API", "counters"] = "log"
    at: float | None = None
    """When it was logged, on the log's own clock."""
    per_request_tok_s: float | None = None


@dataclass(frozen=True)
class Failure:
    """Why a launch or a server failed."""

    cause: CauseId
    quote: str
    """The line that names the fault."""
    text: str = ""
    """The whole error, with the lines that belong to it."""
    line: int | None = None
    rank: str = ""
    stage: Stage = ""
    folded: int = 0
    certain: bool = True
    """False for an exception at the end of the log, which the server has survived if its process is still alive."""
    summary: str = ""
    details: tuple[str, ...] = ()
    frame: str = ""
    """The innermost frame of its traceback."""
    notices: tuple[str, ...] = ()
    """Lines beside the error in which the engine says what to change."""
    platform: Platform = "cuda"

    def document(self) -> dict[str, Any]:
        """The `error` of a launch report in the JSON interface."""
        return {
            "summary": " ".join([self.summary, *self.details]),
            "quote": self.quote,
            "line": self.line,
            "rank": self.rank or None,
        }


@dataclass(frozen=True)
class Fix:
    """Edits to a profile that may cure a failure."""

    edits: tuple[str, ...]
    why: str


@dataclass(frozen=True)
class Report:
    """What a log reader has found in one launch's log."""

    engine: str
    state: State = "unknown"
    phase: Phase | None = None
    version: str | None = None
    flags: Settings = field(default_factory=dict)
    derived: Settings = field(default_factory=dict)
    """Settings that the engine resolved only after it printed its flags."""
    given: Settings = field(default_factory=dict)
    """The flags that the operator typed, if the log tells them apart from defaults."""
    kv_tokens: int | None = None
    shards: Progress | None = None
    captures: tuple[Progress, ...] = ()
    memory: Memory = Memory()
    throughput: Throughput | None = None
    failure: Failure | None = None
    fixes: tuple[Fix, ...] = ()
    hints: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """Log lines in which the engine says why it changed a setting."""
    phases: tuple[tuple[Phase, float | None], ...] = ()
    """Each phase entered, with its time on the log's own clock."""
    last_time: float | None = None
    ranks: dict[str, Stage] = field(default_factory=dict)

    @property
    def cause(self) -> CauseId | None:
        return self.failure.cause if self.failure else None

    @property
    def effective(self) -> Settings:
        return {**self.flags, **self.derived}

    @property
    def request_context(self) -> int | None:
        """The tokens that one request can have, where slots divide the KV pool among them."""
        context = self.derived.get("slot_context")
        return context if isinstance(context, int) else None

    @property
    def capture(self) -> Progress | None:
        return next((bar for bar in reversed(self.captures) if bar.total is not None), None)

    def document(self) -> dict[str, Any]:
        """The launch report of the JSON interface."""
        capture = self.capture
        return {
            "engine": self.engine,
            "state": self.state,
            "phase": self.phase,
            "kv_tokens": self.kv_tokens,
            "request_context": self.request_context,
            "decode_tok_s": self.throughput.total_tok_s if self.throughput else None,
            "graph_capture": {"done": capture.done, "total": capture.total} if capture else None,
            "flags": self.flags,
            "cause": self.cause,
            "fixes": [{"edits": list(fix.edits), "why": fix.why} for fix in self.fixes],
            "error": self.failure.document() if self.failure else None,
            "hints": list(self.hints),
        }


def phase_seconds(phases: tuple[tuple[Phase, float | None], ...], end: float | None) -> dict[str, float | None]:
    """Time in each phase before serving. A draft model makes phases repeat, so they are added up."""
    seconds: dict[str, float | None] = {}
    ends = [*(began for _, began in phases[1:]), end]
    for (name, began), ended in zip(phases, ends):
        if name == "serving":
            continue
        if began is None or ended is None:
            seconds.setdefault(name, None)
        else:
            seconds[name] = (seconds.get(name) or 0) + max(0, ended - began)
    return seconds
