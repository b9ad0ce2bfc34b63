"""A node's state for a command that looks only once."""

import contextlib

from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.profiles.errors import UnreachableError

PATIENCE_S = 4


def _is_fully_known(node: Node, server: Server) -> bool:
    watch = node.watches[server.id]
    growth = server.reading.log_growth
    if growth and growth.bytes_s is None:
        return False
    if server.state != "ready":
        return server.settled and not (watch.is_being_asked and server.state in ("unknown", "starting"))
    awaits_poll = watch.has_counters and not watch.meter.polls
    awaits_rate = server.report.traffic is not None and server.report.traffic.total_tok_s is None
    return watch.has_read_settings and not (awaits_poll or awaits_rate)


async def look_once(node: Node) -> NodeState:
    """Waits a little for first answers and rates. A node that is out of reach says so in its state."""
    with contextlib.suppress(UnreachableError, TimeoutError):
        await node.connected()
        await node.until(lambda state: all(_is_fully_known(node, server) for server in state.servers), PATIENCE_S)
    return node.state
