"""Reading more of a log than the console holds."""

import asyncio
from collections.abc import AsyncIterator

from servedeck.backends.nodes.logbook import Logbook, Piece
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.operations.serving import FindInLog
from servedeck.backends.protocol.operations.watching import DumpStacks, LogSource, ReadLog, SearchLog, Stack
from servedeck.profiles.errors import InputError, ServedeckError, UnreachableError

MOST_SEARCHED_GAPS = 20
FOLLOW_PAUSE_S = 0.2
NO_TIMES = "The lines of that log carry no date and time."


async def load_gap(node: Node, source: LogSource, book: Logbook, gap: Piece) -> None:
    piece = await node.ask(ReadLog(source, gap.start, gap.end, backwards=True))
    if piece.text:
        book.fill(gap, [piece])


async def load_matches(node: Node, source: LogSource, book: Logbook, text: str) -> None:
    """Search the parts that stayed on the node there, and fetch only the lines that match."""
    for gap in book.gaps[-MOST_SEARCHED_GAPS:]:
        book.fill(gap, await node.ask(SearchLog(source, text, gap.start, gap.end)))


async def whole_log(
    node: Node, source: LogSource, follow: bool, start: int = 0, end: int | None = None
) -> AsyncIterator[str]:
    """A log from its start. Following goes on through a lost link, and neither loses nor repeats a line."""
    offset = start
    while end is None or offset < end:
        alive = any(server.id == source.server and server.alive for server in node.state.servers)
        try:
            piece = await node.ask(ReadLog(source, offset, end))
        except UnreachableError:
            if not follow:
                raise
            await node.until(lambda state: not state.stale)
            continue
        except ServedeckError:
            if not (source.server and source.run):
                raise
            source = LogSource(run=source.run)  # a restart has taken its place, and its record has the rest
            continue
        if piece.end != offset:
            offset = piece.end
            yield piece.text
        elif follow and alive:
            await asyncio.sleep(FOLLOW_PAUSE_S)
        else:
            return


async def offset_at(node: Node, source: LogSource, moment: float) -> int:
    offset = await node.ask(FindInLog(source, moment))
    if offset is None:
        raise InputError(NO_TIMES, "Leave out --since and --until.")
    return offset


async def load_moment(node: Node, source: LogSource, book: Logbook, moment: float) -> int:
    """Loads the log around a time. The first row whose `offset` is at least the result is of that time or later."""
    offset = await node.ask(FindInLog(source, moment))
    if offset is None:
        raise ServedeckError(NO_TIMES)
    piece = next((piece for piece in book.pieces if piece.start <= offset < piece.end), None)
    if piece is None:
        return offset
    if piece.text is None:
        before = await node.ask(ReadLog(source, piece.start, offset, backwards=True))
        after = await node.ask(ReadLog(source, offset, piece.end))
        book.fill(piece, [found for found in (before, after) if found.text])
        return offset
    # The text that is held has been masked, so only the node can say how many of its lines lie before an offset.
    earlier = [text async for text in whole_log(node, source, follow=False, start=piece.start, end=offset)]
    return piece.start + sum(text.count("\n") for text in earlier)


async def stacks(node: Node, server: Server) -> list[Stack]:
    """Each rank's Python stack, through py-spy on the node."""
    return await node.ask(DumpStacks(server.id, python=server.argv[0]))
