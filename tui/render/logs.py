"""Log rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

from servedeck.backends.nodes.log_rows import Row
from servedeck.tui.render.text import Line, dim, line

LONGEST_TEXT = 600
NO_LOG_FILE = "This server writes no log file. It gets one when servedeck restarts it."
_STYLES = {"error": "bad", "warning": "warn", "progress": "accent", "rate": "dim", "noise": "dim"}


def _head(row: Row, source: str, numbered: bool) -> str:
    number = f" {row.line or '':>5}" if numbered else ""
    time = row.clock[-8:] if ":" in row.clock else row.clock
    ranks = f"×{len(row.ranks)}" if len(row.ranks) > 1 else "".join(row.ranks)[-12:]
    return f"{number} {time:<8} {source}{ranks:<3} "


def log_line(row: Row, source: str = "", search: str = "", shift: int = 0, numbered: bool = False) -> Line:
    if row.kind == "gap":
        return line((f" ··· {row.text}. Press enter to load more, or / to search it on the node ···", "warn"))
    head = dim(_head(row, source, numbered))
    text = row.text[shift : shift + LONGEST_TEXT]
    style = _STYLES.get(row.kind, "")
    start = text.lower().find(search.lower()) if search else -1
    if start < 0:
        return line(head, (text, style))
    end = start + len(search)
    return line(head, (text[:start], style), (text[start:end], "warn+badge"), (text[end:], style))


@dataclass(frozen=True)
class LogLines(Sequence[Line]):
    """A log's rows as lines, each made only when it is looked at."""

    rows: list[Row]
    sources: list[str]
    """The name of each row's server. Empty where there is only one."""
    search: str
    shift: int

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Line: ...

    @overload
    def __getitem__(self, index: slice) -> list[Line]: ...

    def __getitem__(self, index: int | slice) -> Line | list[Line]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        source = self.sources[index] if self.sources else ""
        return log_line(self.rows[index], source, self.search, self.shift, numbered=True)


def merge_by_time(books: dict[str, list[Row]], count: int) -> list[tuple[str, Row]]:
    """The last rows of several servers' logs in order of time. A row with no time keeps that of the one before it."""
    if len(books) < 2:
        return [("", row) for rows in books.values() for row in rows[-count:]]
    width = max(map(len, books)) + 1
    timed = []
    for source, rows in books.items():
        moment = ""
        for row in rows[-count:]:
            moment = row.clock or moment
            timed.append((moment, source.ljust(width), row))
    timed.sort(key=lambda entry: entry[0])
    return [(source, row) for _, source, row in timed[-count:]]
