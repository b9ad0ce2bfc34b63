"""Gives a server a keeper that records it and raises its alerts, or new limits to the keeper that it has."""

from dataclasses import dataclass, replace

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations import choosing
from servedeck.backends.operations.alerting import alerting_of
from servedeck.backends.operations.choosing import Selection
from servedeck.backends.operations.deployments import deployment_of
from servedeck.backends.operations.server_specs import ServerSpec, server_specs
from servedeck.backends.protocol.operations.serving import SendTestAlert, StartWatch, StopWatch
from servedeck.backends.runs.lookup import open_run
from servedeck.profiles.errors import ServedeckError
from servedeck.profiles.store import ProfileFile


@dataclass(frozen=True)
class Watched:
    """What `watch` has done to one server."""

    server: Server
    has_changed: bool
    """Whether a keeper was started, or ended."""
    profile: ProfileFile | None = None
    """The profile whose [slo] and on_alert the keeper now uses."""


def _first_spec(fleet: Fleet, profile: str, node: str | None) -> ServerSpec:
    return server_specs(fleet.profiles.load(profile).profile, node, {})[0]


async def server_with_history(fleet: Fleet, selection: Selection) -> Server:
    """The selected server. If another run has taken the profile's port, the server that is there now."""
    name = selection.profile
    if name and fleet.profiles.has(name) and not await choosing.selected_servers(fleet, selection):
        spec = _first_spec(fleet, name, selection.node)
        selection = Selection(spec.node, spec.port)
    return await choosing.selected_server(fleet, selection)


async def servers_to_watch(fleet: Fleet, selection: Selection) -> list[Server]:
    """The selected deployment's running servers. A profile also selects a server started by hand on its port."""
    named = await choosing.selected_servers(fleet, selection)
    if selection.profile and not any(server.alive for server in named):
        spec = _first_spec(fleet, selection.profile, selection.node)
        found = await choosing.selected_servers(fleet, Selection(spec.node, spec.port))
        named = [server for server in found if not server.name and server.engine is spec.engine] or named
    server = choosing.choose_server(named) or await choosing.selected_server(fleet, selection)
    if not server.alive:
        raise ServedeckError(
            f"{server.label} is not running.", f"`servedeck history {server.node} --port {server.port}` shows its past."
        )
    return [one for one in await deployment_of(fleet, [server]) if one.alive]


async def _profile_for(fleet: Fleet, server: Server, selection: Selection) -> ProfileFile | None:
    """The profile that was named, else the server's own, else the one that it was imported as."""
    if selection.profile or server.name:
        name = selection.profile or server.record.path or server.name
        # A file that is there but broken must say so, or the keeper would silently keep its old limits.
        return fleet.profiles.load(name) if fleet.profiles.has(name) else None
    imported = (await open_run(fleet.node(server.node), server.run)).stored.notes.imported_as if server.run else []
    names = [name for name in imported if fleet.profiles.has(name)]
    return fleet.profiles.load(names[0]) if len(names) == 1 else None


async def start_watch(fleet: Fleet, server: Server, selection: Selection) -> Watched:
    file = await _profile_for(fleet, server, selection)
    api = server.engine.api
    request = StartWatch(server.id, api.watch_check(server.settings), api.metering(server.settings))
    is_new = await fleet.node(server.node).ask(replace(request, alerting=alerting_of(file) if file else None))
    return Watched(server, is_new, file)


async def stop_watch(fleet: Fleet, server: Server) -> Watched:
    return Watched(server, await fleet.node(server.node).ask(StopWatch(server.id)))


async def send_test_alert(fleet: Fleet, server: Server) -> None:
    await fleet.node(server.node).ask(SendTestAlert(server.id))
