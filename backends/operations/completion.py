"""Completes a path on a node."""

import asyncio

from servedeck.backends.nodes.node import Node
from servedeck.backends.protocol.operations.watching import CompletePath
from servedeck.profiles.errors import ServedeckError

DEADLINE_S = 3
"""A network file system can hang."""


async def complete_path(node: Node, typed: str) -> list[str]:
    """The paths that begin with `typed`, in order. A folder ends in "/", and a relative path starts at home."""
    try:
        async with asyncio.timeout(DEADLINE_S):
            return await node.ask(CompletePath(typed))
    except (ServedeckError, TimeoutError):
        return []
