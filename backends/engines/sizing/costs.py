"""The range of what a launch needs: from its files, and corrected by the node's earlier launches."""

import re
from dataclasses import dataclass, replace

from servedeck.backends.engines.sizing.cache import Cache, cache_of
from servedeck.backends.engines.sizing.inputs import EarlierRun, LaunchInputs
from servedeck.backends.engines.sizing.model import Model
from servedeck.backends.engines.sizing.rule import Costs, GibRange, Measured, MemoryRule, Overhead
from servedeck.backends.engines.sizing.shape import Layer, UnknownShapeError
from servedeck.backends.engines.sizing.weights import Layout
from servedeck.profiles.values import same_value

LOADED_SHARE = GibRange(0.99, 1.04)
"""Loaded weights, as a share of their files' size. Engines pad, repack and add rotary tables."""
LEAST_LOADED_SHARE = 0.95
"""A launch is called certain to fail only if it would fail even with this share of its weights."""
LOGGED_SIZE_TOLERANCE = 0.08
"""How far a logged token size may be off. Logs round to 0.01 GiB, and the smallest cache that is trusted is 0.15."""
LOGGED_WEIGHTS_GIB = 0.02
"""The margin around logged weights, since the budget follows from several figures that are each rounded to 0.01."""
REPEAT_GIB = 0.05
"""How far the same launch's figures differ from one time to the next."""


@dataclass(frozen=True)
class CostRange:
    """A launch's costs at the ends and in the middle of their range. Each list has one item for each pipeline stage."""

    floor: list[Costs]
    """With no overhead at all. A launch that fails with these is certain to."""
    low: list[Costs]
    middle: list[Costs]
    high: list[Costs]
    weights_from: int | None = None
    """The run in which the weights were measured, if any."""
    overhead_from: int | None = None
    """The run in which the overhead was measured, if any."""


def _agree(fields: re.Pattern[str], inputs: LaunchInputs, earlier: EarlierRun) -> bool:
    now = inputs.settings
    then = earlier.inputs.settings
    return all(same_value(now.get(name), then.get(name)) for name in {**now, **then} if fields.fullmatch(name))


def _has_same_layout(rule: MemoryRule, inputs: LaunchInputs, earlier: EarlierRun) -> bool:
    return earlier.is_same_model and _agree(rule.layout_fields, inputs, earlier)


def _has_same_overhead(rule: MemoryRule, inputs: LaunchInputs, earlier: EarlierRun) -> bool:
    return _has_same_layout(rule, inputs, earlier) and _agree(rule.overhead_fields, inputs, earlier)


def _most_similar_first(rule: MemoryRule, inputs: LaunchInputs, earlier: list[EarlierRun]) -> list[EarlierRun]:
    """Sorts earlier runs by how much they share with this launch. Runs on a GPU and on the host are never mixed."""
    layout = rule.layout(inputs.settings, inputs.model)

    def likeness(run: EarlierRun) -> tuple[bool, ...]:
        return (
            _has_same_layout(rule, inputs, run),
            run.came_up,
            rule.layout(run.inputs.settings, run.inputs.model) == layout,
            run.is_same_model,
            _agree(rule.overhead_fields, inputs, run),
            run.inputs.version == inputs.version,
        )

    return sorted((run for run in earlier if run.inputs.is_on_host == inputs.is_on_host), key=likeness, reverse=True)


def _corrected_range(usual: GibRange, usual_then: GibRange, measured: float | None, is_same_launch: bool) -> GibRange:
    """Centres the `usual` range on what an earlier launch measured.

    The more the two launches differ, the wider it is.
    """
    if measured is None:
        return usual
    difference = usual.middle - usual_then.middle
    margin = REPEAT_GIB + abs(difference) / 2
    if not is_same_launch:
        margin += (usual.high - usual.low) / 4
    return GibRange(max(0, measured + difference - margin), max(0, measured + difference) + margin)


def _corrected_overhead(rule: MemoryRule, inputs: LaunchInputs, run: EarlierRun) -> Overhead:
    usual = rule.overhead(inputs)
    then = rule.overhead(run.inputs)
    measured = rule.measure(run)
    is_same = _has_same_overhead(rule, inputs, run)
    return Overhead(
        _corrected_range(
            usual.cuda_context, then.cuda_context, measured.cuda_context, is_same_launch=True
        ),  # no model changes it
        _corrected_range(usual.activations, then.activations, measured.activations, is_same),
        _corrected_range(usual.graphs, then.graphs, measured.graphs, is_same),
    )


def _overhead(rule: MemoryRule, inputs: LaunchInputs, earlier: list[EarlierRun]) -> tuple[Overhead, int | None]:
    usual = rule.overhead(inputs)
    corrections = ((_corrected_overhead(rule, inputs, run), run.number) for run in earlier)
    overhead, number = next((pair for pair in corrections if pair[0] != usual), (usual, None))
    for run in earlier:
        too_little = rule.measure(run).too_little_for_graphs
        if too_little is not None and _has_same_overhead(rule, inputs, run) and too_little >= overhead.graphs.low:
            least = too_little + REPEAT_GIB
            overhead = replace(overhead, graphs=GibRange(least, max(least, overhead.graphs.high)))
            number = number or run.number
    return overhead, number


