"""Reads a model's own config.json."""

from typing import Any

from servedeck.profiles.values import whole

ModelConfig = dict[str, Any]
_LENGTH_KEYS = ("max_sequence_length", "seq_length", "max_seq_len", "model_max_length", "max_position_embeddings")


def text_config(config: ModelConfig | None) -> ModelConfig:
    """A model's language settings, which multimodal models nest."""
    if not config:
        return {}
    nested = config.get("text_config") or config.get("llm_config")
    return {**config, **nested} if isinstance(nested, dict) else dict(config)


def context_limit(config: ModelConfig | None) -> int | None:
    """The longest context that a model's config allows, RoPE scaling included."""
    config = text_config(config)
    for key in _LENGTH_KEYS:
        if config.get(key):
            return whole(config[key]) * _rope_factor(config)
    return None


def _rope_factor(config: ModelConfig) -> int:
    rope = config.get("rope_scaling")
    if not isinstance(rope, dict):
        return 1
    is_already_scaled = "original_max_position_embeddings" in rope or rope.get("rope_type") == "llama3"
    return 1 if is_already_scaled else whole(rope.get("factor"), 1)
