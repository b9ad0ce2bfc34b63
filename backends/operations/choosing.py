"""Which server an operator means, in the console and on the command line."""

import asyncio
import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.launchers import LauncherSettings
from servedeck.profiles.errors import InputError, RefusedError, ServedeckError

if TYPE_CHECKING:
    from servedeck.profiles.launcher import Launcher
    from servedeck.profiles.model import Profile

FIRST_ANSWER_S = 30


@dataclass(frozen=True)
class Selection:
    """`[NODE] [--port P | --profile NAME]`."""

    node: str | None = None
    port: int | None = None
    profile: str | None = None

    @property
    def names_a_server(self) -> bool:
        return bool(self.port or self.profile)


def choose_server(servers: Iterable[Server]) -> Server | None:
    """Prefers a running server, then a failed one, then a stopped one. Of one server's runs, it takes the newest."""

    def preference(server: Server) -> tuple[object, ...]:
        return (
            not server.alive,
            not server.present,
            not (server.present or server.awaits_dismissal),
            server.record.role == "router",
            server.port if server.alive else 0,
            -(server.run or 0),
        )

    return min(servers, key=preference, default=None)


async def one_node(fleet: Fleet, name: str | None) -> Node:
    names = fleet.expand([name or "local"])
    if len(names) != 1:
        raise InputError(f"{name} is a group; this command takes one node.", f"Choose from {', '.join(names)}.")
    return await fleet.connect(names[0])


def is_of_profile(server: Server, name: str, saved: "Profile | None") -> bool:
    if server.name:
        return server.name == name
    if saved and saved.launcher and server.record.launcher:
        return _names_the_same(saved.launcher, server.record.launcher) and (
            not saved.launcher.container or server.status.inner_port == saved.flags.get("port")
        )
    # A supervised server that was found has no record of its profile, so the profile's port stands for it.
    return saved is not None and bool(saved.stop_command) and server.port == saved.flags.get("port")


def stands_in_for(server: Server, saved: "Profile | None") -> bool:
    """Whether a found server serves the profile's model on its port, as one does that the profile was imported from.

    That is enough to look at it by the profile's name, and not enough to stop it.
    """
    engine = server.engine
    if saved is None or server.name or not server.alive or saved.engine != engine.name:
        return False
    from servedeck.backends.operations.server_specs import port_of

    model = engine.flags.models(engine.flags.settings(saved.flags)).get("model")
    is_same_model = model is not None and model == engine.flags.models(engine.settings_of(server.argv)).get("model")
    return is_same_model and server.port == port_of(saved)


def servers_of_profile(servers: Sequence[Server], name: str, saved: "Profile | None") -> list[Server]:
    """Its own servers or, while none of those runs, a found one that stands in for them."""
    own = [server for server in servers if is_of_profile(server, name, saved)]
    if any(server.present for server in own):
        return own
    return [server for server in servers if stands_in_for(server, saved)] or own


def _names_the_same(saved: "Launcher", found: LauncherSettings) -> bool:
    unit = saved.unit.removesuffix(".service") == found.unit.removesuffix(".service") and saved.scope == found.scope
    service = saved.service == found.service and (saved.project == found.project or saved.files == found.files)
    return unit and service and (saved.name, saved.container) == (found.name, found.container)


async def _candidates(fleet: Fleet, selection: Selection) -> list[Server]:
    if selection.port and selection.profile:
        raise InputError("Give --port or --profile, not both.")
    file = fleet.profiles.find(selection.profile) if selection.profile else None
    name = file.name if file else selection.profile
    if file and selection.node is None:
        from servedeck.backends.operations.server_specs import nodes_of

        nodes = await fleet.connect_all(nodes_of(file.profile))
    else:
        nodes = [await one_node(fleet, selection.node)]
    if selection.names_a_server:
        await asyncio.gather(*(node.recall(name, selection.port) for node in nodes))
    servers = [server for node in nodes for server in node.state.servers if selection.port in (None, server.port)]
    if name is None:
        return servers
    return servers_of_profile(servers, name, file.profile if file else None)


