"""A node's state for a command that looks only once."""

import contextlib
from collections.abc import Callable

from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.protocol.limits import STALL_S
from servedeck.profiles.errors import UnreachableError

PATIENCE_S = 4
STALL_PATIENCE_S = STALL_S + 10


def _is_fully_known(node: Node, server: Server) -> bool:
    watch = node.watches[server.id]
    growth = server.reading.log_growth
    if growth and growth.bytes_s is None:
        return False
    if server.state != "ready":
        return server.settled and not (watch.is_being_asked and server.state in ("unknown", "starting"))
    throughput = server.report.throughput
    awaits_rate = throughput is not None and throughput.total_tok_s is None and server.health != "stalled"
    return watch.has_read_settings and server.serving is not None and not awaits_rate


def _may_be_stalled(server: Server) -> bool:
    """A keeper has timed it already. Without one, only waiting can tell."""
    return server.health_is_in_doubt and not (server.serving and server.serving.has_keeper)


async def look_once(node: Node, say: Callable[[str], None] = lambda text: None) -> NodeState:
    """Waits a little for first answers and rates. A node that is out of reach says so in its state."""
    with contextlib.suppress(UnreachableError, TimeoutError):
        await node.connected()
        with contextlib.suppress(TimeoutError):
            await node.until(
                lambda state: all(_is_fully_known(node, one) and not _may_be_stalled(one) for one in state.servers),
                PATIENCE_S,
            )
        for server in filter(_may_be_stalled, node.state.servers):
            say(f"{server.label} is not getting on. Watching it for up to {STALL_S} s, to tell whether it is stalled.")
        await node.until(lambda state: not any(map(_may_be_stalled, state.servers)), STALL_PATIENCE_S)
    return node.state


async def look_for_trouble(node: Node, say: Callable[[str], None]) -> NodeState:
    """A server that is slow to give its first answer may only be busy, so it gets as long as a stall takes."""
    state = await look_once(node, say)
    if state.error or not any(server.owes_an_answer for server in state.servers):
        return state
    with contextlib.suppress(UnreachableError, TimeoutError):
        await node.until(lambda state: not any(server.owes_an_answer for server in state.servers), STALL_S)
        return await look_once(node, say)
    return node.state
