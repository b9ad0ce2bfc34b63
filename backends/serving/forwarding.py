"""Forwards a server's port to this machine's loopback. It uses the agent's link, so any transport will do."""

import asyncio
import base64
import contextlib
import errno
from collections.abc import AsyncIterator, Callable

from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.operations.serving import CloseTunnel, OpenTunnel, ReadTunnel, WriteTunnel
from servedeck.profiles.errors import InputError, RefusedError, ServedeckError

PIECE_BYTES = 256 << 10


class _Forwarder:
    """Carries connections. Each piece is acknowledged before the next is read, so a slow end builds no backlog."""

    def __init__(self, node: Node, server: Server, on_trouble: Callable[[str], None]) -> None:
        self.node = node
        self.chosen = server
        self.on_trouble = on_trouble
        self.connections: set[asyncio.Task[None]] = set()

    def _present_server(self) -> Server:
        """The chosen server's current run, also after a restart. Never another profile's server on that port."""
        for server in self.node.state.servers:
            is_same = server.name == self.chosen.name or not self.chosen.name
            if server.alive and server.port == self.chosen.port and is_same:
                return server
        raise ServedeckError(f"{self.chosen.name or 'The server'} is not running on {self.node.name}.")

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._carry(reader, writer))
        self.connections.add(task)
        task.add_done_callback(self.connections.discard)

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            try:
                tunnel = await self.node.ask(OpenTunnel(self._present_server().id))
            except ServedeckError as error:
                self.on_trouble(f"A connection was turned away. {error.problem}")
                return
            sending = asyncio.create_task(self._send(reader, tunnel))
            try:
                await self._receive(tunnel, writer)
            finally:
                sending.cancel()
                self.node.spawn(self._close(tunnel))

    async def _send(self, reader: asyncio.StreamReader, tunnel: int) -> None:
        with contextlib.suppress(ServedeckError):
            with contextlib.suppress(OSError):
                while data := await reader.read(PIECE_BYTES):
                    await self.node.ask(WriteTunnel(tunnel, base64.b64encode(data).decode()))
            await self.node.ask(WriteTunnel(tunnel, ""))  # so the server sees that its client has gone

    async def _receive(self, tunnel: int, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(ServedeckError, OSError):
            while encoded := await self.node.ask(ReadTunnel(tunnel)):
                writer.write(base64.b64decode(encoded))
                await writer.drain()

    async def _close(self, tunnel: int) -> None:
        with contextlib.suppress(ServedeckError):
            await self.node.ask(CloseTunnel(tunnel))


async def _listen(forwarder: _Forwarder, local_port: int | None) -> asyncio.Server:
    try:
        return await asyncio.start_server(forwarder.accept, "127.0.0.1", local_port or forwarder.chosen.port)
    except OSError as error:
        if local_port is None:
            return await asyncio.start_server(forwarder.accept, "127.0.0.1", 0)
        reason = "is in use" if error.errno == errno.EADDRINUSE else "cannot be opened"
        raise InputError(f"Port {local_port} of this machine {reason}.", "Name another, or none.") from None


@contextlib.asynccontextmanager
async def forwarded(
    node: Node, server: Server, local_port: int | None, on_trouble: Callable[[str], None]
) -> AsyncIterator[int]:
    """Yields the local port: by default the server's own number, or any free one. It survives a lost link."""
    if node.spec.url:
        raise RefusedError(f"{node.name} is a URL, so there is nothing to forward.", "Use the URL itself.")
    node.require_writable()
    forwarder = _Forwarder(node, server, on_trouble)
    listener = await _listen(forwarder, local_port)
    try:
        yield listener.sockets[0].getsockname()[1]
    finally:
        listener.close()
        for task in forwarder.connections:
            task.cancel()
        await asyncio.gather(*forwarder.connections, return_exceptions=True)
