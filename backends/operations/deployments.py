"""Finds the other servers of a server's deployment, on whichever nodes they are."""

import asyncio

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.states import Role

_STOP_ORDER: dict[Role, int] = {"router": 0, "": 1, "prefill": 1, "decode": 1, "follower": 2}


async def deployment_of(fleet: Fleet, servers: list[Server]) -> list[Server]:
    """These servers with the others of their deployments, in the order of stopping."""
    await fleet.connect_all(_nodes_of(servers))
    return _known_deployment_servers(fleet, servers)


async def reachable_deployment(fleet: Fleet, servers: list[Server]) -> tuple[list[Server], list[str]]:
    """Like `deployment_of`, but it skips the nodes that are out of reach, and returns their names too."""
    names = _nodes_of(servers)
    reached = await asyncio.gather(*map(fleet.connect, names), return_exceptions=True)
    unreached = [name for name, node in zip(names, reached, strict=True) if not isinstance(node, Node)]
    return [server for server in _known_deployment_servers(fleet, servers) if server.node not in unreached], unreached


def _nodes_of(servers: list[Server]) -> list[str]:
    return list(dict.fromkeys(address.node for server in servers for address in server.deployment_addresses))


def _known_deployment_servers(fleet: Fleet, servers: list[Server]) -> list[Server]:
    deployments = {server.record.deployment_id for server in servers} - {""}
    chosen = {server.full_id for server in servers}
    found = [other for other in fleet.servers() if other.full_id in chosen or other.record.deployment_id in deployments]
    unique = {}
    for server in sorted(found, key=lambda server: server.full_id in chosen):
        hello = fleet.node(server.node).hello  # one machine can be open under two names
        unique[hello.hostname, hello.state_dir, server.id, server.pid] = server
    return sorted(unique.values(), key=lambda server: _STOP_ORDER[server.role])