def _draft_layers(rule: MemoryRule, inputs: LaunchInputs) -> list[Layer]:
    if inputs.draft:
        if inputs.draft.shape is None:
            raise UnknownShapeError(f"The draft model cannot be sized. {inputs.draft.why_no_shape}")
        return list(inputs.draft.shape.layers)
    shape = inputs.model.shape
    if shape and shape.attentions and rule.loading(inputs).loads_prediction_layers:
        return [Layer(shape.attentions[-1])] * max(1, shape.prediction_layers)
    return []


def _is_contradicted(cache: Cache, draft_bytes: float, logged_bytes: float, layout: Layout) -> bool:
    """Whether a log's token size disagrees with the calculated one.

    That can be told only if all layers are alike and there is one pipeline stage.
    """
    if not cache.token_bytes:
        return not cache.state_bytes
    if cache.window_bytes or cache.state_bytes or layout.pipeline > 1:
        return False
    return abs(logged_bytes / (cache.token_bytes + draft_bytes) - 1) > LOGGED_SIZE_TOLERANCE


def _stage_costs(rule: MemoryRule, inputs: LaunchInputs, stage: int, measured: Measured) -> Costs:
    """Raises UnknownShapeError where neither the files nor an earlier launch give its figures."""
    layout = rule.layout(inputs.settings, inputs.model)
    draft_weights = rule.weights(inputs, inputs.draft, 0) if inputs.draft else 0
    if measured.weights is not None:
        weights = max(0, measured.weights - draft_weights)
    elif why := inputs.model.why_no_weights or (inputs.draft and inputs.draft.why_no_weights):
        raise UnknownShapeError(why)
    else:
        weights = rule.weights(inputs, inputs.model, stage)
    try:
        shape = inputs.model.shape
        if shape is None:
            raise UnknownShapeError(inputs.model.why_no_shape)
        types = rule.cache_types(inputs)
        layers = [shape.layers[index] for index in layout.layers_of(stage, len(shape.layers))]
        cache = cache_of(layers, types, layout.attention)
        draft_bytes = cache_of(_draft_layers(rule, inputs), types, layout.attention).token_bytes
    except UnknownShapeError:
        if measured.token_bytes is None:
            raise
        cache = Cache()
        draft_bytes = 0
    if measured.token_bytes is not None and _is_contradicted(cache, draft_bytes, measured.token_bytes, layout):
        cache = Cache(full_bytes=measured.token_bytes, full_layers=1)
        draft_bytes = 0
    return Costs(
        weights,
        cache,
        draft_weights=draft_weights,
        draft_token_bytes=draft_bytes,
        default_share_offset=measured.default_share_offset,
    )


def _least_share(model: Model) -> float:
    """The smallest share of its files that a model can load, since some flags leave its encoders out."""
    tensors = model.files.tensors
    total = sum(one.bytes for one in tensors)
    encoders = sum(one.bytes for one in tensors if one.part == "encoder")
    return LEAST_LOADED_SHARE * (1 - encoders / total if total else 1)


def cost_range(rule: MemoryRule, inputs: LaunchInputs, earlier: list[EarlierRun]) -> CostRange:
    earlier = _most_similar_first(rule, inputs, earlier)
    same = [run for run in earlier if _has_same_layout(rule, inputs, run)]
    same.sort(key=lambda run: rule.measure(run).token_bytes is None)
    measured = rule.measure(same[0]) if same else Measured()
    offsets = (rule.measure(run).default_share_offset for run in same if run.inputs.version == inputs.version)
    measured = replace(measured, default_share_offset=next(filter(None, offsets), 0))
    overhead, overhead_from = _overhead(rule, inputs, earlier)
    pipeline = rule.layout(inputs.settings, inputs.model).pipeline
    stages = [_stage_costs(rule, inputs, stage, measured) for stage in range(pipeline)]
    is_exact = measured.weights is not None or inputs.model.files.format == "gguf"
    share = GibRange(1, 1) if is_exact else LOADED_SHARE
    if measured.weights:
        doubt = min(0.01, LOGGED_WEIGHTS_GIB / measured.weights)
        share = GibRange(1 - doubt, 1 + doubt)

    def costs_with(share: float, cuda_context: float, activations: float, graphs: float) -> list[Costs]:
        return [
            replace(one, weights=one.weights * share, cuda_context=cuda_context, activations=activations, graphs=graphs)
            for one in stages
        ]

    return CostRange(
        floor=[
            replace(one, draft_weights=0, draft_token_bytes=0)
            for one in costs_with(_least_share(inputs.model), 0, 0, 0)
        ],
        low=costs_with(share.low, overhead.cuda_context.low, overhead.activations.low, overhead.graphs.low),
        middle=costs_with(1, overhead.cuda_context.middle, overhead.activations.middle, overhead.graphs.middle),
        high=costs_with(share.high, overhead.cuda_context.high, overhead.activations.high, overhead.graphs.high),
        weights_from=same[0].number if measured.weights is not None else None,
        overhead_from=overhead_from,
    )
