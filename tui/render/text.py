"""Lines as lists of (text, style name). Text is always literal: never markup, never a terminal escape."""

import re
import time
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size

from servedeck.backends.engines.reading.lines import plain

Span = tuple[str, str]
Line = list[Span]
Cell = str | Span

STATE_STYLES = {
    "ready": "good",
    "starting": "accent",
    "stopping": "warn",
    "failed": "bad",
    "stopped": "dim",
    "unknown": "warn",
}
NARROWEST_PARAGRAPH = 8
_RULE_START = ("─ ", "rule")
_LEVELS = "▁▂▃▄▅▆▇"
_EMOJI_MODIFIERS = re.compile("[\u200d\ufe0e\ufe0f\U0001f3fb-\U0001f3ff]")
"""Terminals disagree on how wide an emoji is with one of these, which leaves stale cells behind it."""


def _span(cell: Cell) -> Span:
    return (cell, "") if isinstance(cell, str) else cell


def line(*cells: Cell) -> Line:
    """A plain string gets the default style. Empty strings are dropped."""
    return [_span(cell) for cell in cells if cell]


def dim(text: str) -> Span:
    return text, "dim"


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def length(spans: Line) -> int:
    return sum(_width(text) for text, _ in spans)


def _on_one_line(text: str) -> str:
    if not text.isascii():
        text = _EMOJI_MODIFIERS.sub("", text)
    return text if text.isprintable() else plain(text.replace("\n", " "))


def fit(spans: Line, width: int) -> Line:
    """Exactly this wide, padded or cut."""
    fitted = []
    room = max(0, width)
    for raw, style in spans:
        text = _on_one_line(raw)
        size = _width(text)
        if size > room:
            if room:
                fitted.append((set_cell_size(text, room - 1) + "…", style))
            return fitted
        fitted.append((text, style))
        room -= size
    if room:
        fitted.append((" " * room, ""))
    return fitted


def left_and_right(left: Line, right: Line, width: int) -> Line:
    """One part at each end of the line. The right one is left out where it would fill the line."""
    room = width - length(right)
    if room <= 0:
        return fit(left, width)
    return fit(left, room) + right


def rule(title: str, width: int, *extra: Cell) -> Line:
    """A heading, with a horizontal line to the right edge."""
    head = line(_RULE_START, (title, "title"), " ")
    if extra:
        head += line(*extra, " ")
    return [*head, ("─" * max(0, width - length(head)), "rule")]


def spaced(lines: list[Line]) -> list[Line]:
    """With an empty line before each heading but the first."""
    rows: list[Line] = []
    for spans in lines:
        if rows and rows[-1] and spans[:1] == [_RULE_START]:
            rows.append([])
        rows.append(spans)
    return rows


def wrapped(text: str, width: int, style: str = "", lead: Cell = " ") -> list[Line]:
    """Later lines are indented as far as the lead is wide. Blank lines are dropped."""
    from servedeck.tui.render import rich_layout  # slow to import, and not needed with --json

    prefix = line(lead)
    indent = length(prefix)
    room = max(NARROWEST_PARAGRAPH, width - indent)
    lines = []
    for paragraph in text.split("\n"):
        for row in rich_layout.wrapped_rows(_on_one_line(paragraph), room):
            lines.append([*prefix, (row, style)])
            prefix = [(" " * indent, "")]
    return lines


def selected(spans: Line) -> Line:
    """With the background of a highlighted row."""
    return [(text, style if "+" in style else f"{style}+selected") for text, style in spans]


def badge(text: str, style: str) -> Span:
    return f" {text} ", f"{style}+badge"


def joined(*parts: str | None) -> str:
    """The parts that are not empty, with a dot between them."""
    return " · ".join(part for part in parts if part)


def table(
    rows: Sequence[Sequence[Cell]], align: str, width: int, shrink: Sequence[int] = (), gap: int = 2
) -> list[Line]:
    """Aligned columns, `<` or `>` each. The columns in `shrink` give way, widest first, where it is too wide."""
    from servedeck.tui.render import rich_layout  # slow to import, and not needed with --json

    columns = []
    for position, side in enumerate(align):
        spans = [_span(row[position]) for row in rows]
        cells = tuple((_on_one_line(text), style) for text, style in spans)
        if any(text for text, _ in cells):
            columns.append(rich_layout.Column(cells, right_aligned=side == ">", shrinks=position in shrink))
    if not columns or width <= 1:
        return [[] for _ in rows]
    return [[(" ", ""), *row] for row in rich_layout.table_rows(tuple(columns), width - 1, gap)]


def heading(*names: str) -> list[Cell]:
    return [dim(name) for name in names]


def meter(share: float, width: int, style: str = "accent") -> Line:
    filled = round(max(0, min(1, share)) * width)
    return [("━" * filled, style), ("╌" * (width - filled), "rule")]


def stacked_bar(parts: Iterable[tuple[str, float]], total: float, width: int) -> Line:
    """Each part is a style and an amount. Their running sum is rounded, so that the errors do not add up."""
    spans = []
    used = 0.0
    drawn = 0
    for style, amount in parts:
        used += amount
        end = min(width, round(used / total * width))
        spans.append(("▇" * (end - drawn), style))
        drawn = end
    return spans


def number_range(numbers: Sequence[int], separator: str) -> str:
    """`0-3` for three or more in a row, and otherwise each of them."""
    if len(numbers) > 2 and list(numbers) == list(range(numbers[0], numbers[-1] + 1)):
        return f"{numbers[0]}-{numbers[-1]}"
    return separator.join(map(str, numbers))


def sparkline(values: Sequence[float | None], top: float, width: int) -> str:
    """The last values, from 0 to `top`. One that is not known is left blank."""
    shown = values[-width:] if width > 0 else []
    bars = [" " if value is None else _LEVELS[round(min(1, value / top) * (len(_LEVELS) - 1))] for value in shown]
    return "".join(bars).rjust(width)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, odd_seconds = divmod(round(seconds), 60)
    hours, odd_minutes = divmod(minutes, 60)
    days, odd_hours = divmod(hours, 24)
    if days >= 2:
        return f"{days}d{odd_hours:02d}h"
    if hours > 0:
        return f"{hours}h{odd_minutes:02d}m"
    if minutes:
        return f"{minutes}m{odd_seconds:02d}s"
    return f"{odd_seconds}s"


def rough_duration(seconds: float) -> str:
    """Without the seconds, once it is over a minute."""
    return f"{int(seconds // 60)}m" if 60 <= seconds < 3600 else duration(seconds)


def figure(value: float | None, unit: str = "") -> str:
    """With one decimal, unless it is a whole number or 1,000 or more. A dash where it is unknown."""
    if value is None:
        return "-"
    if abs(value) >= 1000 or isinstance(value, int):
        return f"{value:,.0f}{unit}"
    return f"{value:.1f}{unit}"


def gib(mib: float | None) -> str:
    return "-" if mib is None else f"{mib / 1024:.1f}"


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def clock(moment: float | None, utc_offset: int, form: str = "%H:%M:%S") -> str:
    return "-" if moment is None else time.strftime(form, time.gmtime(moment + utc_offset))


def as_text(lines: Iterable[Line]) -> str:
    rows = ["".join(plain(text) for text, _ in spans) for spans in lines]
    return "\n".join(row.rstrip() for row in rows)
