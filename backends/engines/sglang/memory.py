"""SGLang's memory arithmetic.

The fraction f is the share for weights plus KV pool. With P free before the weights and W after them, the pool's
budget is W - P * (1 - f). The rest, P * (1 - f), must hold the graphs and the activations.
"""

import math
import re
from dataclasses import dataclass

from servedeck.backends.engines.prediction import Prediction, Verdict, real_changes, why_not_predictable
from servedeck.backends.engines.sglang.flags import FRACTION
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.report import Report
from servedeck.backends.protocol.states import CauseId
from servedeck.profiles.values import number, whole

ACTIVATIONS_GIB = 2.0
"""What the top of the usable range leaves after capture. A rule of thumb: long prefills can need more."""
UNMEASURED_GRAPHS_GIB = 2.0
COMFORTABLE_SHARE = 0.08
LAYOUT_FIELDS = re.compile(
    r"model_path|(tp|dp|pp|ep|attn_dp|attn_cp)_size|nnodes|kv_cache_dtype|dtype|quantization|enable_dp_attention"
    r"|speculative_(algorithm|draft_model_path)|cpu_offload_gb|swa_\w+|\w*mamba\w*|enable_lora|lora_paths|gpus"
    r"|json_model_override_args|revision|language_(model_)?only"
)
_GRAPH_COST = re.compile(r"\w*cuda_graph\w*|max_running_requests|speculative_\w+|attention_backend")


@dataclass(frozen=True)
class MemoryModel:
    """One launch's memory, in GiB on each GPU. It predicts what another fraction would give."""

    report: Report
    fraction: float
    free_before: float
    """Free before the weights were loaded."""
    free_after: float
    """Free after the weights were loaded."""
    earlier_cost: float = 0
    """What capture took in an earlier launch of this model, for a launch that did not get through it."""

    @classmethod
    def of(cls, report: Report) -> "MemoryModel | None":
        fraction = number(report.flags.get(FRACTION))
        memory = report.memory
        if fraction is None or not memory.free_before or memory.free_after_weights is None:
            return None
        return cls(report, fraction, memory.free_before, memory.free_after_weights)

    def budget(self, fraction: float) -> float:
        """The GiB that a fraction leaves for the KV pool."""
        return self.free_after - self.free_before * (1 - fraction)

    @property
    def lowest_fraction(self) -> float:
        """The first whole percent that leaves a budget."""
        return math.floor((1 - self.free_after / self.free_before) * 100 + 1) / 100

    @property
    def has_pool(self) -> bool:
        return bool(self.report.kv_tokens and self.report.memory.kv and self.budget(self.fraction) > 0)

    def free_at_capture(self, fraction: float) -> float:
        memory = self.report.memory
        if self.has_pool and memory.kv and memory.free_at_capture is not None:
            # A pool can outgrow its budget, with a draft's or a wider layout. One that falls short of it lost a fixed
            # amount, which must not be scaled.
            growth = max(1, memory.kv / self.budget(self.fraction))
            return memory.free_at_capture - growth * (self.budget(fraction) - self.budget(self.fraction))
        return self.free_before * (1 - fraction)

    def fraction_leaving(self, free: float) -> float:
        """The highest fraction that leaves `free` GiB at the start of capture."""
        slope = self.free_at_capture(0) - self.free_at_capture(1)
        return math.floor((self.free_at_capture(0) - free) / slope * 100 + 1e-6) / 100

    @property
    def measured_cost(self) -> float | None:
        """The GiB that the launch took between the start of capture and being ready."""
        memory = self.report.memory
        if memory.free_at_capture is None or memory.free_at_ready is None:
            return None
        return memory.free_at_capture - memory.free_at_ready

    @property
    def cost(self) -> float:
        """The GiB that capture needs: measured if the launch got that far, and otherwise a guess."""
        if self.measured_cost is not None:
            return self.measured_cost
        if self.report.cause == "oom_graph_capture":
            return max(self.earlier_cost, UNMEASURED_GRAPHS_GIB + (self.report.memory.free_at_capture or 0))
        return max(self.earlier_cost, UNMEASURED_GRAPHS_GIB)

    @property
    def usable_range(self) -> tuple[float, float] | None:
        highest = min(0.99, self.fraction_leaving(self.cost + ACTIVATIONS_GIB))
        return (self.lowest_fraction, highest) if self.lowest_fraction <= highest else None

    def recommended(self) -> float | None:
        if self.usable_range is None:
            return None
        lowest, highest = self.usable_range
        if self.report.flags.get("device") == "cpu":  # the pool comes out of the host's memory
            return round(min(highest, lowest + 0.05), 2)
        share = COMFORTABLE_SHARE if self.has_pool else 1.5 * COMFORTABLE_SHARE
        comfortable = min(highest, self.fraction_leaving(share * self.free_before))
        return max(comfortable, round((lowest + highest) / 2, 2))


