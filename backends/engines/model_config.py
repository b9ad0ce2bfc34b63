"""Reads a model's own config.json."""

from typing import Any

from servedeck.backends.engines.json_flags import as_table, json_flag
from servedeck.backends.protocol.engines import Settings
from servedeck.profiles.values import number, whole

ModelConfig = dict[str, Any]
LANGUAGE_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
"""The keys under which a multimodal model keeps its language model, outermost first."""
_LENGTH_KEYS = ("max_sequence_length", "seq_length", "max_seq_len", "model_max_length", "max_position_embeddings")


def text_config(config: ModelConfig | None) -> ModelConfig:
    """The whole config, with the nested language settings of a multimodal model copied to its top level."""
    if not config:
        return {}
    nested = config.get("text_config") or config.get("llm_config")
    return {**config, **nested} if isinstance(nested, dict) else dict(config)


def language_config(config: ModelConfig | None) -> ModelConfig:
    """Only the innermost language section, which is where the engines read lengths and head counts."""
    config = config or {}
    for key in LANGUAGE_SECTIONS:
        if isinstance(config.get(key), dict):
            return language_config(config[key])
    return config


def rope_settings(config: ModelConfig) -> list[ModelConfig]:
    """A config's RoPE tables, under either of their names. Some models have one for each kind of layer."""
    tables = [config[key] for key in ("rope_scaling", "rope_parameters") if isinstance(config.get(key), dict)]
    return [*tables, *(inner for table in tables for inner in table.values() if isinstance(inner, dict))]


def context_limit(config: ModelConfig | None) -> int | None:
    """The longest context that a model's config allows, RoPE scaling included, as SGLang reads it."""
    config = language_config(config)
    factor = max(map(_rope_factor, rope_settings(config)), default=1)
    for key in _LENGTH_KEYS:
        if config.get(key):
            return whole(whole(config[key]) * factor)
    return None


def _rope_factor(rope: ModelConfig) -> float:
    is_already_scaled = "original_max_position_embeddings" in rope or rope.get("rope_type") == "llama3"
    return 1 if is_already_scaled else number(rope.get("factor")) or 1


def with_overrides(config: ModelConfig | None, settings: Settings, flag: str) -> ModelConfig | None:
    """The language settings after the JSON in `flag` has overridden them. None where the result is not certain."""
    if as_table(settings.get(flag) or {}) is None:
        return None
    overrides = json_flag(settings, flag)
    if overrides and language_config(config) is not config:  # engines apply them to nested configs differently
        return None
    return {**language_config(config), **overrides}
