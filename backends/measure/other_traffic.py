"""Tells whether somebody else is using a server."""

import asyncio
import contextlib

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.counts import Counts
from servedeck.backends.protocol.operations.measuring import ReadCounts
from servedeck.profiles.errors import ServedeckError
from servedeck.profiles.values import counted

WATCH_S = 2
OVERLOAD_WARNING = "This load can overload it, which would slow its users, and they would blur the figures."


async def read_counts(node: Node, server: Server) -> Counts | None:
    with contextlib.suppress(ServedeckError):
        return await node.ask(ReadCounts(node.target_of(server), server.engine.api.metering(server.settings)))
    return None


def requests_between(before: Counts, after: Counts) -> int:
    """Prefers the end-to-end histogram's count, since an engine's request counter can lag by seconds."""
    grown = after - before
    if grown.e2e and grown.e2e.samples:
        return grown.e2e.samples
    return grown.requests or 0


def traffic_warning(server: Server) -> str:
    """A sentence if the server has requests now, or served some in the last minute outside a benchmark."""
    if server.requests_in_flight:
        return f"{server.label} has {counted(server.requests_in_flight, 'request')} at this moment."
    traffic = server.traffic
    if traffic and traffic.requests and not traffic.benchmark and traffic.basis != "since_launch":
        return f"{server.label} has served {counted(traffic.requests, 'request')} in the last minute."
    return ""


async def watch_for_traffic(fleet: Fleet, server: Server) -> str:
    """Like `traffic_warning`, but it watches for a moment if the last minute is unknown or had a benchmark."""
    node = fleet.node(server.node)
    server = await node.with_current_load(server)
    traffic = server.traffic
    if traffic_warning(server) or (traffic and traffic.basis == "recorded" and not traffic.benchmark):
        return traffic_warning(server)
    before = await read_counts(node, server)
    await asyncio.sleep(WATCH_S)
    after = await read_counts(node, server)
    if before and after and (after - before).decode_tokens:
        return f"{server.label} is answering requests at this moment."
    return traffic_warning(node.state.server(server.id) or server)
