"""The fraction that SGLang chooses where it is given none. No line of its log explains it."""

from servedeck.backends.engines.sglang.topology import attention_replicas
from servedeck.backends.engines.sizing.inputs import LaunchInputs
from servedeck.backends.engines.topology import parallel_size
from servedeck.backends.protocol.engines import Settings
from servedeck.profiles.values import whole

LEAST_RESERVE_ON_LARGE_GPUS_MIB = 10240
PREFILL_GRAPH_MIB = 8
MLA_PREFILL_GRAPHS_MIB = 1536


def has_graphs(settings: Settings) -> bool:
    return not settings.get("disable_cuda_graph") and not (
        settings.get("disable_decode_cuda_graph") and settings.get("disable_prefill_cuda_graph")
    )


def sizes_draft_with_model(inputs: LaunchInputs) -> bool:
    """Whether the fraction covers the draft too. Older releases put the draft into the memory that it leaves."""
    return not inputs.is_before(0, 5, 14)


def chunk_size(inputs: LaunchInputs) -> int:
    if given := whole(inputs.settings.get("chunked_prefill_size")):
        return given if given > 0 else whole(inputs.settings.get("max_prefill_tokens"), 16384)
    total = inputs.device.total
    if total < 20 or (total < 35 and inputs.is_before(0, 5, 20)):
        return 2048
    if total < 60:
        return 4096
    return 8192 if total < 160 else 16384


def _graph_batch_size(inputs: LaunchInputs) -> int:
    settings = inputs.settings
    if given := whole(settings.get("cuda_graph_max_bs_decode") or settings.get("cuda_graph_max_bs")):
        return given
    total = inputs.device.total
    is_wide = parallel_size(settings, "tp_size") >= 4
    if total < 20:
        return 8
    if total >= 60:
        return 512 if is_wide or total >= 160 else 256
    if total < 35 and inputs.is_before(0, 5, 20):
        return 80 if is_wide else 24
    if is_wide:
        return 160
    if inputs.is_before(1, 0):
        return 48 if total < 35 else 32
    return 128


def _prefill_graphs_mib(inputs: LaunchInputs) -> float:
    if inputs.is_before(0, 5, 10) or inputs.settings.get("disable_prefill_cuda_graph"):
        return 0
    shape = inputs.model.shape
    if shape and any(attention.is_latent for attention in shape.attentions):
        return MLA_PREFILL_GRAPHS_MIB
    sizes = 42 + max(0, min(chunk_size(inputs), 8192) - 2048) // 384  # 42 up to 2,048 tokens, and 58 up to 8,192
    return sizes * PREFILL_GRAPH_MIB


def _reserve_mib(inputs: LaunchInputs) -> float:
    settings = inputs.settings
    batch = _graph_batch_size(inputs)
    ranks = parallel_size(settings, "tp_size") * parallel_size(settings, "pp_size")
    reserve = 512 + 1.5 * max(chunk_size(inputs), 2048) + 128 * ranks
    if not (settings.get("disable_decode_cuda_graph") or settings.get("disable_cuda_graph")):
        reserve += 2 * batch
    if (replicas := attention_replicas(settings)) > 1:
        reserve += batch * replicas * (4.5 if batch > 300 else 3)
    reserve += _prefill_graphs_mib(inputs) if has_graphs(settings) else 0
    if inputs.device.total > 60:
        reserve = max(reserve, LEAST_RESERVE_ON_LARGE_GPUS_MIB)
    algorithm = str(settings.get("speculative_algorithm") or "").upper()
    if algorithm in ("", "NGRAM") or sizes_draft_with_model(inputs):
        return reserve
    if algorithm == "STANDALONE":
        return reserve + 6144
    return reserve + (2048 if inputs.is_before(0, 5, 10) else 4096)


def _share_for_vision(inputs: LaunchInputs) -> float:
    tower = inputs.model.config.get("vision_config")
    if not isinstance(tower, dict) or inputs.settings.get("language_only"):
        return 1
    size = whole(tower.get("num_hidden_layers"), 24) * whole(tower.get("hidden_size"), 1024) ** 2
    return 0.95 * max(0.8, min(1.05, 1 - 0.1 * (size / (24 * 1024**2) - 1)))


def default_fraction(inputs: LaunchInputs) -> float:
    if inputs.is_on_host:
        return 0.88 if inputs.is_before(0, 5, 20) else 0.95
    total_mib = inputs.device.total * 1024
    return round(max(0, 1 - _reserve_mib(inputs) / total_mib) * _share_for_vision(inputs), 3)
