"""vLLM's failures in figures, what to change, and the prediction for another budget or length."""

import re
from typing import Any

from servedeck.backends.engines import remedies
from servedeck.backends.engines.prediction import Prediction
from servedeck.backends.engines.reading.numbers import parse_number
from servedeck.backends.engines.vllm.flags import RENAMES, SHARE, parse_length
from servedeck.backends.protocol.report import Fix, Report
from servedeck.profiles.values import number, same_value, whole

UNCAPPED_SHARE = 0.95
_RESHAPING = re.compile(
    r"model|\w+_parallel_size|enable_expert_parallel|kv_cache_\w+|dtype|quantization|speculative_config|enforce_eager"
    r"|max_num_batched_tokens|max_num_seqs|cpu_offload_gb|num_gpu_blocks_override|gpus"
)


def _minor(report: Report) -> int | None:
    found = re.match(r"0\.(\d{1,4})", report.version or "")
    return int(found[1]) if found else None


def _sizes_last(report: Report) -> bool:
    """From 0.35 the cache takes what capture has left, and an unset share is the whole GPU."""
    return (_minor(report) or 0) >= 35 and report.flags.get("enable_extensible_kv_cache") is not False


def _share(report: Report) -> float | None:
    """The default of the releases between 0.16 and 0.35 is not known."""
    default = 1.0 if _sizes_last(report) else 0.9 if (_minor(report) or 99) <= 16 else None
    return number(report.flags.get(SHARE)) or default


def _moved_share(report: Report, step: float, why: str) -> list[Fix]:
    value = round((_share(report) or 0.92) + step, 2)
    return [Fix((f"gpu-memory-utilization={value}",), why)] if 0 < value <= 0.97 else []


def _step_up(report: Report) -> float:
    """Enough to make up a budget below zero. Without the GPU's size, that means the usual share."""
    lacking, card = -min(0, report.memory.kv or 0), report.memory.total
    if lacking and not card:
        return max(0.05, 0.9 - (_share(report) or 0.9))
    return 0.05 + lacking / (card or 1)


def _fitting_length(text: str) -> int | None:
    found = parse_number(text, r"estimated maximum model length is ") or parse_number(text, r"stored in KV cache \(")
    return int(found) if found else None


