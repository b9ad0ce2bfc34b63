"""Chooses the earlier launch that predicts the next one best."""

from dataclasses import dataclass, replace
from typing import Any

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.prediction import Prediction
from servedeck.backends.nodes.node import Node
from servedeck.backends.protocol.report import Report
from servedeck.backends.runs.history import find_runs, open_run
from servedeck.profiles.values import same_value

Json = dict[str, Any]
RUNS_CONSIDERED = 4


@dataclass(frozen=True)
class EarlierRun:
    run: int
    report: Report
    requested: Json
    gpus: str | None


async def earlier_runs(node: Node, engine: Engine, settings: Json) -> list[EarlierRun]:
    """The latest launches of the same model that got as far as its memory, those that came up first."""
    model = engine.flags.models(settings).get("model")
    where: Json = {"engine": engine.name, **({"argument": model} if model else {})}
    latest = [
        *await find_runs(node, RUNS_CONSIDERED, came_up=True, **where),
        *await find_runs(node, RUNS_CONSIDERED, **where),
    ]
    distinct = {run.number: run for run in latest}.values()
    runs = [run for run in distinct if engine.flags.models(engine.flags.settings(run.requested)).get("model") == model]
    found = []
    for run in sorted(runs, key=lambda run: not run.is_good)[:RUNS_CONSIDERED]:
        report = (await open_run(node, run.number)).report
        sizes = [gpu["total_mib"] / 1024 for gpu in run.facts.get("hardware", {}).get("gpus", []) if gpu["total_mib"]]
        if report and report.memory.weights:
            report = replace(
                report, memory=replace(report.memory, total=report.memory.total or min(sizes, default=None))
            )
            visible = (run.record.get("env") or {}).get("CUDA_VISIBLE_DEVICES")
            found.append(EarlierRun(run.number, report, engine.flags.settings(run.requested), visible))
    return found


def best_prediction(
    engine: Engine, earlier: list[EarlierRun], settings: Json, gpus: str | None
) -> tuple[int, Prediction] | None:
    """The first prediction that says something, with the run that it rests on."""
    found = []
    for one in earlier:
        before = one.requested
        changed = {
            name: settings.get(name)
            for name in {**before, **settings}
            if not same_value(before.get(name), settings.get(name))
        }
        found.append(
            (one.run, engine.predict(one.report, changed | ({"gpus": gpus or "all"} if gpus != one.gpus else {})))
        )
    return next((entry for entry in found if entry[1].verdict != "unknown"), found[0] if found else None)
