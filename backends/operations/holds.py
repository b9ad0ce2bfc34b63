"""Holds a server against other operators' changes, and releases it."""

import contextlib

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.deployments import deployment_of, reachable_deployment
from servedeck.backends.operations.orders import require_shell
from servedeck.backends.protocol.operations.sharing import HoldServers, ReleaseHold
from servedeck.backends.protocol.sharing import LONGEST_HOLD_S, LONGEST_REASON, Hold
from servedeck.profiles.errors import InputError, RefusedError, ServedeckError, UnreachableError

DEFAULT_HOLD_S = 4 * 3600


def _ports_by_node(servers: list[Server]) -> dict[str, list[int]]:
    ports: dict[str, list[int]] = {}
    for server in servers:
        ports.setdefault(server.node, []).append(server.port)
    return ports


def _name_of(server: Server) -> str:
    return server.name or f"{server.engine.title} on port {server.port}"


def _check_request(reason: str, seconds: float) -> None:
    if not reason:
        raise InputError("A hold needs a reason.", "Others read it when their change is refused.")
    if len(reason) > LONGEST_REASON:
        raise InputError(f"The reason is longer than {LONGEST_REASON} characters.")
    if not 1 <= seconds <= LONGEST_HOLD_S:
        raise InputError("A hold lasts from 1s to 7d.", "Hold the server again to extend it.")


async def hold_server(fleet: Fleet, server: Server, reason: str, seconds: float) -> Hold:
    """Holds every server of its deployment, or none. Holding again replaces one's own reason and time."""
    reason = " ".join(reason.split())
    _check_request(reason, seconds)
    require_shell(fleet.node(server.node))
    running = [one for one in await deployment_of(fleet, [server]) if one.alive]
    if not running:
        raise RefusedError(f"{server.label} is not running, so there is nothing to hold.")
    already_held = {one.node for one in running if one.hold}
    holds: dict[str, Hold] = {}
    ports = _ports_by_node(running)
    try:
        for node in ports:
            holds[node] = await fleet.node(node).ask(HoldServers(ports[node], _name_of(server), reason, seconds))
    except ServedeckError:
        for node in holds.keys() - already_held:
            with contextlib.suppress(ServedeckError):
                await fleet.node(node).ask(ReleaseHold(ports[node], _name_of(server), fleet.user))
        raise
    return holds.get(server.node) or next(iter(holds.values()))


async def release_hold(fleet: Fleet, server: Server) -> Hold:
    """Releases the hold that `server` shows, on its whole deployment. A hold that somebody has taken since stays."""
    require_shell(fleet.node(server.node))
    servers, unreached = await reachable_deployment(fleet, [server])
    hold = next((one.hold for one in (server, *servers) if one.hold), None)
    if hold is None:
        raise InputError(f"{server.label} is not held.")
    released = [
        await fleet.node(node).ask(ReleaseHold(ports, _name_of(server), hold.user))
        for node, ports in _ports_by_node(servers).items()
    ]
    if unreached:
        raise UnreachableError(
            f"The hold stays on {', '.join(unreached)}, which is out of reach.", "Release it once the node is back."
        )
    if not any(released):
        raise InputError(f"{server.label} is no longer held by {hold.user}.")
    return hold
