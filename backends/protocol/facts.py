"""facts.json: what a run ran, and on what. What could not be read is None."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from servedeck.backends.protocol.codec import unknown_keys

ModelPlace = Literal["local", "cache", "hub", "missing"]
"""`hub` is a hub name that is not downloaded yet."""


@dataclass(frozen=True)
class CodeFacts:
    """The engine's code: its versions, its interpreter and any local edits."""

    versions: dict[str, str | None]
    program: str | None = None
    python: str | None = None
    installed: bool | None = None
    revision: str | None = None
    edited: dict[str, str] | None = None
    """A digest of each file that differs from the wheel or the commit."""
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class ModelFacts:
    """The model that a run loaded."""

    config: dict[str, Any] | None
    """The model's own config.json."""
    weight_bytes: int | None
    name: str = ""
    where: ModelPlace = "local"
    changed_at: int | None = None
    """When the newest of its weights' files was written. New weights can have the size of the old ones."""
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class GpuFacts:
    total_mib: int | None
    index: int = 0
    uuid: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class HardwareFacts:
    gpus: list[GpuFacts]
    driver: str | None = None
    kernel: str | None = None
    cpus: int | None = None
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class Facts:
    code: CodeFacts | None = None
    models: dict[str, ModelFacts] = field(default_factory=dict)
    """By role: `model` or `draft`."""
    hardware: HardwareFacts | None = None
    unknown: dict[str, Any] = unknown_keys()

    @property
    def python(self) -> str | None:
        return self.code.python if self.code else None

    @property
    def model_config(self) -> dict[str, Any] | None:
        model = self.models.get("model")
        return model.config if model else None
