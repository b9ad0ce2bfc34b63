"""SGLang's failures in figures, and what to change."""

import re
from collections.abc import Callable

from servedeck.backends.engines import remedies
from servedeck.backends.engines.sglang.flags import RENAMES
from servedeck.backends.engines.sglang.memory import FRACTION, Model, predict
from servedeck.backends.engines.sglang.topology import attention_replicas
from servedeck.backends.protocol.report import Fix, Report
from servedeck.profiles.values import number, whole

Remedy = tuple[list[str], list[Fix]]
LONGER_CONTEXT = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
ENGINE_CHOICE = Fix(("mem-fraction-static=",), "Let the engine choose the fraction.")

UNEXPLAINED = {
    "could finish the model loading": "Another rank failed without a word, or its storage is slow.",
    "memory leak detected": "This is about the KV pool's bookkeeping, not the GPU: a lower fraction does not help.",
    "exit code: -11": "A worker crashed in native code.",
}


def _fraction(report: Report, value: float) -> Fix:
    prediction = predict(report, {FRACTION: value})
    parts = [f"about {prediction.capture_free_gib:.1f} GiB free at capture"] if prediction.capture_free_gib else []
    parts += [f"{prediction.kv_tokens:,} KV tokens"] if prediction.kv_tokens else []
    return Fix((f"mem-fraction-static={value:g}",), f"Leaves {' and '.join(parts)}." if parts else "An estimate.")


def _more_gpus(report: Report) -> list[Fix]:
    size = whole(report.flags.get("tp_size"), 1) * 2
    return [
        Fix((f"tp-size={size}",), f"Halves the weights on each GPU, if there are {size} GPUs."),
        Fix((), "Use a quantized checkpoint, or free the GPUs of other processes."),
    ]


def _kv_budget(report: Report, good: Report | None, text: str) -> Remedy:
    model = Model.of(report)
    if model is None:
        named = re.findall(r"(?:above |fraction.static=)(0\.\d+)", text)
        too_low = max([number(report.flags.get(FRACTION)) or 0, *map(float, named)])
        higher = round(max(0.88, too_low + 0.03), 2)
        return [], [_fraction(report, higher)] * (higher <= 0.97) + _more_gpus(report) * (higher > 0.9)
    details = [
        f"{model.before:.1f} GiB were free before the weights and {model.after:.1f} after. A fraction of "
        f"{model.fraction:g} keeps {model.before * (1 - model.fraction):.1f} back, so the KV budget was "
        f"{model.budget(model.fraction):.1f} GiB. Raise the fraction above {max(model.lowest, model.fraction):.2f}."
    ]
    value = model.recommended()
    if value is None or value <= model.fraction:
        last_resort = round(max(model.lowest, model.fraction) + 0.02, 2)
        tight = [_fraction(report, last_resort)] if last_resort < 0.99 else []
        return details, [*tight, *_more_gpus(report)] if last_resort < 0.96 else [*_more_gpus(report), *tight]
    earlier = (
        remedies.as_last_good(report, good, FRACTION)
        if good and (number(good.flags.get(FRACTION)) or 0) > model.lowest
        else []
    )
    return details, [*earlier, _fraction(report, value), *([ENGINE_CHOICE] if model.lowest < 0.8 else [])]


def _lower_fraction(report: Report) -> list[Fix]:
    model, current = Model.of(report), number(report.flags.get(FRACTION))
    if model is None:
        return [_fraction(report, round(current - 0.05, 2))] if current else [Fix((), "Lower mem-fraction-static.")]
    value = min(model.recommended() or 1, round(model.fraction - 0.03, 2))
    return [_fraction(report, value)] if value >= model.lowest else []


def _capture(report: Report, good: Report | None, text: str) -> Remedy:
    free = report.memory.free_at_capture
    details = (
        [f"Capture began with {free:.2f} GiB free: the model fits, but the KV pool took the space."] if free else []
    )
    nested = "cuda_graph_config" in report.flags
    largest = whole(report.effective.get("cuda_graph_max_bs_decode" if nested else "cuda_graph_max_bs"))
    smaller = []
    if report.captures and report.captures[-1].kind == "prefill":
        off = "disable-prefill-cuda-graph=true" if nested else "disable-piecewise-cuda-graph=true"
        off = "enable-piecewise-cuda-graph=" if report.flags.get("enable_piecewise_cuda_graph") else off
        smaller.append(Fix((off,), "Drops the prefill graphs; decode keeps its own."))
    elif largest > 16:
        edit = f"cuda-graph-max-bs{'-decode' if nested else ''}={max(8, largest // 4)}"
        smaller.append(Fix((edit,), "Captures fewer sizes; larger batches then run without a graph."))
    lower = _lower_fraction(report)
    return details + remedies.torch_oom_detail(text), [
        *lower,
        *smaller,
        *([ENGINE_CHOICE] if lower else _more_gpus(report)),
    ]


def _weights(report: Report, good: Report | None, text: str) -> Remedy:
    details = remedies.torch_oom_detail(text)
    if report.memory.kv:
        return [*details, "These are the draft's weights, which load after the KV pool."], _lower_fraction(report)
    return [*details, "The weights do not fit; mem-fraction-static plays no part in this."], _more_gpus(report)


