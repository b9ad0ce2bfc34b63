"""The ports that this console forwards to its machine's loopback."""

import contextlib
from collections.abc import Callable

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Address, Server


class Forwards:
    def __init__(self, fleet: Fleet, on_trouble: Callable[[str], None]) -> None:
        self._fleet = fleet
        self._on_trouble = on_trouble
        self._open: dict[Address, tuple[int, contextlib.AsyncExitStack]] = {}

    def port_of(self, server: Server) -> int | None:
        return self._open[server.address][0] if server.address in self._open else None

    async def toggle(self, server: Server) -> None:
        from servedeck.backends.serving.forwarding import forwarded

        if server.address in self._open:
            _, stack = self._open.pop(server.address)
            await stack.aclose()
            return
        stack = contextlib.AsyncExitStack()
        port = await stack.enter_async_context(forwarded(self._fleet.node(server.node), server, None, self._on_trouble))
        self._open[server.address] = (port, stack)

    async def close(self) -> None:
        for _, stack in self._open.values():
            await stack.aclose()
        self._open = {}
