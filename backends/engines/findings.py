"""What an engine can say of a launch before it happens, or of a setting that nobody asked for."""

from dataclasses import dataclass
from typing import Any, Literal

from servedeck.backends.protocol.states import CauseId

Severity = Literal["error", "warning"]
Verdict = Literal["fits", CauseId]
"""That a launch will fit, why it will not, or `unknown`."""


@dataclass(frozen=True)
class Prediction:
    verdict: Verdict = "unknown"
    why: str = ""
    kv_tokens: int | None = None
    capture_free_gib: float | None = None
    workable: tuple[float, float] | None = None

    def describe(self, run: int | None = None) -> str:
        parts = [f"{self.kv_tokens:,} KV tokens"] if self.kv_tokens else []
        parts += [] if self.capture_free_gib is None else [f"{self.capture_free_gib:.1f} GiB free at capture"]
        parts += [f"workable {self.workable[0]:.2f}-{self.workable[1]:.2f}"] if self.workable else []
        source = f" from run {run}" if run else ""
        if not parts and self.verdict == "unknown":
            return f"No estimate{source}. {self.why}"
        return f"Estimate{source}: {', '.join(parts) or 'it fails'}. {self.why}".strip()

    def document(self) -> dict[str, Any]:
        free = None if self.capture_free_gib is None else round(self.capture_free_gib, 2)
        keys = {"kv_tokens": self.kv_tokens, "capture_free_gib": free, "verdict": self.verdict}
        return {**keys, "workable_range": self.workable and list(self.workable), "why": self.why}


@dataclass(frozen=True)
class Problem:
    severity: Severity
    cause: CauseId | None
    message: str


@dataclass(frozen=True)
class Reason:
    """Why the engine runs with a value that nobody asked for."""

    text: str
    logged: bool = False
    override: str = ""
