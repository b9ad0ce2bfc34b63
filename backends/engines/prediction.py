"""What an earlier launch says about the next one."""

import re
from dataclasses import dataclass
from typing import Literal

from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.report import Report
from servedeck.backends.protocol.states import CauseId
from servedeck.profiles.values import flag_name, same_value

Verdict = Literal["fits", CauseId]
"""`fits`, the cause with which a launch would fail, or `unknown`."""


@dataclass(frozen=True)
class Prediction:
    """Whether a launch will fit its GPUs, and with how large a KV cache."""

    verdict: Verdict = "unknown"
    why: str = ""
    kv_tokens: int | None = None
    capture_free_gib: float | None = None
    usable_range: tuple[float, float] | None = None
    """The lowest and highest share of the GPU that should work."""

    def describe(self, run: int | None = None) -> str:
        parts = []
        if self.kv_tokens:
            parts.append(f"{self.kv_tokens:,} KV tokens")
        if self.capture_free_gib is not None:
            parts.append(f"{max(0, self.capture_free_gib):.1f} GiB free at capture")
        if self.usable_range:
            lowest, highest = self.usable_range
            parts.append(f"usable range {lowest:.2f}-{highest:.2f}")
        source = f" from run {run}" if run else ""
        if not parts and self.verdict == "unknown":
            return f"No estimate{source}. {self.why}"
        return f"Estimate{source}: {', '.join(parts) or 'it fails'}. {self.why}".strip()

    def document(self) -> dict[str, object]:
        """The prediction of the JSON interface."""
        return {
            "kv_tokens": self.kv_tokens,
            "capture_free_gib": None if self.capture_free_gib is None else round(self.capture_free_gib, 2),
            "verdict": self.verdict,
            "workable_range": list(self.usable_range) if self.usable_range else None,
            "why": self.why,
        }


def real_changes(report: Report, changed: Settings) -> Settings:
    """Leaves out the settings whose values the earlier launch had already."""
    return {field: value for field, value in changed.items() if not same_value(value, report.flags.get(field))}


def why_not_predictable(changed: Settings, layout_fields: re.Pattern[str]) -> str | None:
    """Says why there can be no prediction, if a setting that matches `layout_fields` has changed.

    Those are the settings that change the size of the weights or of a token in the cache.
    """
    for field in changed:
        if layout_fields.fullmatch(field):
            return f"The earlier launch's figures do not apply to another {flag_name(field)}."
    return None
