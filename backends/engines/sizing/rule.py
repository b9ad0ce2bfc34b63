"""How an engine divides a GPU's memory. Each engine fills this in with its own rule."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from servedeck.backends.engines.model_config import ModelConfig
from servedeck.backends.engines.prediction import Verdict
from servedeck.backends.engines.sizing.cache import Cache, CacheTypes
from servedeck.backends.engines.sizing.inputs import EarlierRun, LaunchInputs
from servedeck.backends.engines.sizing.model import GIB, Model
from servedeck.backends.engines.sizing.weights import Layout, Loading, weights_gib
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.operations.models import ModelFormat

USEFUL_CONTEXT = 8192
"""A cache that cannot hold one such request starts, but is of little use."""


class GibRange(NamedTuple):
    """A figure in GiB that can only be estimated."""

    low: float
    high: float

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2


ZERO = GibRange(0, 0)


@dataclass(frozen=True)
class Overhead:
    """The memory beside weights and cache, which the model's files do not give."""

    cuda_context: GibRange = ZERO
    """CUDA's context and NCCL's buffers, which come before the weights."""
    activations: GibRange = ZERO
    """What the engine sets aside for a step before it sizes the cache."""
    graphs: GibRange = ZERO
    """Graphs and workspaces, which come after the cache."""


@dataclass(frozen=True)
class Costs:
    """One GPU's needs in GiB, at one end of their ranges or between them."""

    weights: float
    cache: Cache
    cuda_context: float = 0
    activations: float = 0
    graphs: float = 0
    draft_weights: float = 0
    draft_token_bytes: float = 0
    default_share_offset: float = 0
    """See `Measured`."""

    @property
    def overhead(self) -> float:
        return self.cuda_context + self.activations + self.graphs


@dataclass(frozen=True)
class Measured:
    """The costs that one launch's log shows."""

    weights: float | None = None
    """Includes a draft's weights."""
    token_bytes: float | None = None
    cuda_context: float | None = None
    activations: float | None = None
    graphs: float | None = None
    too_little_for_graphs: float | None = None
    """The GiB that were left for graphs in a launch that ran out of memory there."""
    default_share_offset: float = 0
    """The share of the GPU that the engine chose by itself, less the share that its rule here predicts."""


@dataclass(frozen=True)
class Allocation:
    """How the engine would divide one GPU's memory, and whether that works."""

    verdict: Verdict
    why: str = ""
    tokens: int = 0
    """The KV cache's tokens, as the engine's log would count them."""
    weights: float = 0
    kv: float = 0
    state: float = 0
    is_cramped: bool = False
    """It starts, but its cache is of little use or some layers run on the CPU."""
    is_guess: bool = False
    """It rests on more than the files and the flags, such as a default that differs between releases."""


@dataclass(frozen=True)
class Saving:
    """A change that makes room at some cost in quality or speed."""

    settings: Settings
    why: str


