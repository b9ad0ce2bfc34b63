"""Charts over time, with a scale and a time axis.

The chart libraries for Textual take 12 to 36 ms a frame and 170 ms or more to import, which the budgets do not allow.
"""

import itertools
import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from servedeck.tui.render.text import Line, Span, clock, dim, fit, line

LABEL_WIDTH = 8
ROWS_BETWEEN_LABELS = 3
COLUMNS_BETWEEN_TIMES = 7
MOST_TIMES = 6
_BLOCKS = " ▁▂▃▄▅▆▇█"
_BRAILLE = 0x2800
_DOTS = ((0x40, 0x04, 0x02, 0x01), (0x80, 0x20, 0x10, 0x08))
"""A braille cell's bits: its left and its right column, each from the bottom."""
_MINUTES_BETWEEN_TIMES = (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440, 2880, 7200, 14400, 43200)
_ROUND_TOPS = (1, 1.2, 1.6, 2, 2.4, 3, 4, 5, 6, 8, 10)

Grid = list[list[Span]]
"""Rows from the bottom up."""


class Point(NamedTuple):
    """A value that held from `start` to `end`."""

    start: float
    end: float
    value: float


@dataclass(frozen=True)
class Series:
    label: str
    style: str
    points: tuple[Point, ...]
    is_area: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    series: tuple[Series, ...]
    since: float
    until: float
    utc_offset: int
    label: Callable[[float], str]
    """Formats a value of the scale."""
    why_empty: str = ""
    limit: float | None = None
    top: float | None = None
    """The top of the scale, where that is fixed."""
    cursor: float | None = None
    marks: tuple[tuple[float, str], ...] = ()
    """The times of events, each with its style. A later one covers an earlier one."""


def legend(chart: Chart) -> Line:
    if len(chart.series) < 2:
        return []
    entries = [[("▇" if one.is_area else "─", one.style), dim(f" {one.label}")] for one in chart.series if one.points]
    if entries and chart.limit:
        is_in_sight = chart.limit <= _top_of_scale(chart)
        entries.append([("╌ " if is_in_sight else "", "warn"), dim(f"limit {chart.label(chart.limit)}")])
    spans: Line = []
    for entry in entries:
        spans += [("  ", ""), *entry] if spans else entry
    return spans


def _plot_width(width: int) -> int:
    return max(1, width - LABEL_WIDTH - 1)


def time_at_column(chart: Chart, column: int, width: int) -> float:
    share = (column - LABEL_WIDTH - 1 + 0.5) / _plot_width(width)
    return chart.since + min(1, max(0, share)) * (chart.until - chart.since)


def _column_of(chart: Chart, moment: float, columns: int) -> int:
    return min(columns - 1, max(0, int((moment - chart.since) / (chart.until - chart.since) * columns)))


def _resampled(chart: Chart, series: Series, columns: int) -> list[float | None]:
    """An area shows each column's mean. A line shows its highest value, so that no spike is lost."""
    column_s = (chart.until - chart.since) / columns
    parts: list[list[tuple[float, float]]] = [[] for _ in range(columns)]
    for start, end, value in series.points:
        for column in range(_column_of(chart, start, columns), _column_of(chart, end, columns) + 1):
            left = chart.since + column * column_s
            seconds = min(end, left + column_s) - max(start, left)
            if seconds > 1e-3:
                parts[column].append((seconds, value))
    summarise = _mean if series.is_area else _highest
    return [summarise(part) if part else None for part in parts]


def _mean(parts: list[tuple[float, float]]) -> float:
    return sum(seconds * value for seconds, value in parts) / sum(seconds for seconds, _ in parts)


def _highest(parts: list[tuple[float, float]]) -> float:
    return max(value for _, value in parts)


def _top_of_scale(chart: Chart) -> float:
    values = [point.value for one in chart.series for point in one.points if point.end > chart.since]
    highest = max(values, default=0)
    if chart.limit and chart.limit < 4 * highest:  # one far above would flatten the curves
        highest = max(highest, chart.limit * 1.05)
    if chart.top or highest <= 0:
        return chart.top or 1
    return round_top(highest)


def round_top(highest: float) -> float:
    magnitude = 10.0 ** math.floor(math.log10(highest))
    return next((top * magnitude for top in _ROUND_TOPS if top * magnitude >= highest), highest)


def _draw_area(grid: Grid, heights: list[float | None], style: str) -> None:
    """Zero has the thinnest block, which tells it from a time of which nothing is known."""
    for column, height in enumerate(heights):
        if height is None:
            continue
        eighths = max(1, round(height * len(grid) * 8))
        for row in range(math.ceil(eighths / 8)):
            filled = min(8, eighths - row * 8)
            # With a background, no seam shows where a font's block is shorter than its line.
            grid[row][column] = (_BLOCKS[filled], f"{style}+{style}" if filled == 8 else style)


