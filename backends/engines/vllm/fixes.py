"""What to change after vLLM has failed."""

import re

from servedeck.backends.engines import remedies
from servedeck.backends.engines.reading.numbers import parse_number
from servedeck.backends.engines.remedies import FailedLaunch, Remedies, Remedy
from servedeck.backends.engines.vllm.flags import DEFAULT_PORT, RENAMES
from servedeck.backends.engines.vllm.memory import fitting_length, share_of, sizes_cache_last
from servedeck.backends.protocol.report import Fix, Report
from servedeck.profiles.values import whole

_SHARE_STEP = 0.05
_USUAL_SHARE = 0.9
_HIGHEST_SHARE = 0.97


def _moved_share(report: Report, step: float, why: str) -> list[Fix]:
    value = round((share_of(report) or 0.92) + step, 2)
    return [Fix((f"gpu-memory-utilization={value}",), why)] if 0 < value <= _HIGHEST_SHARE else []


def _lower_share(report: Report) -> list[Fix]:
    return _moved_share(report, -_SHARE_STEP, "Leaves more room outside the KV cache.")


def _higher_share(report: Report) -> list[Fix]:
    """Enough to make up a budget below zero. Without the GPU's size, that means the usual share."""
    lacking_gib = -min(0, report.memory.kv or 0)
    if not lacking_gib:
        step = _SHARE_STEP
    elif report.memory.total:
        step = _SHARE_STEP + lacking_gib / report.memory.total
    else:
        step = max(_SHARE_STEP, _USUAL_SHARE - (share_of(report) or _USUAL_SHARE))
    return _moved_share(report, step, "Gives the KV cache more of the GPU.")


def _fewer_sequences(failed: FailedLaunch) -> Fix:
    sequences = parse_number(failed.text, "sampler with ") or whole(failed.report.flags.get("max_num_seqs"), 512)
    limit = max(1, min(128, int(sequences) // 4))
    return Fix((f"max-num-seqs={limit}",), "Lowers the batch limit.")


def _kv_cache(failed: FailedLaunch) -> Remedy:
    fixes = []
    if length := fitting_length(failed.text):
        fixes.append(Fix((f"max-model-len={length}",), "The longest context that the cache holds."))
    fixes.append(Fix(("kv-cache-dtype=fp8",), "Doubles the tokens in the cache."))
    return Remedy([*fixes, *_higher_share(failed.report)])


def _kv_budget(failed: FailedLaunch) -> Remedy:
    report = failed.report
    if blocks := parse_number(failed.text, r"Mamba cache blocks \("):
        return Remedy([Fix((f"max-num-seqs={int(blocks)}",), "As many as the state cache holds.")])
    fixes = [*_higher_share(report), remedies.twice_the_gpus(report, "tensor_parallel_size")]
    if whole(report.flags.get("max_num_batched_tokens"), 8192) > 2048:
        fixes.append(Fix(("max-num-batched-tokens=2048",), "Shrinks the activations."))
    if report.memory.kv is None:
        return Remedy(fixes)
    return Remedy(fixes, details=[f"The KV budget was {report.memory.kv:.2f} GiB."])


def _weights(failed: FailedLaunch) -> Remedy:
    details = remedies.torch_oom_detail(failed.text)
    details.append("The weights do not fit; gpu-memory-utilization plays no part in this.")
    return Remedy([remedies.twice_the_gpus(failed.report, "tensor_parallel_size")], details)


def _capture(failed: FailedLaunch) -> Remedy:
    fixes = [] if sizes_cache_last(failed.report) else _lower_share(failed.report)
    fixes.append(_fewer_sequences(failed))
    fixes.append(Fix(("enforce-eager=true",), "No graphs at all, at a cost in speed."))
    return Remedy(fixes, remedies.torch_oom_detail(failed.text))


def _runtime(failed: FailedLaunch) -> Remedy:
    fewer = _fewer_sequences(failed)
    lower = _lower_share(failed.report)
    fixes = [fewer, *lower] if "warming up" in failed.text else [*lower, fewer]
    return Remedy(fixes, remedies.torch_oom_detail(failed.text))


def _context(failed: FailedLaunch) -> Remedy:
    limit = parse_number(failed.text, r"derived max_model_len \(\w+=")
    if not limit:
        return Remedy()
    return Remedy([Fix((f"max-model-len={int(limit)}",), "The model's own limit.")])


def _parallelism(failed: FailedLaunch) -> Remedy:
    size = whole(failed.report.flags.get("tensor_parallel_size"), 1)
    fixes = remedies.smaller_parallel_size(failed.text, "tensor-parallel-size", size)
    if "block_" in failed.text:
        fixes.append(Fix(("enable-expert-parallel=true",), "For a MoE model: keeps each expert whole."))
    return Remedy(fixes)


def _rendezvous(failed: FailedLaunch) -> Remedy:
    if "Timed out waiting for engine" not in failed.text or failed.report.phase == "init":
        return Remedy()
    longer = Fix(("env.VLLM_ENGINE_READY_TIMEOUT_S=1800",), "Gives a slow launch more time.")
    return Remedy([longer], details=["The engine was still starting when the API server gave up on it."])


def _port(failed: FailedLaunch) -> Remedy:
    return Remedy([remedies.next_port(failed.report, DEFAULT_PORT)])


def _flag(failed: FailedLaunch) -> Remedy:
    text = failed.text
    to_unset = []
    if "Quantization method" in text:
        to_unset.append("quantization")
    if "not valid for this" in text:
        to_unset.append("attention-backend")
    if "No valid attention backend" in text:
        to_unset.append("kv-cache-dtype" if "kv_cache_dtype=fp8" in text else "attention-backend")
    if to_unset:
        return Remedy([Fix((f"{flag}=",), "Let the engine choose.") for flag in to_unset])
    return Remedy(remedies.refused_flag(text, RENAMES, failed.report.given))


def _unsupported(failed: FailedLaunch) -> Remedy:
    return Remedy([remedies.TRUST_REMOTE_CODE]) if re.search("trust.remote.code", failed.text) else Remedy()


def _architecture(failed: FailedLaunch) -> Remedy:
    return Remedy([Fix(("dtype=half",), "This GPU has no bfloat16.")]) if "Bfloat16" in failed.text else Remedy()


def _unavailable(failed: FailedLaunch) -> Remedy:
    return Remedy(remedies.as_last_good(failed, "model"))


REMEDIES: Remedies = {
    "context_exceeds_kv": _kv_cache,
    "kv_budget_too_small": _kv_budget,
    "oom_weights": _weights,
    "oom_graph_capture": _capture,
    "oom_runtime": _runtime,
    "context_exceeds_model": _context,
    "parallelism_mismatch": _parallelism,
    "rendezvous_timeout": _rendezvous,
    "port_in_use": _port,
    "bad_flag": _flag,
    "model_unsupported": _unsupported,
    "gpu_arch_unsupported": _architecture,
    "model_unavailable": _unavailable,
}
