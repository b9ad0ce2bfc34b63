"""Answers the operations that look at a launch, and the one that starts and stops servers."""

from __future__ import annotations

from servedeck.backends.agent import boot
from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.context import Context
from servedeck.backends.agent.handlers.table import handles
from servedeck.backends.agent.installs import survey
from servedeck.backends.agent.launchers import catalog, handover, inspecting, preparing
from servedeck.backends.agent.launchers.kinds.registry import launcher_for
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.launchers import Preview, Surroundings
from servedeck.backends.protocol.operations.launching import (
    CatalogOutput,
    ChangeResult,
    ChangeServers,
    ConfigFile,
    FindPortHolder,
    Inspect,
    Inspection,
    OwnAddress,
    PortHolder,
    PreviewStop,
    ReadCatalog,
    ReadConfig,
    ReadSurroundings,
    Step,
    Survey,
    TakeSurvey,
)


@handles(Inspect)
def inspect(context: Context, request: Inspect, call: Call[None]) -> Inspection:
    return inspecting.inspect(context.records, context.settings.engines[request.engine], request)


@handles(ReadConfig)
def read_config(context: Context, request: ReadConfig, call: Call[None]) -> ConfigFile:
    return inspecting.read_config(launcher_for(context.records, request.launcher).site(), request.path, request.cwd)


@handles(ReadSurroundings)
def read_surroundings(context: Context, request: ReadSurroundings, call: Call[None]) -> Surroundings:
    try:
        return launcher_for(context.records, request.launcher).surroundings()
    except AgentError as error:
        raise AgentError(f"{error} Nothing was changed.", "refused") from None


@handles(PreviewStop)
def preview_stop(context: Context, request: PreviewStop, call: Call[None]) -> Preview:
    server = context.servers.get(request.server)
    try:
        return preparing.launcher_to_stop(server, []).preview_stop(server.status, request.is_replaced)
    except AgentError as error:
        return Preview(refusal=masking.mask_text(str(error), server.masks))


@handles(ReadCatalog)
def read_catalog(context: Context, request: ReadCatalog, call: Call[None]) -> CatalogOutput:
    return catalog.catalog_output(context.records, request)


@handles(FindPortHolder)
def find_port_holder(context: Context, request: FindPortHolder, call: Call[None]) -> PortHolder | None:
    return survey.port_holder(request.port)


@handles(OwnAddress)
def own_address(context: Context, request: OwnAddress, call: Call[None]) -> str:
    return survey.own_address()


@handles(TakeSurvey)
def take_survey(context: Context, request: TakeSurvey, call: Call[None]) -> Survey:
    return survey.survey(context.records, context.settings.engines, request)


@handles(ChangeServers)
def change_servers(context: Context, request: ChangeServers, call: Call[Step]) -> ChangeResult:
    with context.delaying_exit():
        for order in request.stops:
            server = context.servers.current.get(order.server)
            if server:
                server.bookkeeper.save_log()
        keeper = handover.start_keeper(context.bundle, boot.KEEPER_MODULE, handover.Job(context.settings, request))
    return handover.follow(keeper, call)
