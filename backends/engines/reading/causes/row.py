"""One row of the table of causes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from servedeck.backends.engines.reading.patterns import NO_PATTERNS, Patterns
from servedeck.backends.protocol.report import Failure, Fix, Platform
from servedeck.backends.protocol.states import CauseId

EngineName = Literal["sglang", "vllm", "llamacpp", "other"]


@dataclass(frozen=True)
class Variant:
    """Errors of one cause that need a summary and fixes of their own."""

    patterns: Patterns
    summary: str
    fixes: tuple[Fix, ...] = ()


@dataclass(frozen=True)
class Cause:
    """One reason for which a server fails, with the errors that show it and what to do about it."""

    id: CauseId
    summary: str
    patterns: Patterns = NO_PATTERNS
    """Errors of Python, CUDA, the system and libraries that engines share."""
    engine_patterns: dict[EngineName, Patterns] = field(default_factory=dict)
    """One engine's own errors. They are tried before any row's `patterns`."""
    weak_patterns: Patterns = NO_PATTERNS
    """Wordings that other causes' errors contain too. They are tried last."""
    fixes: tuple[Fix, ...] = ()
    """Fixes that hold for every engine. An engine's advisor adds those that need its flags or its arithmetic."""
    platform_fixes: dict[Platform, tuple[Fix, ...]] = field(default_factory=dict)
    variants: tuple[Variant, ...] = ()

    def summary_of(self, failure: Failure) -> str:
        variant = self._variant_of(failure)
        return failure.summary or (variant.summary if variant else self.summary)

    def fixes_for(self, failure: Failure) -> tuple[Fix, ...]:
        if variant := self._variant_of(failure):
            return variant.fixes
        return (*self.fixes, *self.platform_fixes.get(failure.platform, ()))

    def _variant_of(self, failure: Failure) -> Variant | None:
        return next((variant for variant in self.variants if variant.patterns.search(failure.text)), None)
