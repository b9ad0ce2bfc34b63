"""What decides the size of a model's cache."""

from dataclasses import dataclass
from typing import Any


class UnknownShapeError(Exception):
    """The model's cache cannot be worked out. Its text says why."""


@dataclass(frozen=True)
class Attention:
    """What one layer keeps for each token, in elements."""

    kv_heads: int
    key_size: int
    value_size: int
    """0 for MLA, which keeps one latent and no values."""
    window: int | None = None
    index_size: int = 0
    """The size of the indexer's key, in sparse MLA."""

    @property
    def is_latent(self) -> bool:
        return self.value_size == 0


@dataclass(frozen=True)
class State:
    """What one recurrent layer keeps for each request, in elements."""

    convolution: int
    recurrent: int


@dataclass(frozen=True)
class Layer:
    """What one layer keeps. It can have attention, a recurrent state, both or neither."""

    attention: Attention | None = None
    state: State | None = None


@dataclass(frozen=True)
class Shape:
    """A model's family and its layers."""

    family: str
    layers: tuple[Layer, ...]
    prediction_layers: int = 0
    """The layers for multi-token prediction, which are loaded only for speculative decoding."""

    @property
    def attentions(self) -> list[Attention]:
        return [layer.attention for layer in self.layers if layer.attention]

    @property
    def formula(self) -> str:
        """The kind of cache, as in `GQA with sliding windows`."""
        attentions = self.attentions
        if not attentions:
            return "recurrent state"
        kind = "MLA" if attentions[0].is_latent else "GQA"
        if attentions[0].index_size:
            kind = "sparse MLA"
        if any(layer.state for layer in self.layers):
            return f"{kind} with recurrent state"
        return f"{kind} with sliding windows" if any(attention.window for attention in attentions) else kind


MOST_LAYERS = 1024
LARGEST_DIMENSION = 1 << 32


class Dimensions:
    """Reads positive whole numbers from a config. A missing one is never guessed."""

    def __init__(self, keys: dict[str, Any]) -> None:
        self.keys = keys

    def get(self, *names: str) -> int | None:
        """The first of these that the config has."""
        for name in names:
            value = self.keys.get(name)
            if type(value) is int and 0 < value < LARGEST_DIMENSION:
                return value
        return None

    def need(self, *names: str) -> int:
        value = self.get(*names)
        if value is None:
            raise UnknownShapeError(f"The model does not give its {names[0]}.")
        return value

    def layer_count(self, *names: str) -> int:
        count = self.need(*names)
        if count > MOST_LAYERS:
            raise UnknownShapeError(f"The model claims {count:,} layers.")
        return count

    def for_each_layer(self, name: str, count: int) -> list[Any] | None:
        values = self.keys.get(name)
        if not isinstance(values, list):
            return None
        if len(values) < count:
            raise UnknownShapeError(f"The model's {name} does not cover its {count} layers.")
        return values[:count]
