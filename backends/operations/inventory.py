"""The models and the engines that a node has."""

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes.node import Node
from servedeck.backends.protocol.operations.models import (
    FindEngines,
    FindModels,
    InstalledEngine,
    ListedModel,
)
from servedeck.backends.protocol.operations.runs import RunFilter
from servedeck.backends.runs.lookup import find_runs
from servedeck.backends.runs.run import Run

RUNS_ASKED = 20


async def _latest_runs(node: Node) -> list[Run]:
    return await find_runs(node, RunFilter(has="facts"), limit=RUNS_ASKED)


async def installed_engines(node: Node) -> list[InstalledEngine]:
    """The engines that are installed on the node, those that have run there first."""
    codes = [run.facts.code for run in await _latest_runs(node) if run.facts.code]
    known = [program for code in codes if (program := code.python or code.program)]
    programs = {name: engine.program.command[0] for name, engine in ENGINES.items()}
    return await node.ask(FindEngines(programs, list(dict.fromkeys(known))))


async def models_on(node: Node) -> list[ListedModel]:
    known = [facts.name for run in await _latest_runs(node) for facts in run.facts.models.values()]
    return await node.ask(FindModels(list(dict.fromkeys(known))))
