"""What a token and a request take in the cache of one GPU."""

from collections.abc import Iterable
from dataclasses import dataclass

from servedeck.backends.engines.sizing.shape import Attention, Layer

SPARSE_FP8_LATENT_BYTES = 656
"""Sparse MLA's 8-bit layout keeps scales, and its rotary part in 16 bits."""


@dataclass(frozen=True)
class SharingLayer(Layer):
    """A layer that reads an earlier layer's cache, and needs none of its own."""

    unused: Attention | None = None
    """The cache that it would have on its own, which SGLang allocates all the same."""


@dataclass(frozen=True)
class CacheTypes:
    """The bytes that one element takes in each part of the cache."""

    key: float
    value: float
    convolution: float = 2
    recurrent: float = 4
    allocates_for_sharing_layers: bool = False


@dataclass(frozen=True)
class Cache:
    """The cache's size on one GPU, summed over its full-attention, sliding-window and recurrent layers."""

    full_bytes: float = 0
    """For each token."""
    window_bytes: float = 0
    """For each token within the window."""
    state_bytes: float = 0
    """For each request."""
    window: int = 0
    full_layers: int = 0
    window_layers: int = 0
    state_layers: int = 0

    @property
    def token_bytes(self) -> float:
        return self.full_bytes + self.window_bytes


def token_bytes(attention: Attention, types: CacheTypes, split: int) -> float:
    """What one token takes in one layer, on each of `split` ranks. Each rank has at least one KV head."""
    heads = max(1, attention.kv_heads // split)
    size = heads * (attention.key_size * types.key + attention.value_size * types.value)
    if not attention.index_size:
        return size
    index_bytes = attention.index_size + attention.index_size // 128 * 4  # 8 bits, with a scale for each 128
    return (SPARSE_FP8_LATENT_BYTES if types.key == 1 else size) + index_bytes


def cache_of(layers: Iterable[Layer], types: CacheTypes, split: int = 1) -> Cache:
    full = []
    windowed = []
    states = []
    for layer in layers:
        attention = layer.attention
        if isinstance(layer, SharingLayer) and types.allocates_for_sharing_layers:
            attention = layer.unused
        if attention and attention.window:
            windowed.append(attention)
        elif attention:
            full.append(attention)
        if layer.state:
            states.append(layer.state)
    state_bytes = sum(state.convolution * types.convolution + state.recurrent * types.recurrent for state in states)
    return Cache(
        full_bytes=sum(token_bytes(attention, types, split) for attention in full),
        window_bytes=sum(token_bytes(attention, types, split) for attention in windowed),
        state_bytes=state_bytes / split,
        window=max((attention.window or 0 for attention in windowed), default=0),
        full_layers=len(full),
        window_layers=len(windowed),
        state_layers=len(states),
    )
