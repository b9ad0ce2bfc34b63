"""The part of a log that the console holds, and its rows with ranks folded."""

import re
from dataclasses import dataclass, field
from typing import Any

from servedeck.backends.engines.reading.lines import Lines
from servedeck.backends.engines.reading.reader import FRAME, LogReader

LAUNCH_CHARACTERS = 512 << 10
TAIL_CHARACTERS = 512 << 10
FOLD_WINDOW = 48
_ERROR = re.compile(r"Traceback|\w(Error|Exception)\b|ERROR|[Ww]atchdog timeout|: error|\bfailed\b|Killed")
_FIGURES = re.compile(r"\d+")


@dataclass
class Piece:
    """Text of a log, or with none, a range of it that stayed on the node."""

    start: int
    end: int
    text: str | None
    lines: int | None


@dataclass
class Row:
    text: str
    kind: str = "text"
    """`text`, `error`, `progress`, `rate`, `noise` or `gap`."""
    line: int | None = None
    clock: str = ""
    ranks: list[str] = field(default_factory=list)
    gap: Piece | None = None


class Logbook:
    def __init__(self, reader: type[LogReader]) -> None:
        self.reader = reader
        self.pieces: list[Piece] = []
        self.edition = 0
        """Changes when anything but the end has changed."""
        self._allowance = LAUNCH_CHARACTERS + 2 * TAIL_CHARACTERS
        self._held = 0

    def clear(self) -> None:
        self.pieces, self._held, self.edition = [], 0, self.edition + 1

    def add(self, piece: dict[str, Any]) -> None:
        self.pieces.append(_piece(piece))
        self._held += len(piece.get("text", "")) + 200
        if self._held > self._allowance:
            self._trim()

    def _trim(self) -> None:
        def within(pieces: list[Piece], budget: int) -> int:
            for count, piece in enumerate(pieces):
                budget -= len(piece.text or "") + 200
                if budget < 0:
                    return max(1, count)
            return len(pieces)

        first, last = (
            within(self.pieces, LAUNCH_CHARACTERS),
            len(self.pieces) - within(self.pieces[::-1], TAIL_CHARACTERS),
        )
        if middle := self.pieces[first:last]:
            counts = [piece.lines for piece in middle if piece.lines is not None]
            lines = sum(counts) if len(counts) == len(middle) else None
            self.pieces[first:last] = [Piece(middle[0].start, middle[-1].end, None, lines)]
            self.edition += 1
        self._held = sum(len(piece.text or "") + 200 for piece in self.pieces)
        self._allowance = self._held + TAIL_CHARACTERS

    def fill(self, gap: Piece, found: list[dict[str, Any]]) -> None:
        """Put pieces that were fetched from the node in their place."""
        if gap not in self.pieces or not found:
            return
        parts, position = [], gap.start
        for piece in map(_piece, found):
            parts += [Piece(position, piece.start, None, None)] * (piece.start > position) + [piece]
            position = piece.end
        parts += [Piece(position, gap.end, None, None)] * (gap.end > position)
        unknown = [part for part in parts if part.text is None]
        if len(unknown) == 1 and gap.lines is not None:
            unknown[0].lines = gap.lines - sum(part.lines or 0 for part in parts)
        at = self.pieces.index(gap)
        self.pieces[at : at + 1] = parts
        self.edition += 1

    @property
    def gaps(self) -> list[Piece]:
        return [piece for piece in self.pieces if piece.text is None]


def _piece(sent: dict[str, Any]) -> Piece:
    text = sent.get("text")
    return Piece(sent["start"], sent["end"], text, sent.get("lines") if text is None else text.count("\n"))


class Rows:
    """A logbook's rows, worked out only when they are looked at and only for what is new."""

    def __init__(self, book: Logbook, fold: bool = True, everything: bool = False) -> None:
        self.book, self.fold, self.everything = book, fold, everything
        self._edition = -1

    def _restart(self) -> None:
        self._rows: list[Row] = []
        self._lines = Lines()
        self._taken, self._edition = 0, self.book.edition
        self._number: int | None = 0
        self._foldable: dict[str, Row] = {}
        self._continuations: set[str] = set()
        self._repeating = False
        self._live: Row | None = None

    def current(self) -> list[Row]:
        if self._edition != self.book.edition:
            self._restart()
        fresh, self._taken = self.book.pieces[self._taken :], len(self.book.pieces)
        if fresh and self._live:
            self._rows.pop()
            self._live = None
        for piece in fresh:
            for line in self._lines.feed(piece.text or ""):
                self._number = None if self._number is None else self._number + 1
                self._add(line)
            if piece.text is None:
                self._number = None if self._number is None or piece.lines is None else self._number + piece.lines
                self._rows.append(Row(f"{(piece.end - piece.start) / 1e6:,.1f} MB not loaded", "gap", gap=piece))
        if fresh and (tail := Lines().segments(self._lines.pending[-2000:])):
            self._live = Row(tail[-1], "progress")
            self._rows.append(self._live)
        return self._rows

    def _add(self, line: str) -> None:
        reader = self.book.reader
        rate = all(mark in line for mark in reader.rate_marks)
        noise = any(mark in line for mark in reader.noise_marks) and not re.search(r'" 5\d\d (?!Service)', line)
        if (rate or noise) and not self.everything:
            return
        for segment in self._lines.segments(line):
            for record in reader.records(segment):
                text = record.text.rstrip()
                kind = "rate" if rate else "noise" if noise else _kind(text)
                if text:
                    self._place(Row(text, kind, self._number, record.clock, [record.rank] if record.rank else []))

    def _place(self, row: Row) -> None:
        last = self._rows[-1] if self._rows else None
        if (
            row.kind == "progress"
            and last
            and last.kind == "progress"
            and (last.line == row.line or last.text[:12] == row.text[:12])
        ):
            self._rows[-1] = row
            return
        if not (self.fold and self._folds(row)):
            self._rows.append(row)

    def _folds(self, row: Row) -> bool:
        """Whether another rank has said the same. A traceback's later lines carry no rank and go with its first."""
        shape = _FIGURES.sub("0", row.text[:300])
        if not row.ranks:
            repeated = self._repeating and not row.clock and shape in self._continuations
            if len(self._continuations) < 2000:
                self._continuations.add(shape)
            return repeated
        twin = self._foldable.get(shape)
        self._repeating = twin is not None and row.ranks[0] not in twin.ranks and row.kind != "rate"
        if twin and self._repeating:
            twin.ranks.append(row.ranks[0])
        else:
            self._foldable[shape] = row
            if len(self._foldable) > FOLD_WINDOW:
                del self._foldable[next(iter(self._foldable))]
        return self._repeating


def _kind(text: str) -> str:
    if "%" in text and FRAME.search(text):
        return "progress"
    return "error" if len(text) < 3000 and _ERROR.search(text) and "Ignore import" not in text else "text"
