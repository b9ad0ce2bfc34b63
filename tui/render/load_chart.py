"""Throughput against latency: a mark for each level of a benchmark."""

from dataclasses import dataclass

from servedeck.backends.measure.attainment import reaches_target, time_at_target
from servedeck.backends.protocol.results import BenchResult, Level
from servedeck.backends.protocol.timings import LIMIT_NAMES, LatencyLimits, LimitName
from servedeck.tui.render.chart import LABEL_WIDTH, Grid, join_cells, round_top
from servedeck.tui.render.text import Line, dim, figure, line, rule
from servedeck.tui.render.traffic import milliseconds

ROWS = 10
WIDEST = 90
LIMIT_ROW = 8
"""The scale ends a little above the limit. Otherwise an overloaded level would flatten all the others."""


@dataclass(frozen=True)
class _Mark:
    tok_s: float
    time_ms: float
    glyph: str
    style: str
    label: str


def load_text(level: Level) -> str:
    """Its rate of arrivals, or else its number of streams."""
    return f"{level.rate:g}/s" if level.rate else str(level.concurrency)


def _charted_limit(result: BenchResult) -> LimitName:
    """The limit that set the capacity, or else one that the last levels missed, or else the first that was given."""
    given = result.slo.given if result.slo else {}
    missed = [name for level in reversed(result.levels) for name in level.misses or ()]
    binding = [result.capacity.limited_by] if result.capacity else []
    for wanted in (*binding, *missed, *given):
        for name in given:
            if name == wanted:
                return name
    return "ttft"


def _mark(level: Level, name: LimitName, result: BenchResult) -> _Mark | None:
    time_ms = time_at_target(level, name, result.slo or LatencyLimits())
    if time_ms is None or not level.total_tok_s:
        return None
    label = load_text(level)
    if result.slo and not reaches_target(level, result.slo):
        return _Mark(level.total_tok_s, time_ms, "×", "warn", label)
    if level is result.level_at_capacity:
        return _Mark(level.total_tok_s, time_ms, "★", "good", label)
    return _Mark(level.total_tok_s, time_ms, "○" if level.rate else "●", "accent", label)


def _write_label(cells: list[tuple[str, str]], column: int, label: str) -> None:
    """To the right of its mark or else to the left, where there is room."""
    for start in (column + 1, column - len(label) - 1):
        room = cells[max(0, start) : start + len(label) + 1]
        if len(room) == len(label) + 1 and all(glyph == " " for glyph, _ in room):
            text = f"{label} " if start > column else f" {label}"
            cells[start : start + len(text)] = map(dim, text)
            return


def _plot(marks: list[_Mark], limit_ms: float | None, top_ms: float, right_tok_s: float, columns: int) -> Grid:
    grid: Grid = [[(" ", "")] * columns for _ in range(ROWS + 1)]
    if limit_ms:
        grid[LIMIT_ROW] = [("╌", "warn")] * columns
    places: dict[tuple[int, int], _Mark] = {}
    for mark in sorted(marks, key=lambda mark: "★○×●".index(mark.glyph)):  # of two in one cell, the first is drawn
        row = min(ROWS, round(mark.time_ms / top_ms * ROWS))
        if limit_ms and row == LIMIT_ROW:  # so that it is plain on which side it lies
            row += 1 if mark.time_ms > limit_ms else -1
        places.setdefault((row, round(mark.tok_s / right_tok_s * (columns - 1))), mark)
    for (row, column), mark in places.items():
        grid[row][column] = ("▲" if mark.time_ms > top_ms else mark.glyph, mark.style)
    for (row, column), mark in places.items():
        _write_label(grid[row], column, mark.label)
    return grid


def _axis(right_tok_s: float, columns: int) -> list[Line]:
    margin = " " * LABEL_WIDTH
    ticks = {round(share * (columns - 1)): share * right_tok_s for share in (0.25, 0.5, 0.75, 1)}
    labels = "0"
    for column, tok_s in ticks.items():
        text = figure(round(tok_s)) if tok_s >= 10 else figure(tok_s)
        labels += text.rjust(min(columns, column + len(text) // 2 + 1) - len(labels))
    axis = "".join("┬" if column in ticks else "─" for column in range(columns))
    return [line(margin, (f"└{axis}", "rule")), line(margin, dim(f" {labels} tok/s"))]


def load_chart(result: BenchResult, width: int) -> list[Line]:
    """Empty with fewer than two levels to draw."""
    name = _charted_limit(result)
    marks = [mark for level in result.levels if (mark := _mark(level, name, result))]
    if len(marks) < 2:
        return []
    limit_ms = result.slo.given.get(name) if result.slo else None
    top_ms = limit_ms * ROWS / LIMIT_ROW if limit_ms else round_top(max(mark.time_ms for mark in marks))
    right_tok_s = round_top(1.05 * max(mark.tok_s for mark in marks))
    columns = max(20, min(WIDEST, width - LABEL_WIDTH - 8))
    percent = (result.slo or LatencyLimits()).target_pct
    rows = [rule("Throughput against latency", width, dim(f"{LIMIT_NAMES[name]}, p{percent:g}"))]
    grid = _plot(marks, limit_ms, top_ms, right_tok_s, columns)
    rows_between_labels = (LIMIT_ROW if limit_ms else ROWS) // 2
    for row in reversed(range(len(grid))):
        label = milliseconds(top_ms * row / ROWS) if row % rows_between_labels == 0 else ""
        rows.append(line(dim(f"{label:>{LABEL_WIDTH - 1}} "), ("┤" if label else "│", "rule"), *join_cells(grid[row])))
    glyphs = {"▲" if mark.time_ms > top_ms else mark.glyph for mark in marks}
    meanings = {"★": "capacity", "●": "streams", "○": "random arrivals", "×": "missed", "▲": "off the scale"}
    legend = "   ".join(f"{glyph} {meaning}" for glyph, meaning in meanings.items() if glyph in glyphs)
    return [*rows, *_axis(right_tok_s, columns), line(" " * LABEL_WIDTH, dim(f" {legend}"))]
