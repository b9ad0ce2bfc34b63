"""Answers the operations that look at the node's models and engines."""

from __future__ import annotations

from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.context import Context
from servedeck.backends.agent.handlers.table import handles
from servedeck.backends.agent.installs import finding
from servedeck.backends.agent.launchers.kinds.registry import launcher_for
from servedeck.backends.agent.models import listing, reading
from servedeck.backends.protocol.operations.models import (
    FindEngines,
    FindModels,
    InstalledEngine,
    ListedModel,
    ModelFiles,
    ReadModel,
)


@handles(ReadModel)
def read_model(context: Context, request: ReadModel, call: Call[None]) -> ModelFiles:
    return reading.read_model(context.records, request, launcher_for(context.records, request.place.launcher).site())


@handles(FindModels)
def find_models(context: Context, request: FindModels, call: Call[None]) -> list[ListedModel]:
    return listing.list_models(request.known)


@handles(FindEngines)
def find_engines(context: Context, request: FindEngines, call: Call[None]) -> list[InstalledEngine]:
    return finding.find_engines(context.settings.engines, request)