async def selected_servers(fleet: Fleet, selection: Selection) -> list[Server]:
    """The servers of the launch that the selection means, or none. During a restart it is the new launch."""
    candidates = await _candidates(fleet, selection)
    present = [server for server in candidates if server.present]
    staying = [server for server in present if server.stop is None or server.stop.failed]
    if present:
        require_one_launch(staying or present)
        return staying or present
    ended = choose_server(candidates)
    return [ended] if ended else []


def _first_node(fleet: Fleet, selection: Selection) -> str:
    from servedeck.backends.operations.server_specs import nodes_of

    file = fleet.profiles.find(selection.profile) if selection.profile else None
    return selection.node or (nodes_of(file.profile)[0] if file else "local")


async def selected_server(fleet: Fleet, selection: Selection) -> Server:
    server = choose_server(await selected_servers(fleet, selection))
    if server:
        return server
    node = _first_node(fleet, selection)
    missing = f"{node} has no server"
    if selection.port:
        missing += f" on port {selection.port}"
    if selection.profile:
        missing += f" of profile {selection.profile}"
    raise ServedeckError(f"{missing}.", f"`servedeck status {node}` shows what runs.")


async def server_once_known(fleet: Fleet, selection: Selection) -> Server:
    """The selected server, after waiting for the first answer of one that has only just been discovered."""
    chosen = await selected_server(fleet, selection)
    node = fleet.node(chosen.node)
    watch = node.watches[chosen.id]
    with contextlib.suppress(TimeoutError):
        await node.until(lambda _: not (watch.awaits_first_answer and watch.reading.alive), FIRST_ANSWER_S)
    return await node.with_current_load(node.state.server(chosen.id) or chosen)


def require_one_launch(servers: list[Server]) -> None:
    if len({server.launch_id for server in servers}) > 1:
        labels = "; ".join(f"{server.label}, {server.state}" for server in servers)
        have_one_port = len({server.address for server in servers}) == 1
        advice = "Choose with --profile, or in the console." if have_one_port else "Choose with --port or --profile."
        raise InputError(f"Several servers are there: {labels}.", advice)


def _failures_beside(fleet: Fleet, servers: list[Server]) -> list[Server]:
    """The other servers that `status` lists on their nodes, as failed."""
    nodes = {server.node for server in servers if server.present}
    own = {server.full_id for server in servers}
    return [
        other
        for other in fleet.servers()
        if other.node in nodes and other.awaits_dismissal and other.full_id not in own
    ]


def _require_own(fleet: Fleet, server: Server, selection: Selection) -> None:
    """A profile's name does not stop a server that only stands in for it."""
    file = fleet.profiles.find(selection.profile) if selection.profile else None
    if file and not is_of_profile(server, file.name, file.profile):
        raise RefusedError(
            f"{server.label} is on the port of {file.name}, but was not launched from it. Nothing was changed.",
            f"If you mean that server, give `{server.node} --port {server.port}` in place of --profile.",
        )


async def servers_to_stop(fleet: Fleet, selection: Selection) -> list[Server]:
    """Refuses to guess if a failed server is listed beside a running one, since either may be meant."""
    servers = await selected_servers(fleet, selection)
    if not selection.names_a_server:
        require_one_launch([*servers, *_failures_beside(fleet, servers)])
    for server in servers:
        _require_own(fleet, server, selection)
    return servers


async def server_to_wait_for(fleet: Fleet, selection: Selection) -> Server:
    """Refuses to guess if a later launch has failed beside the running one, since either may be meant."""
    server = await selected_server(fleet, selection)
    if not selection.names_a_server:
        later = [other for other in _failures_beside(fleet, [server]) if (other.run or 0) > (server.run or 0)]
        require_one_launch([server, *later])
    return server
