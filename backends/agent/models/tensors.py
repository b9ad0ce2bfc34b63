"""Sorts a model's tensors, by their names, into the parts that engines divide differently."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Iterable

from servedeck.backends.protocol.operations.models import TensorPart, Tensors

_LAYER = re.compile(r"(?:^|\.)(?:layers|blk|h|blocks)\.(\d{1,4})\.")
_PARTS: dict[TensorPart, re.Pattern[str]] = {
    "encoder": re.compile(r"vis(ion|ual)|audio|multi_modal|mm_projector|^(v|a|mm)\."),
    "prediction": re.compile(r"(^|\.)(mtp|nextn)(_layers)?\."),
    "embedding": re.compile(
        r"embed_tokens|token_embd|word_embeddings|tok_embeddings|(^|\.)(wte|embeddings|embed_in)\."
    ),
    "head": re.compile(r"lm_head|^output\.|^embed_out\."),
    "copied": re.compile(r"norm|\.(gate|router)\.|ffn_gate_inp|[._](q|kv)_a_proj|\.indexer\."),
    "experts": re.compile(r"\.experts\.|_exps\."),
    "attention": re.compile(r"attn|attention"),
}
"""The first pattern that matches decides. A tensor that matches none is `dense`."""
_DIMENSION_TENSORS = re.compile(r"layers\.0\.self_attn\.(q_proj|k_proj|k_norm)\.weight$")


class HeaderError(ValueError):
    """A model's files cannot be added up."""


class BrokenFileError(HeaderError):
    """A file is not what its name says, or is not whole."""


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    rows: int
    bytes: int


def _part_of(name: str) -> TensorPart:
    for part, pattern in _PARTS.items():
        if pattern.search(name):
            return part
    return "dense"


def add_up(tensors: Iterable[Tensor]) -> list[Tensors]:
    sums: dict[tuple[TensorPart, int | None, str], int] = {}
    for tensor in tensors:
        layer = _LAYER.search(tensor.name)
        key = (_part_of(tensor.name), int(layer[1]) if layer else None, tensor.dtype)
        sums[key] = sums.get(key, 0) + tensor.bytes
    return [Tensors(part, layer, dtype, size) for (part, layer, dtype), size in sums.items()]


def dimension_rows(tensors: Iterable[Tensor]) -> dict[str, int]:
    rows = {}
    for tensor in tensors:
        found = _DIMENSION_TENSORS.search(tensor.name)
        is_packed = tensor.dtype == "U8"  # bitsandbytes flattens its 4-bit weights
        if found and not is_packed and _part_of(tensor.name) != "encoder":
            rows[found[1]] = tensor.rows
    return rows
