"""What to change after vLLM has failed."""

import math
import re

from servedeck.backends.engines import remedies
from servedeck.backends.engines.reading.numbers import NUMBER, parse_number
from servedeck.backends.engines.remedies import FailedLaunch, Remedies, Remedy, Workaround
from servedeck.backends.engines.vllm import releases
from servedeck.backends.engines.vllm.flags import DEFAULT_PORT, RENAMES
from servedeck.backends.engines.vllm.memory import fitting_length, share_of, sizes_cache_last
from servedeck.backends.protocol.report import Fix, Report
from servedeck.profiles.values import whole

_SHARE_STEP = 0.05
_USUAL_SHARE = 0.9
_HIGHEST_SHARE = 0.97
_SHARE_WORTH_TRYING = 0.5
_NO_GRAPHS = Fix(("enforce-eager=true",), "No compilation and no graphs, at a cost in speed.")


def _moved_share(report: Report, step: float, why: str) -> list[Fix]:
    value = round((share_of(report) or releases.DEFAULT_SHARE) + step, 2)
    return [Fix((f"gpu-memory-utilization={value}",), why)] if 0 < value <= _HIGHEST_SHARE else []


def _lacks_cache(report: Report) -> bool:
    """Whether the launch failed before it made its KV cache.

    The share sizes only that, so changing it would not help.
    """
    if report.kv_tokens or report.memory.kv or report.failure is None:
        return False
    return report.failure.stage in ("weights", "loaded", "compile") or report.phase in ("weights", "compile")


def _lower_share(report: Report) -> list[Fix]:
    if _lacks_cache(report):
        return []
    return _moved_share(report, -_SHARE_STEP, "Leaves more room outside the KV cache.")


def _higher_share(report: Report) -> list[Fix]:
    """Raises the share enough to cover a negative KV budget.

    If the GPU's size is unknown, at least to the usual share.
    """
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


def _smaller_batch(report: Report) -> list[Fix]:
    if whole(report.flags.get("max_num_batched_tokens"), 8192) <= 2048:
        return []
    return [Fix(("max-num-batched-tokens=2048",), "Shrinks the activations.")]


def _occupied(failed: FailedLaunch) -> Remedy:
    found = re.search(rf"\({NUMBER}/{NUMBER} GiB\) on startup", failed.text)
    if not found or float(found[2]) <= 0:
        return Remedy()
    free = float(found[1])
    total = float(found[2])
    details = [f"{free:.1f} of {total:.1f} GiB were free."]
    share = math.floor(free / total * 100 - 0.5) / 100
    if share < _SHARE_WORTH_TRYING:
        return Remedy(details=details)
    return Remedy([Fix((f"gpu-memory-utilization={share:g}",), "Asks for no more than is free.")], details)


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
    fixes = [*_higher_share(report), remedies.twice_the_gpus(report, "tensor_parallel_size"), *_smaller_batch(report)]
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
    fixes.append(_NO_GRAPHS)
    return Remedy(fixes, remedies.torch_oom_detail(failed.text))


def _runtime(failed: FailedLaunch) -> Remedy:
    report = failed.report
    fewer = _fewer_sequences(failed)
    details = remedies.torch_oom_detail(failed.text)
    if "warming up" in failed.text:
        return Remedy([fewer, *_lower_share(report)], details)
    if _lacks_cache(report):
        details.append("No KV cache existed yet, so gpu-memory-utilization plays no part in this.")
        more_gpus = remedies.twice_the_gpus(report, "tensor_parallel_size")
        return Remedy([*_smaller_batch(report), fewer, _NO_GRAPHS, more_gpus], details)
    return Remedy([*_lower_share(report), fewer, *remedies.less_fragmentation(failed.text)], details)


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


def _timeout(failed: FailedLaunch) -> Remedy:
    if "Timed out waiting for engine" not in failed.text:
        return Remedy()
    longer = max(1800, 3 * int(parse_number(failed.text, "Waited ") or 0))
    return Remedy([Fix((f"env.VLLM_ENGINE_READY_TIMEOUT_S={longer}",), "Gives a slow launch more time.")])


def _port(failed: FailedLaunch) -> Remedy:
    return Remedy([remedies.next_port(failed.report, DEFAULT_PORT)])


def _flag(failed: FailedLaunch) -> Remedy:
    text = failed.text
    to_unset = []
    if "Quantization method" in text:
        to_unset.append("quantization")
    if "not valid for this" in text or "No valid attention backend" in text:
        to_unset.append("attention-backend")
    if re.search(r"kv_cache_dtype not supported|No valid attention backend.*kv_cache_dtype=(?!auto)", text):
        to_unset.insert(0, "kv-cache-dtype")
    if "block_size not supported" in text:
        to_unset.append("block-size")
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
    "gpu_occupied": _occupied,
    "rendezvous_timeout": _timeout,
    "watchdog_timeout": _timeout,
    "process_killed": remedies.signal_detail,
    "port_in_use": _port,
    "bad_flag": _flag,
    "model_unsupported": _unsupported,
    "gpu_arch_unsupported": _architecture,
    "model_unavailable": _unavailable,
}
WORKAROUNDS = (
    remedies.NO_CUSTOM_ALLREDUCE,
    Workaround(
        r"UVA is not available",
        Fix(("env.VLLM_WSL2_ENABLE_PIN_MEMORY=1",), "Under WSL2, vLLM leaves off the pinned memory that it needs."),
    ),
    Workaround(r"torch[./]_(dynamo|inductor)", _NO_GRAPHS),
)
