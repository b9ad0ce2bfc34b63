"""Why an engine runs with a value that nobody asked for."""

from collections.abc import Callable
from dataclasses import dataclass

from servedeck.backends.engines.model_config import ModelConfig
from servedeck.backends.engines.reading.patterns import NO_PATTERNS, Patterns
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.report import Report

Inference = Callable[[Settings, ModelConfig | None], str | None]
"""Works a reason out from the effective settings and the model's config."""


@dataclass(frozen=True)
class Reason:
    """Why the engine chose or changed one setting."""

    text: str
    logged: bool = False
    """Whether the text is a line of the engine's log, and not inferred."""
    override: str = ""
    """The edit or flag that would overrule the engine."""


@dataclass(frozen=True)
class Override:
    """One row of an engine's table of settings that it chooses or changes."""

    fields: str
    """A pattern for the settings' names."""
    logged: Patterns = NO_PATTERNS
    """The log lines that give the reason."""
    inferred: str | Inference = ""
    """The reason where no line gives one."""
    override: str = ""

    def reason(self, report: Report, model: ModelConfig | None) -> Reason | None:
        for note in reversed(report.notes):
            if self.logged.search(note):
                return Reason(note, logged=True, override=self.override)
        text = self.inferred if isinstance(self.inferred, str) else self.inferred(report.effective, model)
        return Reason(text, override=self.override) if text else None
