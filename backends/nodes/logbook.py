"""The part of a server's log that the console holds."""

from dataclasses import dataclass

from servedeck.backends.engines.base import Engine
from servedeck.backends.protocol.messages import LogPiece

LAUNCH_CHARACTERS = 512 << 10
TAIL_CHARACTERS = 512 << 10
PIECE_OVERHEAD = 200
"""Characters that are added to each piece's size, so that many tiny pieces also reach the limit."""


@dataclass
class Piece:
    """A range of a log. Without `text` it is a gap, which has not been loaded from the node."""

    start: int
    end: int
    text: str | None
    lines: int | None

    @classmethod
    def of(cls, sent: LogPiece) -> "Piece":
        if sent.kind == "text":
            return cls(sent.start, sent.end, sent.text, sent.text.count("\n"))
        return cls(sent.start, sent.end, None, sent.lines)

    @property
    def size(self) -> int:
        return len(self.text or "") + PIECE_OVERHEAD


def _count_within(pieces: list[Piece], characters: int) -> int:
    for count, piece in enumerate(pieces):
        characters -= piece.size
        if characters < 0:
            return max(1, count)
    return len(pieces)


class Logbook:
    """The start of a log and its latest part. The middle is dropped as it grows."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.pieces: list[Piece] = []
        self.edition = 0
        """Changes when anything but the end has changed."""
        self._allowance = LAUNCH_CHARACTERS + 2 * TAIL_CHARACTERS
        self._held = 0

    def clear(self) -> None:
        self.pieces = []
        self._held = 0
        self.edition += 1

    def add(self, sent: LogPiece) -> None:
        if sent.kind in ("reset", "restarted"):
            self.clear()
            return
        self.pieces.append(Piece.of(sent))
        self._held += self.pieces[-1].size
        if self._held > self._allowance:
            self._trim()

    def _trim(self) -> None:
        first = _count_within(self.pieces, LAUNCH_CHARACTERS)
        last = len(self.pieces) - _count_within(self.pieces[::-1], TAIL_CHARACTERS)
        if middle := self.pieces[first:last]:
            counts = [piece.lines for piece in middle if piece.lines is not None]
            lines = sum(counts) if len(counts) == len(middle) else None
            self.pieces[first:last] = [Piece(middle[0].start, middle[-1].end, None, lines)]
            self.edition += 1
        self._held = sum(piece.size for piece in self.pieces)
        self._allowance = self._held + TAIL_CHARACTERS

    def fill(self, gap: Piece, found: list[LogPiece]) -> None:
        """Replaces a gap, or parts of it, with pieces that were fetched from the node."""
        if gap not in self.pieces or not found:
            return
        parts = []
        position = gap.start
        for piece in map(Piece.of, found):
            if piece.start > position:
                parts.append(Piece(position, piece.start, None, None))
            parts.append(piece)
            position = piece.end
        if gap.end > position:
            parts.append(Piece(position, gap.end, None, None))
        smaller_gaps = [part for part in parts if part.text is None]
        if len(smaller_gaps) == 1 and gap.lines is not None:
            smaller_gaps[0].lines = gap.lines - sum(part.lines or 0 for part in parts)
        index = self.pieces.index(gap)
        self.pieces[index : index + 1] = parts
        self.edition += 1

    @property
    def gaps(self) -> list[Piece]:
        return [piece for piece in self.pieces if piece.text is None]
