"""What to change after SGLang has failed, and the numbers behind its memory failures."""

import re
from dataclasses import replace

from servedeck.backends.engines import remedies
from servedeck.backends.engines.remedies import FailedLaunch, Remedies, Remedy
from servedeck.backends.engines.sglang.flags import DEFAULT_PORT, FRACTION, LONGER_CONTEXT, RENAMES
from servedeck.backends.engines.sglang.memory import MemoryModel, predict
from servedeck.backends.engines.sglang.topology import attention_replicas
from servedeck.backends.protocol.report import Fix, Report
from servedeck.profiles.values import flag_name, number, whole

_LITTLE_ROOM_GIB = 4
_GRAPHS_MARGIN_GIB = 0.5
"""Keeps a fix off the very top of the usable range, where the next plan would warn of it."""
_ENGINE_CHOICE = Fix(("mem-fraction-static=",), "Let the engine choose the fraction.")
_CHECKPOINT_CHOICE = Fix(("quantization=",), "Let the checkpoint's own config decide.")
_NOTES_ON_UNKNOWN = {
    "could finish the model loading": "Another rank failed without logging an error, or its storage is slow.",
    "memory leak detected": "This is about the KV pool's bookkeeping, not the GPU: a lower fraction does not help.",
    "Internal server error": "The server was reached, and answered its own warm-up request with this error.",
}


def _fraction(report: Report, value: float) -> Fix:
    prediction = predict(report, {FRACTION: value})
    parts = []
    if prediction.capture_free_gib:
        parts.append(f"about {prediction.capture_free_gib:.1f} GiB free at capture")
    if prediction.kv_tokens:
        parts.append(f"{prediction.kv_tokens:,} KV tokens")
    why = f"Leaves {' and '.join(parts)}." if parts else "An estimate."
    return Fix((f"mem-fraction-static={value:g}",), why)


def _last_good_of_same_model(failed: FailedLaunch) -> Report | None:
    good = failed.last_good
    return good if good and good.flags.get("model_path") == failed.report.flags.get("model_path") else None


def _memory_model(failed: FailedLaunch) -> MemoryModel | None:
    model = MemoryModel.of(failed.report)
    good = _last_good_of_same_model(failed)
    earlier = MemoryModel.of(good) if good else None
    if model and earlier and earlier.measured_cost:
        return replace(model, earlier_cost=earlier.measured_cost + _GRAPHS_MARGIN_GIB)
    return model


def _lower_fraction(failed: FailedLaunch) -> list[Fix]:
    report = failed.report
    if model := _memory_model(failed):
        value = min(model.recommended() or 1, round(model.fraction - 0.03, 2))
        return [_fraction(report, value)] if value >= model.lowest_fraction else []
    if current := number(report.flags.get(FRACTION)):
        return [_fraction(report, round(current - 0.05, 2))]
    return [Fix((), "Lower mem-fraction-static.")]


def _smaller_weights(report: Report) -> list[Fix]:
    return [
        remedies.twice_the_gpus(report, "tp_size"),
        Fix((), "Use a quantized checkpoint, or free the GPUs of other processes."),
    ]


def _last_good_fraction(failed: FailedLaunch) -> float | None:
    good = _last_good_of_same_model(failed)
    return number(good.flags.get(FRACTION)) if good else None


def _kv_budget(failed: FailedLaunch) -> Remedy:
    if "SWA pool cap" in failed.text:
        return _window_pool(failed)
    model = _memory_model(failed)
    if model is None:
        return Remedy(_guess_higher_fraction(failed))
    too_low = max(model.lowest_fraction, model.fraction)
    detail = (
        f"{model.free_before:.1f} GiB were free before the weights and {model.free_after:.1f} after. A fraction of "
        f"{model.fraction:g} reserves {model.free_before * (1 - model.fraction):.1f} of them, so the KV budget was "
        f"{model.budget(model.fraction):.1f} GiB. Raise the fraction above {too_low:.2f}."
    )
    recommended = model.recommended()
    if recommended is None or recommended <= model.fraction:
        return Remedy(_last_resort(failed.report, round(too_low + 0.02, 2)), [detail])
    fixes = []
    if (_last_good_fraction(failed) or 0) > too_low:
        fixes += remedies.as_last_good(failed, FRACTION)
    fixes.append(_fraction(failed.report, recommended))
    if model.lowest_fraction < 0.8:
        fixes.append(_ENGINE_CHOICE)
    return Remedy(fixes, [detail])


def _window_pool(failed: FailedLaunch) -> Remedy:
    fewer = _fewer_requests(failed.report, "Halves the sliding-window pool, which grows with the requests.")
    summary = "The sliding-window pool left no room for the full KV pool."
    return Remedy([fewer, *_guess_higher_fraction(failed)], summary=summary)


