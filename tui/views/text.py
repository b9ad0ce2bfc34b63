"""Lines as lists of (text, style name). Text is always literal: never markup, never a terminal escape."""

import textwrap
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
_LEVELS = "▁▂▃▄▅▆▇█"


def line(*cells: Cell) -> Line:
    return [(cell, "") if isinstance(cell, str) else cell for cell in cells if cell]


def dim(text: str) -> Span:
    return text, "dim"


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def length(spans: Line) -> int:
    return sum(_width(text) for text, _ in spans)


def fit(spans: Line, width: int) -> Line:
    """Exactly this wide, padded or cut."""
    fitted, left = [], max(0, width)
    for raw, style in spans:
        text = raw if raw.isprintable() else plain(raw.replace("\n", " "))
        size = _width(text)
        if size > left:
            if left:
                fitted.append((set_cell_size(text, left - 1) + "…", style))
            return fitted
        fitted.append((text, style))
        left -= size
    return [*fitted, (" " * left, "")] if left else fitted


def ends(left: Line, right: Line, width: int) -> Line:
    return fit(left, width - length(right)) + right if length(right) < width else fit(left, width)


def rule(title: str, width: int, *extra: Cell) -> Line:
    head = line(("─ ", "rule"), (title, "title"), " ", *extra, " " * bool(extra))
    return [*head, ("─" * max(0, width - length(head)), "rule")]


def wrapped(text: str, width: int, style: str = "", lead: Cell = " ") -> list[Line]:
    """Later lines are indented as far as the lead is wide."""
    first = line(lead)
    indent = length(first)
    rows = [
        row
        for part in text.split("\n")
        for row in textwrap.wrap(plain(part), max(8, width - indent), break_on_hyphens=False)
    ]
    return [[*(first if n == 0 else [(" " * indent, "")]), (row, style)] for n, row in enumerate(rows)]


def selected(spans: Line, width: int) -> Line:
    return [(text, f"{style}+selected") for text, style in fit(spans, width)]


def table(
    rows: Sequence[Sequence[Cell]], align: str, width: int, shrink: Sequence[int] = (), gap: int = 2
) -> list[Line]:
    """Aligned columns, `<` or `>` each. The columns in `shrink` give way, widest first, where it is too wide."""
    cells = [[(cell, "") if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = [min(width, max((_width(row[n][0]) for row in cells), default=0)) for n in range(len(align))]
    for _ in range(1 + sum(widths) + gap * (sum(map(bool, widths)) - 1) - width if shrink else 0):
        widest = max(shrink, key=widths.__getitem__)
        widths[widest] = max(min(4, widths[widest]), widths[widest] - 1)
    lines = []
    for row in cells:
        spans: Line = []
        for (text, style), size, side in zip(row, widths, align, strict=True):
            if size:
                spans += [
                    (" " * (gap if spans else 1), ""),
                    *fit([(text.rjust(size) if side == ">" else _path_end(text, size), style)], size),
                ]
        lines.append(spans)
    return lines


def _path_end(text: str, size: int) -> str:
    """A path that is too long keeps its end, which says more."""
    return "…" + text[1 - size :] if text.startswith("/") and 1 < size < len(text) else text


def heading(*names: str) -> list[Cell]:
    return [dim(name) for name in names]


def padded(lines: list[Line], height: int) -> list[Line]:
    return [*lines[: max(0, height)], *([] for _ in range(height - len(lines)))]


def side_by_side(columns: Iterable[tuple[list[Line], int]], height: int) -> list[Line]:
    parts = [[fit(row, width) for row in padded(lines, height)] for lines, width in columns]
    return [
        [span for n, part in enumerate(row) for span in [*[(" │ ", "rule")] * (n > 0), *part]]
        for row in zip(*parts, strict=True)
    ]


def window(cursor: int, top: int, height: int) -> int:
    """The first visible row, moved just enough to show the cursor."""
    return max(0, min(cursor, max(top, cursor - height + 1)))


def meter(share: float, width: int, style: str = "accent") -> Line:
    filled = round(max(0, min(1, share)) * width)
    return [("━" * filled, style), ("╌" * (width - filled), "rule")]


def sparkline(values: Sequence[float | None], width: int) -> str:
    shown = values[-width:] if width > 0 else []
    top = max(filter(None, shown), default=1)
    return "".join(" " if value is None else _LEVELS[min(7, round(value / top * 6.5))] for value in shown).rjust(width)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 2880:
        return f"{minutes // 1440}d{minutes % 1440 // 60:02d}h"
    return (
        f"{minutes // 60}h{minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m{rest:02d}s" if minutes else f"{rest}s"
    )


def figure(value: float | None, unit: str = "") -> str:
    """One decimal where that still means something."""
    return (
        "-"
        if value is None
        else f"{value:,.0f}{unit}"
        if abs(value) >= 1000 or isinstance(value, int)
        else f"{value:.1f}{unit}"
    )


def gib(mib: float | None) -> str:
    return "-" if mib is None else f"{mib / 1024:.1f}"


def size_text(count: float) -> str:
    power = min(3, max(0, (int(count).bit_length() - 1) // 10))
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def clock(moment: float | None, utc_offset: int, form: str = "%H:%M:%S") -> str:
    return "-" if moment is None else time.strftime(form, time.gmtime(moment + utc_offset))


def as_text(lines: Iterable[Line]) -> str:
    return "\n".join("".join(plain(text) for text, _ in row).rstrip() for row in lines)
