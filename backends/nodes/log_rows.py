"""Turns a logbook's text into rows for the screen, with the lines that several ranks repeat folded into one."""

import re
from dataclasses import dataclass, field
from typing import Literal

from servedeck.backends.engines.reading.lines import Lines
from servedeck.backends.engines.reading.progress_bars import FRAME
from servedeck.backends.engines.reading.responses import GENERATION_ROUTE
from servedeck.backends.nodes.logbook import Logbook, Piece

FOLD_WINDOW = 48


MOST_WARNINGS = 20


_ERROR = re.compile(r"Traceback|\w(Error|Exception)\b|ERROR|[Ww]atchdog timeout|: error|\bfailed\b|Killed")


_WARNING = re.compile(r"\bWARN(ING)?\b|\w*Warning\b|\bwarning:|^\S* ?W |Retract requests|\bpreempted\b")


_NUMBERS = re.compile(r"\d+")


_FAILED_REQUEST = re.compile(r'"(\w+) ([^\s?]+)\S* HTTP/[\d.]+" ([45]\d\d)')


RowKind = Literal["text", "error", "warning", "progress", "rate", "noise", "gap"]


@dataclass
class Row:
    """One line on the screen, with the ranks that said it."""

    text: str
    kind: RowKind = "text"
    line: int | None = None
    clock: str = ""
    ranks: list[str] = field(default_factory=list)
    gap: Piece | None = None
    offset: int = 0
    """Its place in the file, for ordering: its piece's start, plus the lines before it in that piece.

    Masking changes how long a line is, so its own byte offset is not known.
    """


class Rows:
    """A logbook's rows. They are worked out on demand, and only for the text that is new."""

    def __init__(self, book: Logbook, fold: bool = True, everything: bool = False) -> None:
        self.book = book
        self.fold = fold
        self.everything = everything
        self._edition = -1

    def _restart(self) -> None:
        self._rows: list[Row] = []
        self._lines = Lines()
        self._taken = 0
        self._edition = self.book.edition
        self._number: int | None = 0
        self._foldable: dict[str, Row] = {}
        self._continuations: set[str] = set()
        self._repeating = False
        self._live: Row | None = None
        self._warnings: dict[str, Row] = {}
        """The latest of each wording."""
        self._offset = 0
        """Of the line that is being read."""

    def current(self) -> list[Row]:
        if self._edition != self.book.edition:
            self._restart()
        fresh = self.book.pieces[self._taken :]
        self._taken = len(self.book.pieces)
        if fresh and self._live:
            self._rows.pop()
            self._live = None
        for piece in fresh:
            if not self._lines.pending:
                self._offset = piece.start
            for count, line in enumerate(self._lines.feed(piece.text or ""), start=1):
                self._number = None if self._number is None else self._number + 1
                self._add(line)
                self._offset = piece.start + count
            if piece.text is None:
                self._number = None if self._number is None or piece.lines is None else self._number + piece.lines
                size = f"{(piece.end - piece.start) / 1e6:,.1f} MB"
                self._rows.append(Row(f"{size} not loaded", "gap", gap=piece, offset=piece.start))
        if fresh and (tail := Lines().segments(self._lines.pending[-2000:])):
            self._live = Row(tail[-1], "progress", offset=self._offset)
            self._rows.append(self._live)
        return self._rows

    def warnings(self) -> tuple[Row, ...]:
        """The latest warnings and errors since the line that says that the server is ready."""
        self.current()
        return tuple(self._warnings.values())

    def _add(self, line: str) -> None:
        reader = self.book.engine.reader
        if any(mark in line for mark in self.book.engine.log.landmarks.get("serving", ())):
            self._warnings.clear()
        rate = reader.is_rate_line(line)
        noise = any(mark in line for mark in reader.noise_marks) and not _is_failed_request(line)
        if (rate or noise) and not self.everything:
            return
        for segment in self._lines.segments(line):
            for record in reader.entries(segment):
                text = record.text.rstrip()
                ranks = [record.rank] if record.rank else []
                if text:
                    kind = _kind(text, rate, noise)
                    if kind == "text" and self._is_warning(segment):
                        kind = "warning"
                    self._append(Row(text, kind, self._number, record.clock, ranks, offset=self._offset))

    def _is_warning(self, segment: str) -> bool:
        """Takes the raw segment, since the log level is in the header, which a row's text no longer has."""
        routine = self.book.engine.log.routine_warnings
        return bool(_WARNING.search(segment, 0, 300)) and not any(mark in segment for mark in routine)

    def _append(self, row: Row) -> None:
        if self._rows and _is_next_frame(self._rows[-1], row):
            self._rows[-1] = row
        elif not (self.fold and self._folds(row)):
            self._rows.append(row)
            if row.kind in ("warning", "error"):
                self._note_warning(row)

    def _note_warning(self, row: Row) -> None:
        wording = _NUMBERS.sub("0", row.text[:300])
        self._warnings.pop(wording, None)
        self._warnings[wording] = row
        if len(self._warnings) > MOST_WARNINGS:
            del self._warnings[next(iter(self._warnings))]

    def _folds(self, row: Row) -> bool:
        """Whether the row repeats another rank's, and is folded into it. A traceback's later lines follow its first."""
        shape = _NUMBERS.sub("0", row.text[:300])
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


def _is_next_frame(last: Row, row: Row) -> bool:
    return last.kind == row.kind == "progress" and (last.line == row.line or last.text[:12] == row.text[:12])


def _is_failed_request(line: str) -> bool:
    """Whether an access line shows a real failure.

    A poll that is turned away, as during the warm-up, does not count.
    """
    failed = _FAILED_REQUEST.search(line)
    if failed is None:
        return False
    method, route, status = failed.groups()
    is_generation = method == "POST" and GENERATION_ROUTE.search(route) is not None
    return is_generation or (status.startswith("5") and status not in ("501", "503"))


def _kind(text: str, is_rate: bool, is_noise: bool) -> RowKind:
    if is_rate:
        return "rate"
    if is_noise:
        return "noise"
    if "%" in text and FRAME.search(text):
        return "progress"
    is_error = len(text) < 3000 and (_ERROR.search(text) or _is_failed_request(text))
    return "error" if is_error and "Ignore import" not in text else "text"
