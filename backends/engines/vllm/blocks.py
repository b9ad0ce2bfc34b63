"""vLLM's cache: one pool of equal blocks, which groups of equally many layers draw from."""

import bisect
import math
from dataclasses import dataclass
from typing import Self

from servedeck.backends.engines.flags import is_off
from servedeck.backends.engines.json_flags import json_flag
from servedeck.backends.engines.sizing import families
from servedeck.backends.engines.sizing.inputs import LaunchInputs
from servedeck.backends.engines.sizing.model import GIB
from servedeck.backends.engines.sizing.rule import Costs
from servedeck.backends.engines.sizing.shape import Dimensions
from servedeck.backends.engines.topology import parallel_size
from servedeck.backends.engines.vllm.flags import parse_length
from servedeck.profiles.values import whole

GPU_BLOCK = 16
HOST_BLOCK = 128
LONGEST_CONTEXT = 1 << 24


def _is_large_gpu(inputs: LaunchInputs) -> bool:
    device = inputs.device
    return not inputs.is_on_host and device.total >= 70 and "a100" not in device.name.lower()


def batched_tokens(inputs: LaunchInputs) -> int:
    if given := parse_length(inputs.settings.get("max_num_batched_tokens")):
        return given
    if not _is_large_gpu(inputs):
        return 2048
    return 16384 if inputs.device.total >= 160 and not inputs.is_before(0, 28) else 8192


def _steps_in_flight(inputs: LaunchInputs) -> int:
    """How many steps can run at once. A windowed layer keeps the tokens of each; older releases allow for only one."""
    if inputs.is_before(0, 26):
        return 1
    stages = parallel_size(inputs.settings, "pipeline_parallel_size")
    return stages if inputs.is_on_host or is_off(inputs.settings, "async_scheduling") else stages + 1


def most_requests(inputs: LaunchInputs) -> int:
    return max(1, whole(inputs.settings.get("max_num_seqs"), 1024 if _is_large_gpu(inputs) else 256))


def _group_size(inputs: LaunchInputs, counts: list[int]) -> int:
    """The layers in one group. If each kind of layer has about as many, each kind is one group."""
    present = [count for count in counts if count]
    close = 1.25 if inputs.is_before(0, 18) else 1.5
    return max(present) if max(present) < min(present) * close else min(present)


def _keeps_prefixes_with_state(inputs: LaunchInputs) -> bool:
    by_default = not (inputs.is_before(0, 28) or is_off(inputs.settings, "enable_prefix_caching"))
    return by_default or bool(inputs.settings.get("enable_prefix_caching"))


def _keeps_state_for_each_block(inputs: LaunchInputs) -> bool:
    """Whether a recurrent state is kept for every block of a request, which only Mamba layers support."""
    shape = inputs.model.shape
    if not (shape and shape.family in families.MAMBA and _keeps_prefixes_with_state(inputs)):
        return False
    mode = inputs.settings.get("mamba_cache_mode")
    return mode == "all" or (mode != "align" and inputs.is_before(0, 28))


def _states_for_a_request(inputs: LaunchInputs) -> int:
    speculated = whole(json_flag(inputs.settings, "speculative_config").get("num_speculative_tokens"))
    return (2 if _keeps_prefixes_with_state(inputs) else 1) + speculated


@dataclass(frozen=True)
class Blocks:
    """The pool of blocks, and how many of them a request takes."""

    count: int
    block_bytes: float
    tokens_in_a_block: int
    full_groups: int
    window_groups: float
    """Is scaled up if a windowed layer takes more for a token than a full one, since its blocks then hold fewer."""
    state_groups: int
    window_tokens: int
    """What a request can hold in a windowed layer: the window, and the tokens of the steps in flight."""
    states: int | None
    """The recurrent states that one request holds. None if it has one for each of its blocks."""
    counts_whole_requests: bool
    """How the log counts tokens: newer releases by the longest requests that fit, older ones by one group's blocks."""

    @classmethod
    def of(cls, inputs: LaunchInputs, costs: Costs, gib: float) -> Self:
        cache = costs.cache
        full_layers = cache.full_layers
        window_layers = cache.window_layers
        layer_bytes = cache.full_bytes / full_layers if full_layers else cache.window_bytes / window_layers
        wider = cache.window_bytes / window_layers / layer_bytes if window_layers else 1
        if inputs.settings.get("disable_hybrid_kv_cache_manager"):
            full_layers += window_layers
            window_layers = 0
            layer_bytes = cache.token_bytes / full_layers
        if costs.draft_token_bytes:
            draft_layers = max(1, round(costs.draft_token_bytes / layer_bytes))
            layer_bytes = (full_layers * layer_bytes + costs.draft_token_bytes) / (full_layers + draft_layers)
            full_layers += draft_layers
        tokens = max(0, whole(inputs.settings.get("block_size"))) or (HOST_BLOCK if inputs.is_on_host else GPU_BLOCK)
        has_state_for_each_block = _keeps_state_for_each_block(inputs)
        if has_state_for_each_block:  # a block must end where a chunk of Mamba's scan does
            tokens = math.lcm(tokens, Dimensions(inputs.model.config).get("mamba_chunk_size", "chunk_size") or 1)
        if cache.state_layers:  # a block must hold one layer's state
            tokens *= math.ceil(cache.state_bytes / cache.state_layers / layer_bytes / tokens)
        group = _group_size(inputs, [full_layers, window_layers, cache.state_layers])
        block_bytes = group * layer_bytes * tokens
        return cls(
            count=int(gib * GIB // block_bytes),
            block_bytes=block_bytes,
            tokens_in_a_block=tokens,
            full_groups=math.ceil(full_layers / group),
            window_groups=math.ceil(window_layers / group) * wider,
            state_groups=math.ceil(cache.state_layers / group),
            window_tokens=cache.window - 1 + _steps_in_flight(inputs) * batched_tokens(inputs),
            states=None if has_state_for_each_block else _states_for_a_request(inputs),
            counts_whole_requests=not inputs.is_before(0, 20, 1),
        )

    def _for_request(self, length: int) -> float:
        whole_length = math.ceil(length / self.tokens_in_a_block)
        in_window = math.ceil(min(length, self.window_tokens) / self.tokens_in_a_block) + 1
        states = self.states or whole_length
        return self.full_groups * whole_length + self.window_groups * in_window + self.state_groups * states

    def bytes_for(self, length: int) -> float:
        return self._for_request(length) * self.block_bytes

    def requests(self, length: int) -> float:
        return self.count / self._for_request(length)

    def longest_request(self, limit: int | None) -> int:
        lengths = range(1, (limit or LONGEST_CONTEXT) + 1)
        return max(1, bisect.bisect_right(lengths, float(self.count), key=self._for_request))

    def logged_tokens(self, length: int) -> int:
        if self.counts_whole_requests:
            return int(self.requests(length) * length)
        groups = self.full_groups + self.window_groups + self.state_groups
        return int(self.count // groups) * self.tokens_in_a_block
