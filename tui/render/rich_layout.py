"""Tables and wrapped text as rich lays them out, turned back into pairs of text and style name.

Rich is given `Text` and segments, never a `str`, which it would read as markup. The results are cached, since a pane
is drawn several times a second and mostly stays the same.
"""

import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions
from rich.measure import Measurement
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

Span = tuple[str, str]
"""Text, and the name of its style."""

NARROWEST_COLUMN = 4
_CONSOLE = Console(file=io.StringIO(), width=80, height=24, color_system=None, legacy_windows=False)


@dataclass(frozen=True)
class Column:
    """A table's column, one line for each cell. Rich renders this far faster than as many separate cells."""

    cells: tuple[Span, ...]
    right_aligned: bool
    shrinks: bool

    @functools.cached_property
    def width(self) -> int:
        return max(cell_len(text) for text, _ in self.cells)

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(self.width, self.width)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        for text, style_name in self.cells:
            yield Segment(self._fitted(text, options.max_width), _style_carrying(style_name))
            yield Segment.line()

    def _fitted(self, text: str, width: int) -> str:
        spare = width - cell_len(text)
        if spare >= 0:
            return " " * spare + text if self.right_aligned else text
        if text.startswith("/"):  # the end of a path says more
            return "…" + set_cell_size(text[::-1], width - 1)[::-1]
        return set_cell_size(text, width - 1) + "…"


@functools.cache
def _style_carrying(name: str) -> Style:
    """Colours are chosen later, when a line is painted, so only the name passes through rich."""
    return Style(meta={"name": name})


@functools.cache
def _name_in(style: Style | None) -> str:
    if style is None:
        return ""
    return str(style.meta.get("name", ""))


@functools.lru_cache(maxsize=32)
def table_rows(columns: tuple[Column, ...], width: int, gap: int) -> tuple[tuple[Span, ...], ...]:
    """Where shrinking is not enough, the rows are wider than `width`: a figure is never cut to make room."""
    grid = Table.grid(padding=(0, 0, 0, gap))
    least_width = gap * (len(columns) - 1)
    for column in columns:
        least = min(column.width, NARROWEST_COLUMN if column.shrinks else width)
        grid.add_column(no_wrap=not column.shrinks, min_width=least, max_width=width)
        least_width += least
    grid.add_row(*columns)
    options = _CONSOLE.options.update_width(max(width, least_width))
    rows = []
    for segments in Segment.split_lines(_CONSOLE.render(grid, options)):
        rows.append(tuple((segment.text, _name_in(segment.style)) for segment in segments))
    return tuple(rows)


@functools.lru_cache(maxsize=256)
def wrapped_rows(paragraph: str, width: int) -> tuple[str, ...]:
    rows = [row.plain.rstrip() for row in Text(paragraph).wrap(_CONSOLE, width)]
    return tuple(row for row in rows if row)