def predict(report: Report, changed: Settings) -> Prediction:
    changed = real_changes(report, changed)
    if why := why_not_predictable(changed, LAYOUT_FIELDS) or _why_not_sized_by_fraction(report, changed):
        return Prediction(why=why)
    model = MemoryModel.of(report)
    if model is None:
        return Prediction(why="The earlier launch logged no free memory before and after its weights.")
    fraction = number(changed.get(FRACTION))
    if fraction is None:
        fraction = model.fraction
    if model.budget(fraction) <= 0:
        why = f"The weights alone need a fraction of {model.lowest_fraction:.2f}."
        return Prediction("kv_budget_too_small", why, usable_range=model.usable_range)
    if cause := _repeated_cause(model, fraction):
        why = f"The earlier launch failed at {model.fraction:g}, and this is no better."
        has_other_changes = bool(changed.keys() - {FRACTION})
        return Prediction("unknown" if has_other_changes else cause, why)
    tokens, used_fraction = _size_pool(model, fraction, changed)
    free = model.free_at_capture(used_fraction)
    graphs_change = any(_GRAPH_COST.fullmatch(field) for field in changed)
    verdict, why = _judge_capture(model, free, graphs_change)
    if verdict == "fits" and report.cause == "oom_runtime" and fraction >= model.fraction:
        verdict = "unknown"
        why = f"It would start, but at {model.fraction:g} it later ran out of memory."
    return Prediction(verdict, why, tokens, free, model.usable_range)


def _why_not_sized_by_fraction(report: Report, changed: Settings) -> str | None:
    cap = whole(report.flags.get("max_total_tokens"))
    if cap and report.kv_tokens and report.kv_tokens > cap - whole(report.flags.get("page_size"), 1):
        return f"The pool was set by max-total-tokens {cap}, not by the fraction."
    if report.derived.get("post_capture_kv_sizing"):
        return "This launch sized its pool after capture."
    if FRACTION in changed and number(changed[FRACTION]) is None:
        return "With no fraction given, the engine chooses one."
    return None


def _repeated_cause(model: MemoryModel, fraction: float) -> CauseId | None:
    """The earlier launch's cause of failure, unless the fraction has moved in the direction that would mend it."""
    if model.report.cause == "kv_budget_too_small" and fraction <= model.fraction:
        return "kv_budget_too_small"
    if model.report.cause == "oom_weights" and fraction >= model.fraction:
        return "oom_weights"
    return None


def _size_pool(model: MemoryModel, fraction: float, changed: Settings) -> tuple[int | None, float]:
    """Returns the pool's tokens and the fraction that they really take, which max-total-tokens can lower."""
    report = model.report
    if not model.has_pool or not report.kv_tokens:
        return None, fraction
    tokens_per_gib = report.kv_tokens / model.budget(model.fraction)
    tokens = round(tokens_per_gib * model.budget(fraction))
    if cap := whole(changed.get("max_total_tokens", report.flags.get("max_total_tokens"))):
        tokens = min(tokens, cap)
    used_fraction = 1 - (model.free_after - tokens / tokens_per_gib) / model.free_before
    page = whole(report.flags.get("page_size")) or 1
    return tokens - tokens % page, used_fraction


def _judge_capture(model: MemoryModel, free: float, graphs_change: bool) -> tuple[Verdict, str]:
    if free <= 0:
        return "oom_graph_capture", "The pool would leave nothing for capture."
    needed = model.measured_cost
    verb = "took"
    if model.report.cause == "oom_graph_capture" and model.report.memory.free_at_capture is not None:
        needed = model.report.memory.free_at_capture + 0.01
        verb = "ran out with"
    if needed is not None and free < needed:
        if graphs_change:
            return "unknown", f"Capture needed {needed:.1f} GiB or more, but with other graph settings."
        return "oom_graph_capture", f"Capture {verb} {needed:.1f} GiB in the earlier launch."
    if model.measured_cost is None and free < model.cost:
        return "unknown", "That may be too little for graph capture, whose need has not been measured."
    if free < model.cost + ACTIVATIONS_GIB:
        return "fits", "Little memory is left for long prefills."
    return "fits", ""
