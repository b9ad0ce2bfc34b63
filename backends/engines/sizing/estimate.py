"""Whether a launch fits its GPUs, and what its cache would hold."""

import contextlib
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

from servedeck.backends.engines.prediction import Verdict
from servedeck.backends.engines.sizing.cache import Cache, cache_of
from servedeck.backends.engines.sizing.costs import CostRange, cost_range
from servedeck.backends.engines.sizing.inputs import Device, EarlierRun, LaunchInputs
from servedeck.backends.engines.sizing.rule import Allocation, Costs, MemoryRule
from servedeck.backends.engines.sizing.shape import UnknownShapeError
from servedeck.backends.engines.sizing.weights import weights_gib
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.states import CauseId
from servedeck.profiles.values import flag_name, number

USUAL_LENGTHS = (2048, 8192, 32768)
MOST_STAGES = 256
ROOMY_WEIGHTS_SHARE = 0.7
"""Weights that take at most this share of the free memory probably leave room for a cache of unknown size."""
LARGEST_AMOUNT = 1 << 44
_AMOUNTS = re.compile(
    r"\w*_(size|ratio|static|utilization|tokens|len|length|seqs|requests|gb|bytes|target|ctx)|parallel"
)
_MAY_BE_NEGATIVE = ("chunked_prefill_size", "max_model_len", "parallel")


@dataclass(frozen=True)
class MemoryParts:
    """GiB on the fullest GPU. If the launch does not fit, the parts add up to more than the total."""

    total: float
    others: float
    """Held by other processes."""
    weights: float
    kv: float
    state: float
    overhead: float

    @property
    def free(self) -> float:
        return self.total - self.others - self.weights - self.kv - self.state - self.overhead


@dataclass(frozen=True)
class Requests:
    """At least `count` requests of this many tokens can run at once, on all replicas together."""

    tokens: int
    count: int


@dataclass(frozen=True)
class Estimate:
    """Whether a launch fits, with the figures behind that."""

    verdict: Verdict
    why: str
    weights_gib: float | None = None
    cache: Cache | None = None
    """This and `weights_gib` are for the whole model on one GPU."""
    formula: str = ""
    kv_tokens: tuple[int, int] | None = None
    """The range of the KV tokens that one replica should log."""
    replicas: int = 1
    context: int | None = None
    requests: tuple[Requests, ...] = ()
    parts: MemoryParts | None = None
    devices: tuple[Device, ...] = ()
    knows_free_memory: bool = True
    is_cramped: bool = False
    is_certain_to_fail: bool = False
    """It fails with no overhead at all, and nothing was assumed."""
    assumptions: tuple[str, ...] = ()
    weights_from: int | None = None
    """The run in which the weights were measured, if any."""
    overhead_from: int | None = None
    """The run in which the overhead was measured, if any."""

    @property
    def fails(self) -> bool:
        return self.verdict not in ("fits", "unknown")

    @property
    def is_refused(self) -> bool:
        """Whether a check refuses the launch, however much memory is free."""
        return self.fails and self.parts is None

    @property
    def fits_well(self) -> bool:
        return self.verdict == "fits" and not self.is_cramped

    @property
    def holds_weights(self) -> bool:
        """For a model whose cache cannot be sized: whether its weights fit with room to spare."""
        parts = self.parts
        if parts is None or self.verdict != "unknown" or self.cache is not None or self.kv_tokens:
            return False
        return parts.weights <= ROOMY_WEIGHTS_SHARE * (parts.total - parts.others)

    def refused(self, cause: CauseId, why: str) -> "Estimate":
        """The estimate of a launch that a check refuses. It keeps only the model's own figures."""
        return Estimate(cause, why, self.weights_gib, self.cache, self.formula, is_certain_to_fail=True)

    @property
    def assumptions_text(self) -> str:
        return f"This assumes that {', and that '.join(self.assumptions)}." if self.assumptions else ""

    def document(self) -> dict[str, Any]:
        cache = self.cache
        parts = self.parts and {**asdict(self.parts), "free": self.parts.free}
        return {
            "weights_gib": None if self.weights_gib is None else round(self.weights_gib, 3),
            "kv_bytes_per_token": cache and round(cache.token_bytes),
            "state_bytes_per_request": cache and round(cache.state_bytes),
            "formula": self.formula or None,
            "kv_tokens": self.kv_tokens and list(self.kv_tokens),
            "requests": [asdict(requests) for requests in self.requests],
            "gpus": [device.index for device in self.devices if device.index is not None],
            "memory_gib": parts and {name: round(gib, 2) for name, gib in parts.items()},
            "verdict": self.verdict,
            "why": self.why,
            "assumptions": list(self.assumptions),
            "corrected_from_run": self.weights_from or self.overhead_from,
        }


def tightest(rule: MemoryRule, inputs: LaunchInputs, stages: list[Costs]) -> tuple[Costs, Allocation]:
    """The pipeline stage that limits the others."""
    divided = [(costs, rule.allocate(inputs, costs)) for costs in stages]
    with_cache = [pair for pair in divided if pair[0].cache.token_bytes or pair[1].verdict != "fits"] or divided
    return min(with_cache, key=lambda pair: (pair[1].verdict == "fits", pair[1].tokens))


