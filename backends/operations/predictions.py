"""Chooses the earlier launch that predicts the next one best."""

from dataclasses import dataclass, replace

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.prediction import Prediction
from servedeck.backends.nodes.node import Node
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.operations.runs import RunFilter
from servedeck.backends.protocol.report import Report
from servedeck.backends.runs.history import find_runs, open_run
from servedeck.backends.runs.run import Run
from servedeck.profiles.values import same_value

RUNS_CONSIDERED = 4


@dataclass(frozen=True)
class EarlierRun:
    """A launch whose log says how it used its GPUs' memory."""

    run: int
    report: Report
    requested: Settings
    gpus: str | None
    """Its CUDA_VISIBLE_DEVICES."""


async def earlier_runs(node: Node, engine: Engine, settings: Settings) -> list[EarlierRun]:
    """The latest launches of the same model that got as far as its memory, those that came up first."""
    runs = await _latest_of_model(node, engine, _model_of(engine, settings))
    runs.sort(key=lambda run: not run.is_good)
    earlier = []
    for run in runs[:RUNS_CONSIDERED]:
        report = (await open_run(node, run.number)).report
        if report and report.memory.weights:
            requested = engine.flags.settings(run.requested)
            gpus = (run.record.env or {}).get("CUDA_VISIBLE_DEVICES")
            earlier.append(EarlierRun(run.number, _with_gpu_size(report, run), requested, gpus))
    return earlier


def _model_of(engine: Engine, settings: Settings) -> str | None:
    return engine.flags.models(settings).get("model")


async def _latest_of_model(node: Node, engine: Engine, model: str | None) -> list[Run]:
    where = RunFilter(engine=engine.name, argument=model or None)
    came_up = await find_runs(node, replace(where, came_up=True), limit=RUNS_CONSIDERED)
    latest = await find_runs(node, where, limit=RUNS_CONSIDERED)
    distinct = {run.number: run for run in [*came_up, *latest]}
    return [run for run in distinct.values() if _model_of(engine, engine.flags.settings(run.requested)) == model]


def _with_gpu_size(report: Report, run: Run) -> Report:
    """Where the log does not give it, it is that of the node's smallest GPU."""
    gpus = run.facts.hardware.gpus if run.facts.hardware else []
    smallest_gib = min((gpu.total_mib / 1024 for gpu in gpus if gpu.total_mib), default=None)
    return replace(report, memory=replace(report.memory, total=report.memory.total or smallest_gib))


def best_prediction(
    engine: Engine, earlier: list[EarlierRun], settings: Settings, gpus: str | None
) -> tuple[int, Prediction] | None:
    """The number of the first run that gives a verdict, or else of the first run, with its prediction."""
    predictions = [(run.run, engine.predict(run.report, _changes(run, settings, gpus))) for run in earlier]
    for number, prediction in predictions:
        if prediction.verdict != "unknown":
            return number, prediction
    return predictions[0] if predictions else None


def _changes(earlier: EarlierRun, settings: Settings, gpus: str | None) -> Settings:
    changes = {
        name: settings.get(name)
        for name in {**earlier.requested, **settings}
        if not same_value(earlier.requested.get(name), settings.get(name))
    }
    if gpus != earlier.gpus:
        changes["gpus"] = gpus or "all"
    return changes
