"""A model as a launch would load it: its files, and the shape that follows from them and from the flags."""

from dataclasses import dataclass
from functools import cached_property

from servedeck.backends.engines.json_flags import merged
from servedeck.backends.engines.model_config import LANGUAGE_SECTIONS, ModelConfig, context_limit
from servedeck.backends.engines.sizing.config_shape import shape_of_config
from servedeck.backends.engines.sizing.gguf_shape import own_keys, shape_of_gguf
from servedeck.backends.engines.sizing.shape import LARGEST_DIMENSION, Dimensions, Shape, UnknownShapeError
from servedeck.backends.protocol.operations.models import ModelFiles

GIB = 1 << 30
GEMMA3_POSITIONS = 131072
"""Gemma 3's published configs leave this out, since it is the default in transformers."""


@dataclass(frozen=True)
class Model:
    """A model's files, with the overrides of its config that a launch gives."""

    files: ModelFiles
    overrides: ModelConfig

    @cached_property
    def config(self) -> ModelConfig:
        """The config of its language model, with the overrides applied."""
        if self.files.format == "gguf":
            return own_keys(self.files.config or {})
        config = merged(self.files.config or {}, self.overrides)
        for section in LANGUAGE_SECTIONS:
            if isinstance(config.get(section), dict):
                config = {**config, **config[section]}
        return config

    @cached_property
    def _shape_or_why_not(self) -> Shape | str:
        if not self.files.config:
            return self.why_no_weights or "It has no config.json that can be read."
        try:
            if self.files.format == "gguf":
                return shape_of_gguf(self.files.config)
            return shape_of_config(self.config, self.files.rows)
        except UnknownShapeError as error:
            return str(error)

    @property
    def shape(self) -> Shape | None:
        return self._shape_or_why_not if isinstance(self._shape_or_why_not, Shape) else None

    @property
    def why_no_shape(self) -> str:
        return self._shape_or_why_not if isinstance(self._shape_or_why_not, str) else ""

    @property
    def why_no_weights(self) -> str:
        if self.files.where == "hub":
            return f"{self.files.name} is not on the node yet."
        if self.files.where == "missing":
            return f"{self.files.name} does not exist on the node."
        return self.files.problem

    def _dimension(self, *names: str) -> int | None:
        return Dimensions(self.config).get(*names)

    @property
    def layer_count(self) -> int | None:
        return len(self.shape.layers) if self.shape else self._dimension("num_hidden_layers", "block_count")

    @property
    def heads(self) -> int | None:
        return self._dimension("num_attention_heads", "n_head")

    @property
    def hidden_size(self) -> int | None:
        return self._dimension("hidden_size", "n_embd", "embedding_length")

    @property
    def vocabulary(self) -> int | None:
        return self._dimension("vocab_size")

    @property
    def longest_context(self) -> int | None:
        if self.files.format == "gguf":
            return self._dimension("context_length")
        limit = context_limit(self.config)
        if limit and 0 < limit < LARGEST_DIMENSION:
            return limit
        if self.shape and self.shape.family == "gemma3":
            return GEMMA3_POSITIONS
        return self._dimension("n_positions")

    @property
    def has_experts(self) -> bool:
        return any(tensors.part == "experts" for tensors in self.files.tensors)

    @property
    def is_multimodal(self) -> bool:
        return "vision_config" in self.config or "audio_config" in self.config

    @property
    def is_quantized(self) -> bool:
        return bool(self.config.get("quantization_config")) or self.files.format == "gguf"