def _guess_higher_fraction(failed: FailedLaunch) -> list[Fix]:
    """Guesses a fraction, for a log that does not give the free memory."""
    named = [float(text) for text in re.findall(r"(?:above |fraction.static=)(0\.\d+)", failed.text)]
    too_low = max([number(failed.report.flags.get(FRACTION)) or 0, *named])
    higher = round(max(0.88, too_low + 0.03), 2)
    fixes = []
    if higher <= 0.97:
        fixes.append(_fraction(failed.report, higher))
    if higher > 0.9:
        fixes += _smaller_weights(failed.report)
    return fixes


def _last_resort(report: Report, fraction: float) -> list[Fix]:
    """For when no fraction leaves enough for both the pool and capture.

    The higher `fraction` is, the later it comes.
    """
    if fraction >= 0.99:
        return _smaller_weights(report)
    if fraction >= 0.96:
        return [*_smaller_weights(report), _fraction(report, fraction)]
    return [_fraction(report, fraction), *_smaller_weights(report)]


def _capture(failed: FailedLaunch) -> Remedy:
    report = failed.report
    details = []
    if free := report.memory.free_at_capture:
        details.append(f"Capture began with {free:.2f} GiB free: the model fits, but the KV pool took the space.")
    details += remedies.torch_oom_detail(failed.text)
    lower = _lower_fraction(failed)
    otherwise = [_ENGINE_CHOICE] if lower else _smaller_weights(report)
    good_fraction = _last_good_fraction(failed)
    if lower and good_fraction and good_fraction < (number(report.flags.get(FRACTION)) or 0):
        lower = [*remedies.as_last_good(failed, FRACTION), *lower]
    return Remedy([*lower, *_fewer_graphs(report), *otherwise], details)


def _fewer_graphs(report: Report) -> list[Fix]:
    has_flags_by_phase = "cuda_graph_config" in report.flags
    if report.captures and report.captures[-1].kind == "prefill":
        if report.flags.get("enable_piecewise_cuda_graph"):
            edit = "enable-piecewise-cuda-graph="
        elif has_flags_by_phase:
            edit = "disable-prefill-cuda-graph=true"
        else:
            edit = "disable-piecewise-cuda-graph=true"
        return [Fix((edit,), "Drops the prefill graphs; decode keeps its own.")]
    field = "cuda_graph_max_bs_decode" if has_flags_by_phase else "cuda_graph_max_bs"
    largest = whole(report.effective.get(field))
    if largest <= 16:
        return []
    edit = f"{flag_name(field)}={max(8, largest // 4)}"
    return [Fix((edit,), "Captures fewer sizes; larger batches then run without a graph.")]


def _weights(failed: FailedLaunch) -> Remedy:
    details = remedies.torch_oom_detail(failed.text)
    if failed.report.memory.kv:
        details.append("These are the draft's weights, which load after the KV pool.")
        return Remedy(_lower_fraction(failed), details)
    details.append("The weights do not fit; mem-fraction-static plays no part in this.")
    return Remedy(_smaller_weights(failed.report), details)


def _runtime(failed: FailedLaunch) -> Remedy:
    report = failed.report
    if "lower your batch size" in failed.text or "alloc_req_slots" in failed.text:
        return Remedy([_fewer_requests(report, "Admits fewer requests at once.")], ["A lower fraction would not help."])
    fixes = _lower_fraction(failed)
    details = remedies.torch_oom_detail(failed.text)
    if report.phase in ("weights", "kv_cache"):  # no prefill has run
        return Remedy(fixes or _smaller_weights(report), details, _pool_left_no_room(report))
    chunk = whole(report.flags.get("chunked_prefill_size"))
    if chunk > 1024:
        half = chunk * attention_replicas(report.flags) // 2  # the logged size is the given one divided by these
        fixes.append(Fix((f"chunked-prefill-size={half}",), "Halves a prefill's activations."))
    return Remedy([*fixes, *remedies.less_fragmentation(failed.text)], details)


def _pool_left_no_room(report: Report) -> str:
    free = report.memory.free_at_capture
    if not report.memory.kv or (free or 0) > _LITTLE_ROOM_GIB:
        return ""
    left = "" if free is None else f": {free:.2f} GiB were free after it"
    return f"The KV pool left no room for the rest of the launch{left}."


