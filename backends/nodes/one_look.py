"""A node's state for a command that reads it only once, such as `status`."""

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
        return server.settled and not (watch.awaits_first_answer and server.state in ("unknown", "starting"))
    throughput = server.report.throughput
    awaits_rate = throughput is not None and throughput.total_tok_s is None and server.health != "stalled"
    return watch.has_read_settings and server.serving is not None and not awaits_rate


def _may_be_stalled(server: Server) -> bool:
    """Whether only waiting can tell. If the server has a keeper, that has already judged it."""
    return server.health_is_in_doubt and not (server.serving and server.serving.has_keeper)


async def look_once(node: Node, say: Callable[[str], None] = lambda text: None) -> NodeState:
    """Waits a little for first answers and rates. For a node that is out of reach, the state has the error."""
    with contextlib.suppress(UnreachableError, TimeoutError):
        await node.connected()
        with contextlib.suppress(TimeoutError):
            await node.until(
                lambda state: all(_is_fully_known(node, one) and not _may_be_stalled(one) for one in state.servers),
                PATIENCE_S,
            )
        for server in filter(_may_be_stalled, node.state.servers):
            say(f"{server.label} is making no progress. Watching it for up to {STALL_S} s to see if it has stalled.")
        await node.until(lambda state: not any(map(_may_be_stalled, state.servers)), STALL_PATIENCE_S)
    return node.state


async def look_for_trouble(node: Node, say: Callable[[str], None]) -> NodeState:
    """Like `look_once`, but a server that has not answered yet may only be busy, so it gets STALL_S more."""
    state = await look_once(node, say)
    if state.error or not any(server.owes_an_answer for server in state.servers):
        return state
    with contextlib.suppress(UnreachableError, TimeoutError):
        await node.until(lambda state: not any(server.owes_an_answer for server in state.servers), STALL_S)
        return await look_once(node, say)
    return node.state