def _draw_line(grid: Grid, heights: list[float | None], style: str) -> None:
    """Two values to a column, joined where they are neighbours."""
    cells: dict[tuple[int, int], int] = {}
    previous = None
    for x, height in enumerate(heights):
        dot = None if height is None else min(len(grid) * 4 - 1, int(height * len(grid) * 4))
        if dot is not None:
            start = dot if previous is None else previous
            for y in range(min(start + 1, dot), max(start - 1, dot) + 1):
                cell = (y // 4, x // 2)
                cells[cell] = cells.get(cell, 0) | _DOTS[x % 2][y % 4]
        previous = dot
    for (row, column), bits in cells.items():
        below, below_style = grid[row][column]
        if below in _BLOCKS[4:]:
            grid[row][column] = (chr(_BRAILLE + bits), f"{style}+{below_style.partition('+')[0]}")
        elif below not in _BLOCKS[1:] or bits & ~(_DOTS[0][0] | _DOTS[1][0]):  # a flat line hides no low area
            grid[row][column] = (chr(_BRAILLE + bits), style)


def _under_cursor(glyph: str) -> Span:
    if glyph in " ╌":
        return "│", "dim"
    if glyph == _BLOCKS[-1]:
        return glyph, "accent+accent"
    return glyph, "accent" if glyph in _BLOCKS else "strong"


def _plot(chart: Chart, top: float, columns: int, rows: int) -> Grid:
    grid: Grid = [[(" ", "")] * columns for _ in range(rows)]
    if chart.limit and chart.limit <= top:
        grid[min(rows - 1, int(chart.limit / top * rows))] = [("╌", "warn")] * columns
    for series in chart.series:
        values = _resampled(chart, series, columns if series.is_area else 2 * columns)
        heights = [None if value is None else min(1, max(0, value / top)) for value in values]
        draw = _draw_area if series.is_area else _draw_line
        draw(grid, heights, series.style)
    if chart.cursor is not None:
        column = _column_of(chart, chart.cursor, columns)
        for row in grid:
            row[column] = _under_cursor(row[column][0])
    return grid


def _time_axis(chart: Chart, columns: int) -> list[Span]:
    cells = [("─", "rule")] * columns
    least_s = (chart.until - chart.since) * max(COLUMNS_BETWEEN_TIMES / columns, 1 / MOST_TIMES)
    step_s = 60 * next((step for step in _MINUTES_BETWEEN_TIMES if step * 60 >= least_s), _MINUTES_BETWEEN_TIMES[-1])
    marked = {_column_of(chart, moment, columns): style for moment, style in chart.marks}
    first = math.ceil((chart.since + chart.utc_offset) / step_s) * step_s
    for local in range(first, int(chart.until + chart.utc_offset) + 1, step_s):
        text = clock(local, 0, "%H:%M" if local % 86400 else "%b %d")
        start = _column_of(chart, local - chart.utc_offset, columns) - len(text) // 2
        is_covered = any(start <= column < start + len(text) for column in marked)
        if 0 <= start <= columns - len(text) and not is_covered:
            cells[start : start + len(text)] = map(dim, text)
    for column, style in marked.items():
        cells[column] = ("▲", style)
    return cells


def join_cells(cells: list[Span]) -> Line:
    """Neighbours of one style become one span."""
    runs = itertools.groupby(cells, lambda cell: cell[1])
    return [("".join(glyph for glyph, _ in run), style) for style, run in runs]


def _scale(chart: Chart, top: float, rows: int) -> dict[int, str]:
    """By row. A label stands for its row's upper edge, so only rows that end on a round share have one."""
    labels = {rows - 1: chart.label(top)}
    parts = next((count for count in (4, 2) if rows % count == 0 and rows / count >= ROWS_BETWEEN_LABELS), None)
    if parts:
        labels |= {rows * part // parts - 1: chart.label(top * part / parts) for part in range(1, parts)}
    elif rows >= 5 and rows % 2:
        labels[rows // 2] = chart.label(top / 2)  # the middle of this row
    return labels


def chart_lines(chart: Chart, width: int, height: int) -> list[Line]:
    columns = _plot_width(width)
    rows = max(1, height - 1)
    top = _top_of_scale(chart)
    plot = [join_cells(cells) for cells in _plot(chart, top, columns, rows)]
    labels = _scale(chart, top, rows)
    is_empty = not any(series.points for series in chart.series)
    if is_empty:
        words = textwrap.wrap(chart.why_empty, columns)[:rows]
        for row, text in enumerate(reversed(words), start=(rows - len(words)) // 2):
            plot[row] = fit([dim(text.center(columns))], columns)
        labels = {}
    lines = []
    for row in reversed(range(rows)):
        label = labels.get(row, "")
        lines.append([dim(f"{label:>{LABEL_WIDTH - 1}} "), ("┤" if label else "│", "rule"), *plot[row]])
    zero = "" if is_empty else "0"
    return [*lines, line(dim(f"{zero:>{LABEL_WIDTH - 1}} "), ("└", "rule"), *join_cells(_time_axis(chart, columns)))]