class MemoryRule:
    """How one engine uses memory. Sizes are in GiB."""

    formats: tuple[ModelFormat, ...] = ("transformers",)
    context_field = ""
    """The setting for the context length, if a shorter one can make a launch fit."""
    layout_fields = re.compile("")
    """Settings that change what the weights or a token take."""
    overhead_fields = re.compile("")
    """Settings that change the overhead."""

    def first_settings(self, model: Model) -> Settings:
        """What a first profile should have, beside its model and its address."""
        return {}

    def config_overrides(self, settings: Settings) -> ModelConfig:
        return {}

    def cache_folder(self, settings: Settings) -> str:
        """The folder that the flags name in place of the model hub's usual cache, if any."""
        return str(settings.get("download_dir") or "")

    def uses_host_memory(self, settings: Settings, env: dict[str, str], has_gpus: bool) -> bool:
        return settings.get("device") == "cpu"

    def layout(self, settings: Settings, model: Model) -> Layout:
        return Layout()

    def loading(self, inputs: LaunchInputs) -> Loading:
        return Loading()

    def weights(self, inputs: LaunchInputs, model: Model, stage: int) -> float:
        """What the model or its draft takes on each GPU of one pipeline stage."""
        return weights_gib(model, self.loading(inputs), self.layout(inputs.settings, inputs.model), stage)

    def cache_types(self, inputs: LaunchInputs) -> CacheTypes:
        """Raises UnknownShapeError for a type whose size is not known."""
        raise NotImplementedError

    def assumptions(self, inputs: LaunchInputs) -> list[str]:
        """What the estimate has to assume, as for a flag whose effect on memory is not modelled."""
        return []

    def overhead(self, inputs: LaunchInputs) -> Overhead:
        raise NotImplementedError

    def measure(self, earlier: EarlierRun) -> Measured:
        raise NotImplementedError

    def allocate(self, inputs: LaunchInputs, costs: Costs) -> Allocation:
        raise NotImplementedError

    def context(self, inputs: LaunchInputs, allocation: Allocation) -> int | None:
        """The longest request that it would take."""
        raise NotImplementedError

    def requests(self, inputs: LaunchInputs, costs: Costs, allocation: Allocation, length: int) -> int:
        """How many requests of `length` tokens one replica can run at once."""
        raise NotImplementedError

    def settings_for_gpus(self, inputs: LaunchInputs, count: int) -> list[Settings]:
        """The changes of settings that would use this many GPUs. A value of None unsets a setting."""
        return [{}]

    def best_share(self, inputs: LaunchInputs, costs: Costs) -> Settings:
        """The setting that gives the cache as much as is safe."""
        return {}

    def savings(self, inputs: LaunchInputs) -> list[Saving]:
        return []


def _tensor_and_pipeline(model: Model, count: int) -> tuple[int, int]:
    """The widest tensor parallelism that divides the model's heads, with pipeline stages for the other GPUs."""
    kv_heads = {attention.kv_heads for attention in model.shape.attentions} if model.shape else set()
    for tensor in range(count, 1, -1):
        divides_kv = all(heads % tensor == 0 or tensor % heads == 0 for heads in kv_heads)
        is_usual = tensor.bit_count() == 1  # other sizes rarely divide the vocabulary and the quantised blocks
        if count % tensor == 0 and is_usual and divides_kv and (model.heads or tensor) % tensor == 0:
            return tensor, count // tensor
    return 1, count


def parallel_settings(model: Model, count: int, tensor_field: str, pipeline_field: str) -> list[Settings]:
    """The parallel sizes that spread a model over `count` GPUs, if that count is worth offering. 1 is left unset."""
    tensor, pipeline = _tensor_and_pipeline(model, count)
    splits_in_two = _tensor_and_pipeline(model, 2) == (2, 1)
    if tensor == 1 and count > 1 and splits_in_two:
        return []  # an odd number of GPUs, where one more or less would split better
    return [{tensor_field: tensor if tensor > 1 else None, pipeline_field: pipeline if pipeline > 1 else None}]


def measured_cuda_context(earlier: EarlierRun, usual: GibRange) -> float | None:
    """The memory that an earlier launch lost before its weights. Far more than `usual` was another process's."""
    free_before = earlier.report.memory.free_before
    if free_before is None or earlier.inputs.is_on_host:
        return None
    gap = earlier.inputs.device.free - free_before
    largest = 3 * usual.high if earlier.inputs.knows_free_memory else usual.high
    return gap if 0 <= gap <= largest else None


def logged_token_bytes(earlier: EarlierRun) -> float | None:
    """What one token took in an earlier launch. None for a cache so small that the log's rounding matters."""
    report = earlier.report
    if not (report.kv_tokens and report.memory.kv and report.memory.kv >= 0.15):
        return None
    return report.memory.kv * GIB / report.kv_tokens


def weights_do_not_fit(weights: float, free: float) -> Allocation:
    why = f"The weights take {weights:.1f} GiB, and {max(0, free):.1f} are free."
    return Allocation("oom_weights", why, weights=weights)