def remedy(report: Report, good: Report | None) -> tuple[list[str], list[Fix]]:
    assert report.failure
    text, size = report.failure.text, whole(report.flags.get("tensor_parallel_size"), 1)
    spread = Fix(
        (f"tensor-parallel-size={size * 2}",), f"Halves the weights on each GPU, if there are {size * 2} GPUs."
    )
    sequences = parse_number(text, "sampler with ") or whole(report.flags.get("max_num_seqs"), 512)
    fewer = Fix((f"max-num-seqs={max(1, min(128, int(sequences) // 4))}",), "Lowers the batch limit.")
    lower = _moved_share(report, -0.05, "Leaves more room outside the KV cache.")
    higher = _moved_share(report, _step_up(report), "Gives the KV cache more of the GPU.")
    oom = remedies.torch_oom_detail(text)
    match report.failure.cause:
        case "context_exceeds_kv":
            fits = _fitting_length(text)
            shorter = [Fix((f"max-model-len={fits}",), "The longest context that the cache holds.")] if fits else []
            return [], [*shorter, Fix(("kv-cache-dtype=fp8",), "Doubles the tokens in the cache."), *higher]
        case "kv_budget_too_small":
            if blocks := parse_number(text, r"Mamba cache blocks \("):
                return [], [Fix((f"max-num-seqs={int(blocks)}",), "As many as the state cache holds.")]
            budget = [] if report.memory.kv is None else [f"The KV budget was {report.memory.kv:.2f} GiB."]
            shrinks = whole(report.flags.get("max_num_batched_tokens"), 8192) > 2048
            return budget, [
                *higher,
                spread,
                *[Fix(("max-num-batched-tokens=2048",), "Shrinks the activations.")] * shrinks,
            ]
        case "oom_weights":
            return [*oom, "The weights do not fit; gpu-memory-utilization plays no part in this."], [spread]
        case "oom_graph_capture":
            eager = Fix(("enforce-eager=true",), "No graphs at all, at a cost in speed.")
            return oom, [*lower * (not _sizes_last(report)), fewer, eager]
        case "oom_runtime":
            return oom, [fewer, *lower] if "warming up" in text else [*lower, fewer]
        case "context_exceeds_model":
            limit = parse_number(text, r"derived max_model_len \(\w+=")
            return [], [Fix((f"max-model-len={int(limit)}",), "The model's own limit.")] if limit else []
        case "parallelism_mismatch":
            experts = [Fix(("enable-expert-parallel=true",), "For a MoE model: keeps each expert whole.")]
            return [], remedies.smaller_parallel_size(text, "tensor-parallel-size", size) + experts * ("block_" in text)
        case "rendezvous_timeout" if "Timed out waiting for engine" in text and report.phase != "init":
            longer = Fix(("env.VLLM_ENGINE_READY_TIMEOUT_S=1800",), "Gives a slow launch more time.")
            return ["The engine was still starting when the API server gave up on it."], [longer]
        case "port_in_use":
            return [], [remedies.next_port(report, 8000)]
        case "bad_flag":
            unset = {"Quantization method": "quantization", "not valid for this": "attention-backend"}
            unset["No valid attention backend"] = (
                "kv-cache-dtype" if "kv_cache_dtype=fp8" in text else "attention-backend"
            )
            own = [Fix((f"{flag}=",), "Let the engine choose.") for sign, flag in unset.items() if sign in text]
            return [], own or remedies.refused_flag(text, RENAMES, report.given)
        case "model_unsupported" if re.search("trust.remote.code", text):
            return [], [Fix(("trust-remote-code=true",), "Runs the model's own code; only if you trust its source.")]
        case "gpu_arch_unsupported" if "Bfloat16" in text:
            return [], [Fix(("dtype=half",), "This GPU has no bfloat16.")]
        case "model_unavailable":
            return [], remedies.as_last_good(report, good, "model")
    return [], []


def predict(report: Report, changed: dict[str, Any]) -> Prediction:
    changed = {field: value for field, value in changed.items() if not same_value(value, report.flags.get(field))}
    reshaped = [field.replace("_", "-") for field in changed if _RESHAPING.fullmatch(field)]
    tokens = report.kv_tokens or (_fitting_length(report.failure.text) if report.failure else None)
    budget, share = report.memory.kv, _share(report)
    if reshaped:
        return Prediction(why=f"The earlier launch does not carry over to another {reshaped[0]}.")
    if not tokens or not budget or budget < 0:
        return Prediction(why="The earlier launch did not get as far as sizing its KV cache.")
    if SHARE in changed and not (
        report.flags.get("kv_cache_memory_bytes") or report.flags.get("num_gpu_blocks_override")
    ):
        wanted, card = number(changed[SHARE]), report.memory.total
        if wanted is None or share is None or card is None:
            missing = "the GPU's size" if wanted and share else "a share that is left to the engine"
            return Prediction(why=f"The log does not give {missing}.")
        if _sizes_last(report) and max(wanted, share) > UNCAPPED_SHARE:
            return Prediction(why="Near the whole GPU, the cache is capped by a margin that the log does not give.")
        if not _sizes_last(report) and wanted * card > (report.memory.free_before or card):
            return Prediction("gpu_occupied", f"Only {report.memory.free_before:.1f} of {card:.1f} GiB were free.")
        tokens = int(tokens * (budget + (wanted - share) * card) / budget)
    if tokens <= 0:
        return Prediction("kv_budget_too_small", "Weights and activations would fill the budget.")
    context = parse_length(changed.get("max_model_len", report.flags.get("max_model_len")))
    limit = report.derived.get("max_model_len") if report.given and "max_model_len" not in report.given else None
    if context and limit and context > limit and not any("Auto-fit" in note for note in report.notes):
        return Prediction("context_exceeds_model", f"The model allows {limit:,} positions.", tokens)
    if context and context > tokens:
        return Prediction("context_exceeds_kv", f"One request of {context:,} tokens would not fit.", tokens)
    return Prediction("fits" if context else "unknown", "" if context else "The engine chooses the length.", tokens)
