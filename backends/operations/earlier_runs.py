"""Finds the launches on a node that tell most about the memory of the next one."""

from dataclasses import replace

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.sizing.inputs import Device, EarlierRun, LaunchInputs
from servedeck.backends.engines.sizing.model import Model
from servedeck.backends.engines.sizing.registry import MEMORY_RULES
from servedeck.backends.nodes.node import Node
from servedeck.backends.protocol.facts import ModelFacts
from servedeck.backends.protocol.operations.models import ModelFiles
from servedeck.backends.protocol.operations.runs import RunFilter
from servedeck.backends.runs.lookup import find_runs, open_run
from servedeck.backends.runs.run import Run

RUNS_CONSIDERED = 3
"""This many runs that came up are used, and as many of the latest, whether they came up or not."""


async def earlier_runs(node: Node, engine: Engine, files: ModelFiles, facts: ModelFacts | None) -> list[EarlierRun]:
    """Runs of the same model, or of any model if that has never come up. Newest first."""
    of_engine = RunFilter(engine=engine.name)
    of_model = replace(of_engine, argument=files.name or None)
    runs = await find_runs(node, replace(of_model, came_up=True), limit=RUNS_CONSIDERED)
    runs = runs or await find_runs(node, replace(of_engine, came_up=True), limit=RUNS_CONSIDERED)
    runs += await find_runs(node, of_model, limit=RUNS_CONSIDERED)
    earlier = []
    for number in sorted({run.number for run in runs}, reverse=True):
        run = await open_run(node, number)
        if one := _as_earlier_run(node, engine, run, files, facts):
            earlier.append(one)
    return earlier


def _has_same_files(run: Run, facts: ModelFacts | None) -> bool:
    """Whether the model's name still refers to the weights that the run had."""
    then = run.facts.models.get("model")
    if then is None or facts is None or then.where == "hub":
        return True
    return (then.weight_bytes, then.config) == (facts.weight_bytes, facts.config)


def _devices(node: Node, engine: Engine, run: Run) -> tuple[Device, ...]:
    """The memory that the run found at its start.

    If its record does not say, one of the node's GPUs, if all are alike.
    """
    gpus = node.state.gpus
    if predicted := run.record.predicted:
        free = predicted.total_gib if predicted.free_gib is None else predicted.free_gib
        if not predicted.gpus:
            return (Device(predicted.total_gib, free),)
        name = gpus[0].name if gpus else ""
        return (Device(predicted.total_gib, free, 0, name or ""),) * predicted.gpus
    settings = engine.flags.settings(run.requested)
    if MEMORY_RULES[engine.name].uses_host_memory(settings, run.process.env or {}, bool(gpus)):
        return (Device(0, 0),)
    if len({gpu.total_mib for gpu in gpus}) != 1 or gpus[0].free_mib is None or gpus[0].used_mib is None:
        return ()
    total = (gpus[0].free_mib + gpus[0].used_mib) / 1024
    return (Device(total, total, 0, gpus[0].name or ""),)


def _as_earlier_run(
    node: Node, engine: Engine, run: Run, files: ModelFiles, facts: ModelFacts | None
) -> EarlierRun | None:
    devices = _devices(node, engine, run)
    if not (run.report and devices and (run.report.memory.weights or run.report.memory.free_before)):
        return None
    settings = engine.flags.settings(run.requested)
    name = engine.flags.models(settings).get("model", "")
    is_same_model = name == files.name and _has_same_files(run, facts)
    own_files = files if is_same_model else ModelFiles(name, format="transformers", config=run.facts.model_config)
    model = Model(own_files, MEMORY_RULES[engine.name].config_overrides(settings))
    predicted = run.record.predicted
    inputs = LaunchInputs(
        settings,
        model,
        devices,
        env=run.process.env or {},
        version=run.versions.get(engine.name, ""),
        knows_free_memory=predicted is not None and predicted.free_gib is not None,
    )
    return EarlierRun(run.number, run.report, inputs, is_same_model, came_up=run.status.ready_at is not None)