def _fewer_requests(report: Report, why: str) -> Fix:
    limit = max(1, whole(report.effective.get("max_running_requests"), 64) // 2)
    return Fix((f"max-running-requests={limit}",), why)


def _context(failed: FailedLaunch) -> Remedy:
    lengths = re.search(r"\((\d+)\) is greater than the derived context_length \((\d+)\)", failed.text)
    if not lengths:
        return Remedy()
    wanted = int(lengths[1])
    limit = int(lengths[2])
    shorter = Fix((f"context-length={limit}",), "Stays within the limit.")
    allow = Fix((f"env.{LONGER_CONTEXT}=1",), "Turns the error into a warning; quality can fall beyond the limit.")
    if "Target model" not in failed.text:
        return Remedy([shorter, allow], details=[f"{wanted:,} were asked for; the model allows {limit:,}."])
    # A draft trained on short texts should not cut the target down to its own length.
    fixes = [shorter, allow] if limit >= 32768 else [allow, shorter]
    return Remedy(fixes, details=[f"The draft model allows {limit:,} positions and its target {wanted:,}."])


def _parallelism(failed: FailedLaunch) -> Remedy:
    size = whole(failed.report.flags.get("tp_size"), 1)
    fixes = remedies.smaller_parallel_size(failed.text, "tp-size", size)
    if size > 1 and re.search(r"block_|_load_w(2|13)", f"{failed.text} {failed.frame}"):
        fixes.append(Fix((f"ep-size={size}",), "For a MoE model: keeps each expert whole."))
    return Remedy(fixes)


def _flag(failed: FailedLaunch) -> Remedy:
    report = failed.report
    if "Quantization method specified" in failed.text:
        return Remedy([_CHECKPOINT_CHOICE])
    page = whole(report.flags.get("page_size"))
    chunk = whole(report.flags.get("chunked_prefill_size"))
    if "page_size" in failed.text and page and chunk:
        rounded = max(page, chunk - chunk % page)
        return Remedy([Fix((f"chunked-prefill-size={rounded}",), "A multiple of the page size.")])
    ranks = whole(report.given.get("dp_size"))
    if "--enable-dp-attention" in failed.text and ranks:
        edits = ("enable-dp-attention=", "dp-size=", f"attn-dp-size={ranks}")
        return Remedy([Fix(edits, "This version replaces those two flags with attn-dp-size.")])
    return Remedy(remedies.refused_flag(failed.text, RENAMES, report.given))


def _port(failed: FailedLaunch) -> Remedy:
    is_http_port = "attempting to bind" in failed.text
    return Remedy([remedies.next_port(failed.report, DEFAULT_PORT)]) if is_http_port else Remedy()


def _unsupported(failed: FailedLaunch) -> Remedy:
    if re.search("trust.remote.code", failed.text):
        return Remedy([remedies.TRUST_REMOTE_CODE])
    family = re.search(r"([A-Z][A-Za-z]+?)(?:V?\d\w*)?For[A-Z]", failed.text)
    # The engine skips a model whose module fails to import, and then says that it does not know the model.
    skipped = [note for note in failed.report.notes if family and f".models.{family[1].lower()}" in note]
    if skipped:
        return Remedy(
            [Fix((), "A model's module failed to import. If it is this model's, fix that error first.")],
            details=skipped[:2],
        )
    return Remedy([_CHECKPOINT_CHOICE]) if "quantization" in failed.text else Remedy()


def _architecture(failed: FailedLaunch) -> Remedy:
    is_attention = re.search("attention|flash|fa3|mla|mha", failed.text, re.IGNORECASE)
    if not is_attention or failed.report.flags.get("attention_backend") == "triton":
        return Remedy()
    return Remedy([Fix(("attention-backend=triton",), "Triton kernels are compiled for the GPU at hand.")])


def _watchdog(failed: FailedLaunch) -> Remedy:
    longer = whole(failed.report.flags.get("watchdog_timeout"), 300) * 3
    return Remedy([Fix((f"watchdog-timeout={longer}",), "Helps only if the step was a long JIT build.")])


def _host_memory(failed: FailedLaunch) -> Remedy:
    if "Not enough host memory" not in failed.text:
        return Remedy()
    smaller = Fix((), "Lower hicache-ratio or hicache-size.")
    off = Fix(("enable-hierarchical-cache=",), "Keeps no KV cache in host memory.")
    return Remedy([smaller, off], details=["Nothing was killed: the hierarchical cache is larger than the free RAM."])


def _unavailable(failed: FailedLaunch) -> Remedy:
    return Remedy(remedies.as_last_good(failed, "model_path"))


def _unknown(failed: FailedLaunch) -> Remedy:
    return Remedy(details=[note for words, note in _NOTES_ON_UNKNOWN.items() if words in failed.text])


REMEDIES: Remedies = {
    "kv_budget_too_small": _kv_budget,
    "oom_graph_capture": _capture,
    "oom_weights": _weights,
    "oom_runtime": _runtime,
    "context_exceeds_model": _context,
    "parallelism_mismatch": _parallelism,
    "bad_flag": _flag,
    "port_in_use": _port,
    "model_unsupported": _unsupported,
    "gpu_arch_unsupported": _architecture,
    "watchdog_timeout": _watchdog,
    "host_oom_killed": _host_memory,
    "model_unavailable": _unavailable,
    "process_killed": remedies.signal_detail,
    "unknown": _unknown,
}
WORKAROUNDS = (remedies.NO_CUSTOM_ALLREDUCE,)