def _runtime(report: Report, good: Report | None, text: str) -> Remedy:
    if "lower your batch size" in text:
        limit = max(1, whole(report.effective.get("max_running_requests"), 64) // 2)
        fix = Fix((f"max-running-requests={limit}",), "Admits fewer requests at once.")
        return ["The KV pool ran out, not the GPU: a lower fraction would make it worse."], [fix]
    chunk = whole(report.flags.get("chunked_prefill_size"))
    half = chunk * attention_replicas(report.flags) // 2
    smaller = [Fix((f"chunked-prefill-size={half}",), "Halves a prefill's activations.")] if chunk > 1024 else []
    return remedies.torch_oom_detail(text), _lower_fraction(report) + smaller


def _context(report: Report, good: Report | None, text: str) -> Remedy:
    lengths = re.search(r"\((\d+)\) is greater than the derived context_length \((\d+)\)", text)
    if not lengths:
        return [], []
    shorter = Fix((f"context-length={lengths[2]}",), "Stays within the limit.")
    allow = Fix((f"env.{LONGER_CONTEXT}=1",), "Turns the error into a warning; quality can fall beyond the limit.")
    if "Target model" in text:
        # A draft trained on short texts should not cut the target down to its own length.
        fixes = [shorter, allow] if int(lengths[2]) >= 32768 else [allow, shorter]
        return [f"The draft model allows {int(lengths[2]):,} positions and its target {int(lengths[1]):,}."], fixes
    return [f"{int(lengths[1]):,} were asked for; the model allows {int(lengths[2]):,}."], [shorter, allow]


def _parallelism(report: Report, good: Report | None, text: str) -> Remedy:
    size = whole(report.flags.get("tp_size"), 1)
    experts = [Fix((f"ep-size={size}",), "For a MoE model: keeps each expert whole.")] if "block_" in text else []
    return [], remedies.smaller_parallel_size(text, "tp-size", size) + experts


def _flag(report: Report, good: Report | None, text: str) -> Remedy:
    if "Quantization method specified" in text:
        return [], [Fix(("quantization=",), "Let the checkpoint's own config decide.")]
    page, chunk = whole(report.flags.get("page_size")), whole(report.flags.get("chunked_prefill_size"))
    if "page_size" in text and page and chunk:
        return [], [Fix((f"chunked-prefill-size={max(page, chunk - chunk % page)}",), "A multiple of the page size.")]
    ranks = whole(report.given.get("dp_size"))
    if "--enable-dp-attention" in text and ranks:
        return [], [Fix(("enable-dp-attention=", "dp-size=", f"attn-dp-size={ranks}"), "This version's way to say it.")]
    return [], remedies.refused_flag(text, RENAMES, report.given)


def _port(report: Report, good: Report | None, text: str) -> Remedy:
    return [], [remedies.next_port(report, 30000)] if "attempting to bind" in text else []


def _unsupported(report: Report, good: Report | None, text: str) -> Remedy:
    if re.search("trust.remote.code", text):
        return [], [Fix(("trust-remote-code=true",), "Runs the model's own code; only if you trust its source.")]
    family = re.search(r"([A-Z][A-Za-z]+?)(?:V?\d\w*)?For[A-Z]", text)
    # The engine skips a model whose module fails to import, and then says that it does not know the model.
    skipped = [note for note in report.notes if family and f".models.{family[1].lower()}" in note]
    if skipped:
        return skipped[:2], [Fix((), "If that module is this model's, repair its import first.")]
    return [], [Fix(("quantization=",), "Let the checkpoint's own config decide.")] if "quantization" in text else []


def _architecture(report: Report, good: Report | None, text: str) -> Remedy:
    if (
        re.search("attention|flash|fa3|mla|mha", text, re.IGNORECASE)
        and report.flags.get("attention_backend") != "triton"
    ):
        return [], [Fix(("attention-backend=triton",), "Triton kernels are compiled for the GPU at hand.")]
    return [], []


def _watchdog(report: Report, good: Report | None, text: str) -> Remedy:
    longer = whole(report.flags.get("watchdog_timeout"), 300) * 3
    return [], [Fix((f"watchdog-timeout={longer}",), "Helps only if the step was a long JIT build.")]


def _warm_up(report: Report, good: Report | None, text: str) -> Remedy:
    if not re.search(r"read timeout=\d{3}", text):
        return [], []
    longer = Fix(("env.SGLANG_WARMUP_TIMEOUT=1800",), "Gives a cold JIT build in the first request more time.")
    return ["The request was sent, and its answer took too long."], [longer]


def _host_memory(report: Report, good: Report | None, text: str) -> Remedy:
    if "Not enough host memory" not in text:
        return [], []
    smaller = Fix((), "Lower hicache-ratio or hicache-size.")
    off = Fix(("enable-hierarchical-cache=",), "Keeps no KV cache in host memory.")
    return ["Nothing was killed: the hierarchical cache is larger than the free RAM."], [smaller, off]


def _unknown(report: Report, good: Report | None, text: str) -> Remedy:
    return [note for sign, note in UNEXPLAINED.items() if sign in text], []


REMEDIES: dict[str, Callable[[Report, Report | None, str], Remedy]] = {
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
    "warmup_unreachable": _warm_up,
    "host_oom_killed": _host_memory,
    "unknown": _unknown,
    "model_unavailable": lambda report, good, text: ([], remedies.as_last_good(report, good, "model_path")),
}