def _model_figures(rule: MemoryRule, inputs: LaunchInputs) -> Estimate:
    """The figures that need no GPU."""
    model = inputs.model
    weights = None if model.why_no_weights else weights_gib(model, rule.loading(inputs))
    cache = None
    if model.shape:
        with contextlib.suppress(UnknownShapeError):
            cache = cache_of(model.shape.layers, rule.cache_types(inputs))
    return Estimate(
        "unknown",
        "",
        weights,
        cache,
        formula=model.shape.formula if model.shape else "",
        devices=inputs.devices,
        knows_free_memory=inputs.knows_free_memory,
        assumptions=(*inputs.assumptions, *rule.assumptions(inputs)),
    )


def _lengths(context: int | None) -> list[int]:
    if context is None:
        return list(USUAL_LENGTHS)
    shorter = [length for length in USUAL_LENGTHS if length < context]
    return [*shorter[-2:], context]


def _verdict(best: Allocation, likely: Allocation, worst: Allocation) -> tuple[Verdict, str]:
    """A launch fails if its best case fails, and fits if its worst case fits."""
    if best.verdict != "fits":
        why = likely.why if likely.verdict == best.verdict else best.why
        return best.verdict, why
    if worst.verdict == "fits":
        why = worst.why if worst.is_cramped else likely.why
        return "fits", why
    return "unknown", f"It is too close to call. At worst: {worst.why}"


def _with_allocation(known: Estimate, rule: MemoryRule, inputs: LaunchInputs, costs: CostRange) -> Estimate:
    _, floor = tightest(rule, inputs, costs.floor)
    _, best = tightest(rule, inputs, costs.low)
    likely_costs, likely = tightest(rule, inputs, costs.middle)
    worst_costs, worst = tightest(rule, inputs, costs.high)
    verdict, why = _verdict(best, likely, worst)
    replicas = rule.layout(inputs.settings, inputs.model).replicas
    context = rule.context(inputs, worst)
    lengths = _lengths(context) if worst.tokens else []
    device = inputs.device
    return replace(
        known,
        verdict=verdict,
        why=why,
        kv_tokens=(min(worst.tokens, best.tokens), best.tokens) if best.tokens else None,
        replicas=replicas,
        context=context,
        requests=tuple(Requests(one, replicas * rule.requests(inputs, worst_costs, worst, one)) for one in lengths),
        parts=MemoryParts(
            device.total, device.total - device.free, likely.weights, likely.kv, likely.state, likely_costs.overhead
        ),
        is_cramped=worst.is_cramped,
        is_certain_to_fail=floor.verdict not in ("fits", "unknown") and not (floor.is_guess or known.assumptions),
        weights_from=costs.weights_from,
        overhead_from=costs.overhead_from,
    )


def _with_weights_alone(known: Estimate, rule: MemoryRule, inputs: LaunchInputs, why: str) -> Estimate:
    """For a model whose cache cannot be sized. It still fails if its weights alone are too large."""
    if known.weights_gib is None:
        return replace(known, why=why)
    weights = rule.weights(inputs, inputs.model, 0)
    allocation = rule.allocate(inputs, Costs(weights, Cache()))
    device = inputs.device
    parts = MemoryParts(device.total, device.total - device.free, allocation.weights, 0, 0, 0)
    if allocation.verdict in ("oom_weights", "kv_budget_too_small"):
        return replace(known, verdict=allocation.verdict, why=f"{allocation.why} {why}", parts=parts)
    return replace(known, why=why, parts=parts)


def _out_of_range(settings: Settings) -> str | None:
    """The name of a flag whose value is negative or too large to calculate with, if there is one."""
    for field, value in settings.items():
        amount = number(value)
        lowest = -1 if field in _MAY_BE_NEGATIVE else 0
        if amount is not None and _AMOUNTS.fullmatch(field) and not lowest <= amount <= LARGEST_AMOUNT:
            return flag_name(field)
    return None


def estimate(rule: MemoryRule, inputs: LaunchInputs, earlier: list[EarlierRun]) -> Estimate:
    model = inputs.model
    if model.files.format and model.files.format not in rule.formats:
        wanted = "a GGUF file" if "gguf" in rule.formats else "a folder with config.json and safetensors files"
        return Estimate("unknown", f"For this engine, only {wanted} can be sized.")
    if flag := _out_of_range(inputs.settings):
        return Estimate("unknown", f"{flag} is out of range.")
    known = _model_figures(rule, inputs)
    if not inputs.devices or rule.layout(inputs.settings, model).pipeline > MOST_STAGES:
        why_unknown = model.why_no_weights or model.why_no_shape
        return replace(known, why=why_unknown or "The GPUs that it would use are not known.")
    try:
        return _with_allocation(known, rule, inputs, cost_range(rule, inputs, earlier))
    except UnknownShapeError as error:
        return _with_weights_alone(known, rule, inputs, str(error))
