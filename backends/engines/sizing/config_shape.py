"""Reads a model's shape from its config.json."""

from dataclasses import replace

from servedeck.backends.engines.model_config import ModelConfig
from servedeck.backends.engines.sizing import families
from servedeck.backends.engines.sizing.cache import SharingLayer
from servedeck.backends.engines.sizing.shape import Attention, Dimensions, Layer, Shape, State, UnknownShapeError

_FULL = ("full_attention", "attention", "*")
_WINDOWED = ("sliding_attention", "chunked_attention")
_RECURRENT = ("linear_attention", "mamba", "conv", "M")
_WITHOUT_CACHE = ("mlp", "moe", "-", "E")
_CHANGING_THE_CACHE = ("multi_query", "use_cla", "use_mla")
"""Switches that make an otherwise known family keep something else."""


def shape_of_config(config: ModelConfig, rows: dict[str, int]) -> Shape:
    """`config` is the language model's config. `rows` gives the number of rows in each tensor of its first layer."""
    architectures = config.get("architectures")
    first_architecture = architectures[0] if isinstance(architectures, list) and architectures else ""
    family = families.family_of(str(config.get("model_type") or first_architecture))
    dimensions = Dimensions({**_from_tensors(rows), **config} if family.startswith("gemma") else config)
    for switch in _CHANGING_THE_CACHE:
        if config.get(switch) and family not in families.LATENT:
            raise UnknownShapeError(f"The cache of a model with {switch} is not known.")
    kinds = _layer_kinds(family, dimensions, _layer_count(dimensions))
    layers = [_layer(family, _of_layer(dimensions, index), kind) for index, kind in enumerate(kinds)]
    first_sharing = max(0, len(layers) - _sharing_layers(family, dimensions))
    layers[first_sharing:] = [SharingLayer(unused=layer.attention) for layer in layers[first_sharing:]]
    return Shape(family, tuple(layers), dimensions.get("num_nextn_predict_layers", "mtp_num_hidden_layers") or 0)


def _from_tensors(rows: dict[str, int]) -> ModelConfig:
    """Reads head sizes and counts from the tensors, since Gemma's configs leave out values that equal the default."""
    head_size = rows.get("k_norm")
    if not head_size:
        return {}
    return {
        "head_dim": head_size,
        "num_attention_heads": rows.get("q_proj", 0) // head_size,
        "num_key_value_heads": rows.get("k_proj", 0) // head_size,
    }


def _layer_count(dimensions: Dimensions) -> int:
    """Transformers 5 saves Nemotron-H with only the list of its layers."""
    listed = dimensions.keys.get("layers_block_type")
    counted = {"num_layers": len(listed)} if isinstance(listed, list) else {}
    return Dimensions({**counted, **dimensions.keys}).layer_count("num_hidden_layers", "n_layer", "num_layers")


def _sharing_layers(family: str, dimensions: Dimensions) -> int:
    """How many of the last layers read earlier layers' cache."""
    if family == "gemma3n" and "num_kv_shared_layers" not in dimensions.keys:  # its class's default is not 0
        raise UnknownShapeError("The model does not give its num_kv_shared_layers.")
    return dimensions.get("num_kv_shared_layers") or 0


def _of_layer(dimensions: Dimensions, index: int) -> Dimensions:
    """One layer's dimensions.

    Transformers 5 lists a layer's differences under its number, which may have leading zeros.
    """
    differences = dimensions.keys.get("per_layer_config")
    if not isinstance(differences, dict):
        return dimensions
    for number, own in differences.items():
        if number == str(index).zfill(len(number)) and isinstance(own, dict):
            if own.get("skip"):
                raise UnknownShapeError("The model skips parts of some layers, so its cache is not known.")
            return Dimensions({**dimensions.keys, **own})
    return dimensions


def _every_nth(period: int, count: int, others: str) -> list[str]:
    return ["full_attention" if (index + 1) % period == 0 else others for index in range(count)]


def _layer_kinds(family: str, dimensions: Dimensions, count: int) -> list[str]:
    keys = dimensions.keys
    listed = dimensions.for_each_layer("layer_types", count) or dimensions.for_each_layer("layers_block_type", count)
    if listed:
        return [str(kind) for kind in listed]
    if isinstance(pattern := keys.get("hybrid_override_pattern"), str):
        if len(pattern) < count:
            raise UnknownShapeError(f"The model's hybrid_override_pattern does not cover its {count} layers.")
        return list(pattern[:count])
    if family in families.DELTA_NET:
        return _every_nth(dimensions.need("full_attention_interval"), count, "linear_attention")
    if family in families.WINDOWED and _window(dimensions):
        period = dimensions.get("sliding_window_pattern") or families.WINDOWED[family]
        return _every_nth(period, count, "sliding_attention")
    if family == "jamba":
        period = dimensions.need("attn_layer_period")
        offset = keys.get("attn_layer_offset")
        return ["attention" if index % period == offset else "mamba" for index in range(count)]
    if family != "falconh1" and family in families.MAMBA | families.SHORT_CONVOLUTION:
        attending = keys.get("attn_layer_indices") or keys.get("full_attn_idxs")
        if not isinstance(attending, list):
            raise UnknownShapeError("The model does not say which of its layers attend.")
        return ["attention" if index in attending else "mamba" for index in range(count)]
    has_window = _window(dimensions) and keys.get("use_sliding_window", not family.startswith("qwen"))
    first_with_window = (dimensions.get("max_window_layers") or 0) if has_window else count
    return ["full_attention" if index < first_with_window else "sliding_attention" for index in range(count)]


