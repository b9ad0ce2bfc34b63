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
    """By their end-to-end times where there are any, since an engine can count a stream's response seconds late."""
    grown = after - before
    return grown.e2e.samples if grown.e2e and grown.e2e.samples else grown.requests or 0


def traffic_warning(server: Server) -> str:
    """Of requests that are there now, or that ended in the last minute and were no benchmark's."""
    throughput = server.report.throughput
    present = (throughput.running or 0) + (throughput.queued or 0) if throughput else 0
    if present:
        return f"{server.label} has {counted(present, 'request')} at this moment."
    traffic = server.traffic
    if traffic and traffic.requests and not traffic.benchmark and traffic.basis != "since_launch":
        return f"{server.label} has served {counted(traffic.requests, 'request')} in the last minute."
    return ""


async def watch_for_traffic(fleet: Fleet, server: Server) -> str:
    """As `traffic_warning`. Where the last minute is not known, or held a benchmark, it watches for a moment."""
    node = fleet.node(server.node)
    server = await node.look_at(server)
    traffic = server.traffic
    if traffic_warning(server) or (traffic and traffic.basis == "recorded" and not traffic.benchmark):
        return traffic_warning(server)
    before = await read_counts(node, server)
    await asyncio.sleep(WATCH_S)
    after = await read_counts(node, server)
    if before and after and (after - before).decode_tokens:
        return f"{server.label} is answering requests at this moment."
    return traffic_warning(node.state.server(server.id) or server)
