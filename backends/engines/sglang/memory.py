"""SGLang's memory arithmetic.

The fraction f is the share for weights plus KV pool. With P free before the weights and W after them, the pool's
budget is W - P * (1 - f). The rest, P * (1 - f), must hold the graphs and the activations.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

from servedeck.backends.engines.prediction import Prediction, Verdict
from servedeck.backends.protocol.report import Report
from servedeck.profiles.values import number, same_value, whole

FRACTION = "mem_fraction_static"
ACTIVATIONS_GIB = 2.0
"""What the top of the usable range leaves after capture. A rule of thumb: long prefills can need more."""
UNMEASURED_GRAPHS_GIB = 2.0
COMFORTABLE_SHARE = 0.08
_RESHAPING = re.compile(
    r"model_path|(tp|dp|pp|ep|attn_dp|attn_cp)_size|nnodes|kv_cache_dtype|dtype|quantization|enable_dp_attention"
    r"|speculative_(algorithm|draft_model_path)|cpu_offload_gb|swa_\w+|\w*mamba\w*|enable_lora|lora_paths|gpus"
)
_GRAPH_COST = re.compile(r"\w*cuda_graph\w*|max_running_requests|speculative_\w+|attention_backend")


@dataclass(frozen=True)
class Model:
    report: Report
    fraction: float
    before: float
    after: float

    @classmethod
    def of(cls, report: Report) -> "Model | None":
        fraction, memory = number(report.flags.get(FRACTION)), report.memory
        if fraction is None or not memory.free_before or memory.free_after_weights is None:
            return None
        return cls(report, fraction, memory.free_before, memory.free_after_weights)

    def budget(self, fraction: float) -> float:
        return self.after - self.before * (1 - fraction)

    @property
    def lowest(self) -> float:
        return math.floor((1 - self.after / self.before) * 100 + 1) / 100

    @property
    def has_pool(self) -> bool:
        return bool(self.report.kv_tokens and self.report.memory.kv and self.budget(self.fraction) > 0)

    def free_at_capture(self, fraction: float) -> float:
        """Scales the pool as allocated, which can be larger than its budget and include a draft's."""
        memory = self.report.memory
        if self.has_pool and memory.kv and memory.free_at_capture is not None:
            return memory.free_at_capture - memory.kv * (self.budget(fraction) / self.budget(self.fraction) - 1)
        return self.before * (1 - fraction)

    def fraction_leaving(self, free: float) -> float:
        slope = self.free_at_capture(0) - self.free_at_capture(1)
        return math.floor((self.free_at_capture(0) - free) / slope * 100 + 1e-6) / 100

    @property
    def measured_cost(self) -> float | None:
        """What was used between the start of capture and ready."""
        memory = self.report.memory
        if memory.free_at_capture is None or memory.free_at_ready is None:
            return None
        return memory.free_at_capture - memory.free_at_ready

    @property
    def cost(self) -> float:
        if self.measured_cost is not None:
            return self.measured_cost
        ran_out = self.report.cause == "oom_graph_capture"
        return UNMEASURED_GRAPHS_GIB + ((self.report.memory.free_at_capture or 0) if ran_out else 0)

    @property
    def usable_range(self) -> tuple[float, float] | None:
        highest = min(0.99, self.fraction_leaving(self.cost + ACTIVATIONS_GIB))
        return (self.lowest, highest) if self.lowest <= highest else None

    def recommended(self) -> float | None:
        if self.usable_range is None:
            return None
        lowest, highest = self.usable_range
        if self.report.flags.get("device") == "cpu":  # the pool comes out of the host's memory
            return round(min(highest, lowest + 0.05), 2)
        share = COMFORTABLE_SHARE if self.has_pool else 1.5 * COMFORTABLE_SHARE
        comfortable = min(highest, self.fraction_leaving(share * self.before))
        return max(comfortable, round((lowest + highest) / 2, 2))


def _obstacle(report: Report, changed: dict[str, Any]) -> str | None:
    reshaped = [field.replace("_", "-") for field in changed if _RESHAPING.fullmatch(field)]
    cap = whole(report.flags.get("max_total_tokens"))
    if reshaped:
        return f"The earlier launch does not carry over to another {reshaped[0]}."
    if cap and report.kv_tokens and report.kv_tokens > cap - whole(report.flags.get("page_size"), 1):
        return f"The pool was set by max-total-tokens {cap}, not by the fraction."
    if report.derived.get("post_capture_kv_sizing"):
        return "This launch sized its pool after capture."
    if FRACTION in changed and number(changed[FRACTION]) is None:
        return "With no fraction given, the engine chooses one."
    return None


def predict(report: Report, changed: dict[str, Any]) -> Prediction:
    changed = {field: value for field, value in changed.items() if not same_value(value, report.flags.get(field))}
    model, obstacle = Model.of(report), _obstacle(report, changed)
    if obstacle or model is None:
        return Prediction(why=obstacle or "The earlier launch logged no free memory before and after its weights.")
    fraction = number(changed.get(FRACTION))
    fraction = model.fraction if fraction is None else fraction
    if model.budget(fraction) <= 0:
        why = f"The weights alone need a fraction of {model.lowest:.2f}."
        return Prediction("kv_budget_too_small", why, usable_range=model.usable_range)
    repeated = {"kv_budget_too_small": fraction <= model.fraction, "oom_weights": fraction >= model.fraction}
    if repeated.get(report.cause or ""):
        verdict: Verdict = "unknown" if changed.keys() - {FRACTION} else report.cause or "unknown"
        return Prediction(verdict, f"The earlier launch failed at {model.fraction:g}, and this is no better.")
    tokens, sized = None, fraction
    if model.has_pool and report.kv_tokens:
        per_gib = report.kv_tokens / model.budget(model.fraction)
        cap, page = (
            whole(changed.get("max_total_tokens", report.flags.get("max_total_tokens"))),
            whole(report.flags.get("page_size")),
        )
        tokens = min(round(per_gib * model.budget(fraction)), cap or 1 << 62)
        sized = 1 - (model.after - tokens / per_gib) / model.before
        tokens -= tokens % (page or 1)
    free = model.free_at_capture(sized)
    verdict, why = _verdict(model, free, any(map(_GRAPH_COST.fullmatch, changed)))
    if verdict == "fits" and report.cause == "oom_runtime" and fraction >= model.fraction:
        verdict, why = "unknown", f"It would start, but at {model.fraction:g} it later ran out of memory."
    return Prediction(verdict, why, tokens, free, model.usable_range)


def _verdict(model: Model, free: float, graphs_change: bool) -> tuple[Verdict, str]:
    failed_with = model.report.memory.free_at_capture if model.report.cause == "oom_graph_capture" else None
    needed = model.measured_cost if failed_with is None else failed_with + 0.01
    if free <= 0:
        return "oom_graph_capture", "The pool would leave nothing for capture."
    if needed is not None and free < needed:
        if graphs_change:
            return "unknown", f"Capture needed {needed:.1f} GiB or more, but with other graph settings."
        took = "took" if failed_with is None else "ran out with"
        return "oom_graph_capture", f"Capture {took} {needed:.1f} GiB in the earlier launch."
    if model.measured_cost is None and free < model.cost:
        return "unknown", "That is little for capture, whose cost has not been measured."
    return "fits", "Little is left for long prefills." if free < model.cost + ACTIVATIONS_GIB else ""
