"""Operations that look at the models and the engines that are on a node. No weights are read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from servedeck.backends.protocol.facts import ModelPlace
from servedeck.backends.protocol.launchers import LauncherSettings
from servedeck.backends.protocol.operations.base import Query

TensorPart = Literal["embedding", "head", "attention", "experts", "dense", "copied", "encoder", "prediction"]
"""The parts that engines split differently. `copied` is what every rank holds whole, such as norms and routers."""
ModelFormat = Literal["transformers", "gguf"]


@dataclass(frozen=True)
class Tensors:
    """The total size of all tensors of one part, layer and type."""

    part: TensorPart
    layer: int | None
    dtype: str
    """The type as safetensors names it. Empty for other formats."""
    bytes: int


@dataclass(frozen=True)
class ModelFiles:
    """What the headers of a model's files say."""

    name: str
    where: ModelPlace = "local"
    format: ModelFormat | None = None
    config: dict[str, Any] | None = None
    """Its config.json, or the keys of a GGUF file without the tokenizer's."""
    tensors: list[Tensors] = field(default_factory=list)
    rows: dict[str, int] = field(default_factory=dict)
    """The row counts of a few first-layer tensors. They give dimensions that a config may leave out."""
    problem: str = ""
    """Why its weights could not be added up."""
    is_broken: bool = False
    """Whether the `problem` would also stop an engine from loading the weights."""


@dataclass(frozen=True)
class Place:
    """The folder and the variables that a model's name is looked up with."""

    cwd: str = ""
    env: dict[str, str] = field(default_factory=dict)
    launcher: LauncherSettings | None = None


@dataclass(frozen=True)
class ReadModel(Query[ModelFiles]):
    name: str
    place: Place
    revision: str = ""
    cache_folder: str = ""
    """If given, it replaces the hub's usual cache."""


@dataclass(frozen=True)
class ListedModel:
    name: str
    """A path, or the hub's name of a model in the cache."""
    format: ModelFormat
    bytes: int
    architecture: str = ""


@dataclass(frozen=True)
class FindModels(Query["list[ListedModel]"]):
    """Looks in the hub's cache, in the usual folders, and beside the models that are known already."""

    known: list[str]


@dataclass(frozen=True)
class InstalledEngine:
    engine: str
    program: str
    """The Python of its environment, or else its own executable."""
    version: str = ""


@dataclass(frozen=True)
class FindEngines(Query["list[InstalledEngine]"]):
    """Looks on the PATH and in the usual places for environments. Nothing is run."""

    programs: dict[str, str]
    """Maps each engine to the name of its executable."""
    known: list[str]
    """Programs that engines have run from."""
