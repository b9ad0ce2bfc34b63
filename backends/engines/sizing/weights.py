"""How a model's weights are divided among GPUs."""

from dataclasses import dataclass

from servedeck.backends.engines.sizing.model import GIB, Model
from servedeck.backends.protocol.operations.models import Tensors

_SIXTEEN_BITS = ("BF16", "F16")
_QUANTIZED_ON_LOAD = {"fp8": 0.5, "w8a8_fp8": 0.5, "mxfp8": 0.52, "bitsandbytes": 0.28}
"""The size of a layer's weights after each method, as a share of their size in 16 bits."""


@dataclass(frozen=True)
class Layout:
    """How many ways each part is split."""

    tensor: int = 1
    attention: int = 1
    experts: int = 1
    pipeline: int = 1
    replicas: int = 1
    """Copies of the model, each with a KV cache of its own."""

    def layers_of(self, stage: int, count: int) -> range:
        return range(count * stage // self.pipeline, count * (stage + 1) // self.pipeline)


WHOLE = Layout()


@dataclass(frozen=True)
class Loading:
    """What an engine does to the files as it loads them."""

    is_float32: bool = False
    quantization: str = ""
    loads_prediction_layers: bool = False
    loads_encoders: bool = True

    def is_known_for(self, model: Model) -> bool:
        return not self.quantization or model.is_quantized or self.quantization in _QUANTIZED_ON_LOAD


def _loaded_bytes(tensors: Tensors, model: Model, loading: Loading) -> float:
    if model.is_quantized:
        return tensors.bytes
    size = tensors.bytes / 2 if tensors.dtype == "F32" else tensors.bytes
    if tensors.dtype not in (*_SIXTEEN_BITS, "F32"):
        return size
    if loading.quantization in _QUANTIZED_ON_LOAD and tensors.part in ("attention", "experts", "dense"):
        return size * _QUANTIZED_ON_LOAD[loading.quantization]
    return size * 2 if loading.is_float32 else size


def _is_prediction_layer(tensors: Tensors, model: Model) -> bool:
    if tensors.part == "encoder" or tensors.layer is None or model.layer_count is None:
        return tensors.part == "prediction"
    return tensors.part == "prediction" or tensors.layer >= model.layer_count


def _is_tied(model: Model) -> bool:
    """Whether the output layer reuses the embedding.

    If the config does not say, it does when the files have no head.
    """
    has_head = any(tensors.part == "head" for tensors in model.files.tensors)
    return bool(model.config.get("tie_word_embeddings", not has_head))


def _is_on_stage(tensors: Tensors, model: Model, layout: Layout, stage: int, loading: Loading) -> bool:
    is_last = stage == layout.pipeline - 1
    if _is_prediction_layer(tensors, model):
        return loading.loads_prediction_layers and is_last and tensors.part not in ("embedding", "head")
    if tensors.part == "encoder":
        return loading.loads_encoders and stage == 0
    if tensors.part == "embedding":
        return stage == 0 or (is_last and _is_tied(model))
    if tensors.part == "head":
        return is_last and not _is_tied(model)
    if tensors.layer is None or model.layer_count is None:
        return True
    return tensors.layer in layout.layers_of(stage, model.layer_count)


def _ways_split(tensors: Tensors, model: Model, layout: Layout) -> int:
    if tensors.part == "copied":
        return 1
    if tensors.part == "experts":
        return layout.experts
    if tensors.part in ("attention", "embedding", "encoder"):
        return layout.attention
    is_in_no_layer = tensors.part == "dense" and (tensors.layer is None or model.layer_count is None)
    return layout.tensor * layout.pipeline if is_in_no_layer else layout.tensor


def weights_gib(model: Model, loading: Loading, layout: Layout = WHOLE, stage: int = 0) -> float:
    """What the weights take on each GPU of one pipeline stage."""
    held = [tensors for tensors in model.files.tensors if _is_on_stage(tensors, model, layout, stage, loading)]
    return sum(_loaded_bytes(one, model, loading) / _ways_split(one, model, layout) for one in held) / GIB
