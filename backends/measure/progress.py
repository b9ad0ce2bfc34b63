"""Tells the operator, the node's history and other operators that a server is being measured."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.operations.measuring import MarkBenchmark
from servedeck.backends.protocol.results import Level
from servedeck.profiles.errors import ServedeckError


@dataclass(frozen=True)
class BenchProgress:
    """What a benchmark or a comparison is doing, with the levels that it has finished."""

    text: str
    done: int = 0
    total: int = 0
    levels: tuple[Level, ...] = ()


@contextlib.asynccontextmanager
async def marked_as_benchmark(fleet: Fleet, servers: list[Server]) -> AsyncIterator[None]:
    """Marks the servers as being measured, so that their history does not take the load for users' traffic."""

    async def mark(is_running: bool) -> None:
        for server in servers:
            with contextlib.suppress(ServedeckError):
                await fleet.node(server.node).ask(MarkBenchmark(server.id, is_running))

    await mark(True)
    try:
        with contextlib.ExitStack() as announced:
            for server in servers:
                announced.enter_context(fleet.node(server.node).measuring("a benchmark", server.port))
            yield
    finally:
        await mark(False)
