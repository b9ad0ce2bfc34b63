"""Reads a model's shape from the keys of its GGUF file."""

from typing import Any

from servedeck.backends.engines.sizing import families
from servedeck.backends.engines.sizing.shape import Attention, Dimensions, Layer, Shape, State, UnknownShapeError

LLAMA4_WINDOW = 8192
GEMMA3N_LAYERS_WITH_CACHE = 20
EXAONE4_LAYERS_WITH_WINDOWS = 64
"""llama.cpp has these three built in."""


def own_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """A GGUF file's keys without the architecture's prefix: `llama.block_count` becomes `block_count`."""
    prefix = f"{keys.get('general.architecture')}."
    return {key.removeprefix(prefix): value for key, value in keys.items()}


def shape_of_gguf(keys: dict[str, Any]) -> Shape:
    family = families.family_of(str(keys.get("general.architecture") or ""))
    dimensions = Dimensions(own_keys(keys))
    prediction_layers = dimensions.get("nextn_predict_layers") or 0
    count = dimensions.layer_count("block_count") - prediction_layers
    with_cache = count - (dimensions.get("attention.shared_kv_layers") or 0)
    if family == "gemma3n":
        with_cache = GEMMA3N_LAYERS_WITH_CACHE
    layers = [_layer(family, dimensions, index, count) if index < with_cache else Layer() for index in range(count)]
    return Shape(family, tuple(layers), prediction_layers)


def _of_layer(dimensions: Dimensions, name: str, index: int, count: int) -> int | None:
    """A key can have one value, or one for each layer."""
    values = dimensions.for_each_layer(name, count)
    value = values[index] if values else dimensions.keys.get(name)
    return value if isinstance(value, int) and value >= 0 else None


def _is_delta_net_layer(dimensions: Dimensions, index: int, count: int) -> bool:
    if recurrent := dimensions.for_each_layer("attention.recurrent_layers", count):
        return bool(recurrent[index])
    return (index + 1) % dimensions.need("full_attention_interval") != 0


def _layer(family: str, dimensions: Dimensions, index: int, count: int) -> Layer:
    if family in families.DELTA_NET and _is_delta_net_layer(dimensions, index, count):
        return Layer(state=_state(family, dimensions))
    attention = _attention(family, dimensions, index, count)
    if family == "falconh1":  # each of its layers has both
        return Layer(attention, _state(family, dimensions))
    if attention or family not in families.MAMBA | families.SHORT_CONVOLUTION:
        return Layer(attention)
    is_feed_forward = family.startswith("nemotronh") and _of_layer(dimensions, "feed_forward_length", index, count)
    return Layer() if is_feed_forward else Layer(state=_state(family, dimensions))


def _attention(family: str, dimensions: Dimensions, index: int, count: int) -> Attention | None:
    heads = _of_layer(dimensions, "attention.head_count", index, count)
    kv_heads = _of_layer(dimensions, "attention.head_count_kv", index, count)
    if kv_heads == 0 or heads == 0:
        return None
    if heads is None:
        raise UnknownShapeError("The model does not give its attention.head_count.")
    window = _window(family, dimensions, index, count)
    suffix = "_swa" if window and dimensions.get("attention.key_length_swa") else ""
    key_size = dimensions.get(f"attention.key_length{suffix}") or dimensions.need("embedding_length") // heads
    value_size = dimensions.get(f"attention.value_length{suffix}") or key_size
    if dimensions.get("attention.key_length_mla"):  # a file from before this key is served with whole heads
        value_size = 0
    return Attention(kv_heads or heads, key_size, value_size, window)


def _window(family: str, dimensions: Dimensions, index: int, count: int) -> int | None:
    """llama.cpp keeps a smaller cache only for the architectures that mix their layers."""
    window = dimensions.get("attention.sliding_window")
    if family == "llama4" and dimensions.keys.get("attention.sliding_window") != 0:
        window = LLAMA4_WINDOW
    if family == "exaone4" and count != EXAONE4_LAYERS_WITH_WINDOWS:
        return None
    period = families.WINDOWED.get("olmo3" if family == "olmo2" else family)
    if not (window and period):
        return None
    if windowed := dimensions.for_each_layer("attention.sliding_window_pattern", count):
        return window if windowed[index] else None
    period = dimensions.get("attention.sliding_window_pattern") or period
    return window if (index + 1) % period else None


def _state(family: str, dimensions: Dimensions) -> State:
    if family in families.SHORT_CONVOLUTION:
        return State((dimensions.need("shortconv.l_cache") - 1) * dimensions.need("embedding_length"), 0)
    inner = dimensions.need("ssm.inner_size")
    state_size = dimensions.need("ssm.state_size")
    groups = dimensions.get("ssm.group_count") or 0
    return State((dimensions.need("ssm.conv_kernel") - 1) * (inner + 2 * groups * state_size), inner * state_size)