def _window(dimensions: Dimensions) -> int | None:
    return dimensions.get("sliding_window", "attention_chunk_size")


def _layer(family: str, dimensions: Dimensions, kind: str) -> Layer:
    if family == "falconh1":  # each of its layers has both
        return Layer(_attention(family, dimensions), _state(family, dimensions))
    if kind in _FULL:
        return Layer(_global_attention(family, dimensions))
    if kind in _WINDOWED:
        return Layer(replace(_attention(family, dimensions), window=_window(dimensions)))
    if kind in _RECURRENT:
        return Layer(state=_state(family, dimensions))
    if kind in _WITHOUT_CACHE:
        return Layer()
    if kind == "deepseek_sparse_attention" and family in families.LATENT:
        return Layer(_attention(family, dimensions))
    raise UnknownShapeError(f"The model has layers of the kind {kind[:40]}, whose cache is not known.")


def _attention(family: str, dimensions: Dimensions) -> Attention:
    if family in families.LATENT:
        latent = dimensions.need("kv_lora_rank") + dimensions.need("qk_rope_head_dim")
        return Attention(1, latent, 0, index_size=dimensions.get("index_head_dim") or 0)
    head_size = _head_size(family, dimensions)
    return Attention(_kv_heads(family, dimensions), head_size, dimensions.get("v_head_dim") or head_size)


def _head_size(family: str, dimensions: Dimensions) -> int:
    names = ("head_dim", "attention_head_dim", "kv_channels")
    has_default = family in families.WITH_DEFAULT_HEAD_SIZE and "head_dim" not in dimensions.keys
    if dimensions.get(*names) or has_default:
        return dimensions.need(*names)
    return dimensions.need("hidden_size", "n_embd") // dimensions.need("num_attention_heads", "n_head")


def _kv_heads(family: str, dimensions: Dimensions) -> int:
    """A null `num_key_value_heads` means as many KV heads as attention heads."""
    has_default = family not in families.WITHOUT_DEFAULT_KV_HEADS and "num_key_value_heads" not in dimensions.keys
    if dimensions.keys.get("num_key_value_heads") is not None or has_default:
        return dimensions.need("num_key_value_heads")
    return dimensions.need("num_attention_heads", "n_head")


def _global_attention(family: str, dimensions: Dimensions) -> Attention:
    """Gemma 4's layers without a window have heads of their own size and number."""
    attention = _attention(family, dimensions)
    if not family.startswith("gemma4") or dimensions.keys.get("per_layer_config") is not None:
        return attention
    head_size = dimensions.need("global_head_dim")
    kv_heads = dimensions.get("num_global_key_value_heads") if dimensions.keys.get("attention_k_eq_v") else None
    return Attention(kv_heads or attention.kv_heads, head_size, head_size)


def _state(family: str, dimensions: Dimensions) -> State:
    if family in families.DELTA_NET:
        key_size = dimensions.need("linear_key_head_dim")
        keys = dimensions.need("linear_num_key_heads") * key_size
        values = dimensions.need("linear_num_value_heads") * dimensions.need("linear_value_head_dim")
        return State((dimensions.need("linear_conv_kernel_dim") - 1) * (2 * keys + values), values * key_size)
    if family in families.SHORT_CONVOLUTION:
        return State((dimensions.need("conv_L_cache") - 1) * dimensions.need("hidden_size"), 0)
    if family not in families.MAMBA:
        raise UnknownShapeError("The state of the model's recurrent layers is not known.")
    state_size = dimensions.need("ssm_state_size", "mamba_d_state")
    kernel = dimensions.need("conv_kernel", "mamba_d_conv")
    if family.startswith("nemotronh"):
        inner = dimensions.need("mamba_num_heads") * dimensions.need("mamba_head_dim")
    else:
        inner = dimensions.get("mamba_d_ssm") or dimensions.need("mamba_expand") * dimensions.need("hidden_size")
    groups = 0 if family == "jamba" else dimensions.need("n_groups", "mamba_n_groups")  # Mamba 1 has none
    return State((kernel - 1) * (inner + 2 * groups * state_size), inner * state_size)
