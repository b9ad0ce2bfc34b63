"""vLLM's memory arithmetic: its share of the GPU holds the weights, the activations and the KV cache."""

import re

from servedeck.backends.engines.prediction import Prediction, real_changes, why_not_predictable
from servedeck.backends.engines.reading.numbers import parse_number
from servedeck.backends.engines.versions import is_before
from servedeck.backends.engines.vllm import releases
from servedeck.backends.engines.vllm.flags import SHARE, parse_length
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.report import Report
from servedeck.profiles.values import number

UNCAPPED_SHARE = 0.95
_LAYOUT_FIELDS = re.compile(
    r"model|\w+_parallel_size|enable_expert_parallel|kv_cache_\w+|dtype|quantization|speculative_config|enforce_eager"
    r"|max_num_batched_tokens|max_num_seqs|cpu_offload_gb|num_gpu_blocks_override|gpus"
)


def sizes_cache_last(report: Report) -> bool:
    has_extensible_cache = is_before(report.version, *releases.EXTENSIBLE_CACHE) is False
    return has_extensible_cache and report.flags.get("enable_extensible_kv_cache") is not False


def share_of(report: Report) -> float | None:
    """The launch's gpu-memory-utilization. None if it was unset and the log gives no version."""
    if given := number(report.flags.get(SHARE)):
        return given
    if sizes_cache_last(report):
        return 1.0
    is_old = is_before(report.version, *releases.HIGHER_DEFAULT_SHARE)
    if is_old is None:
        return None
    return releases.OLD_DEFAULT_SHARE if is_old else releases.DEFAULT_SHARE


def fitting_length(text: str) -> int | None:
    """The longest context that an error says the cache would hold."""
    found = parse_number(text, r"estimated maximum model length is ") or parse_number(text, r"stored in KV cache \(")
    return int(found) if found else None


def predict(report: Report, changed: Settings) -> Prediction:
    changed = real_changes(report, changed)
    if why := why_not_predictable(changed, _LAYOUT_FIELDS):
        return Prediction(why=why)
    tokens = report.kv_tokens
    if not tokens and report.failure:
        tokens = fitting_length(report.failure.text)
    budget = report.memory.kv
    if not tokens or not budget or budget < 0:
        return Prediction(why="The earlier launch did not get as far as sizing its KV cache.")
    has_fixed_size = report.flags.get("kv_cache_memory_bytes") or report.flags.get("num_gpu_blocks_override")
    if SHARE not in changed or has_fixed_size:
        return _predict_context(report, changed, tokens)
    wanted = number(changed[SHARE])
    share = share_of(report)
    gpu_gib = report.memory.total
    if wanted is None or share is None:
        return Prediction(why="gpu-memory-utilization is unset, and the log does not give the engine's default.")
    if gpu_gib is None:
        return Prediction(why="The log does not give the GPU's size.")
    free_gib = report.memory.free_before or gpu_gib
    if sizes_cache_last(report):
        if max(wanted, share) > UNCAPPED_SHARE:
            return Prediction(why="Near the whole GPU, the cache is capped by a margin that the log does not give.")
    elif wanted * gpu_gib > free_gib:
        return Prediction("gpu_occupied", f"Only {free_gib:.1f} of {gpu_gib:.1f} GiB were free.")
    new_budget = budget + (wanted - share) * gpu_gib
    return _predict_context(report, changed, int(tokens * new_budget / budget))


def _predict_context(report: Report, changed: Settings, tokens: int) -> Prediction:
    """Whether one request of the full length fits a cache of this many tokens."""
    if tokens <= 0:
        return Prediction("kv_budget_too_small", "Weights and activations would fill the budget.")
    context = parse_length(changed.get("max_model_len", report.flags.get("max_model_len")))
    if not context:
        return Prediction("unknown", "The engine chooses the length.", tokens)
    limit = _model_limit(report)
    if limit and context > limit:
        return Prediction("context_exceeds_model", f"The model allows {limit:,} positions.", tokens)
    if context > tokens:
        return Prediction("context_exceeds_kv", f"One request of {context:,} tokens would not fit.", tokens)
    return Prediction("fits", kv_tokens=tokens)


def _model_limit(report: Report) -> int | None:
    """The model's longest context.

    The logged length is that only if no flag set it and the engine did not reduce it.
    """
    if not report.given or "max_model_len" in report.given or any("Auto-fit" in note for note in report.notes):
        return None
    return report.derived.get("max_model_len")
