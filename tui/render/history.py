"""A history as lines: its summary, then a row for each step of time, with the events and gaps between them."""

import functools
import operator
from collections.abc import Sequence

from servedeck.backends.protocol.alerts import ServerEvent
from servedeck.backends.protocol.traffic import Period, traffic_of
from servedeck.backends.serving.history import Gap, History
from servedeck.tui.render.events import EVENT_STYLES, event_lines, event_text
from servedeck.tui.render.text import (
    Cell,
    Line,
    badge,
    clock,
    dim,
    duration,
    figure,
    heading,
    left_and_right,
    length,
    line,
    meter,
    selected,
    table,
    wrapped,
)
from servedeck.tui.render.traffic import (
    HEALTH_STYLES,
    busiest_gpu,
    counts_lines,
    latency_table,
    milliseconds,
    percentile,
)

ROWS = 30
BAR_WIDTH = 10
WIDE = 110


def _zone(utc_offset: int) -> str:
    hours, seconds = divmod(abs(utc_offset), 3600)
    sign = "-" if utc_offset < 0 else "+"
    return f"UTC{sign}{hours:02d}:{seconds // 60:02d}" if utc_offset else "UTC"


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"


def _mean_count(count: float | None) -> str:
    """With a decimal even where the mean is a whole number."""
    return figure(float(count) if count else count)


def _figures(period: Period, when: str) -> dict[str, Cell]:
    traffic = traffic_of(period)
    remarks: list[str] = [period.health] if period.health != "ok" else []
    if period.benchmark:
        remarks.append("benchmark")
    if period.uncounted_s:
        remarks.append("counters unread")
    return {
        "": dim(when),
        "requests": figure(traffic.requests),
        "errors": (figure(traffic.errors), "warn" if traffic.errors else "dim"),
        "tok/s": figure(traffic.decode_tok_s),
        "running": _mean_count(traffic.running),
        "queued": _mean_count(traffic.queued),
        "KV": _percent(traffic.kv_used_pct),
        "GPU": _percent(busiest_gpu(period)),
        "between tokens": milliseconds(traffic.itl_ms.mean if traffic.itl_ms else None),
        "first token p95": percentile(traffic.ttft_ms, "p95"),
        "first token": milliseconds(traffic.ttft_ms.mean if traffic.ttft_ms else None),
        "remarks": (", ".join(remarks), HEALTH_STYLES[period.health] if period.health != "ok" else "accent"),
    }


def _first_token_s(period: Period) -> float:
    return (period.counts.ttft and period.counts.ttft.mean_s) or 0


def _period_rows(periods: list[Period], times: list[str], width: int) -> list[Line]:
    """The first is the heading. The bar after the time to first token makes a slow stretch stand out."""
    figures = [_figures(period, when) for period, when in zip(periods, times, strict=True)]
    left_out = {"remarks"} if width >= WIDE else {"remarks", "running", "GPU", "between tokens", "first token p95"}
    names = [name for name in figures[0] if name not in left_out and any(row[name] != "-" for row in figures)]
    rows = table(
        [heading(*names), *([row[name] for name in names] for row in figures)], "<" + ">" * (len(names) - 1), width
    )
    slowest = max(map(_first_token_s, periods))
    for row, period, cells in zip(rows[1:], periods, figures, strict=True):
        if slowest:
            row += [(" ", ""), *meter(_first_token_s(period) / slowest, BAR_WIDTH)]
        row += line(" ", cells["remarks"])
    return rows


def history_lines(history: History, width: int) -> list[Line]:
    step_s = history.step_for(ROWS)
    periods = history.in_steps(step_s)

    def when(moment: float) -> str:
        return clock(moment, history.utc_offset, "%m-%d %H:%M:%S" if step_s < 300 else "%m-%d %H:%M")

    def gap_line(gap: Gap) -> list[Line]:
        return [line(dim(f" {when(gap.start)}  nothing recorded for {duration(gap.end - gap.start)}"))]

    span = f"{when(history.since)} to {when(history.until)} ({_zone(history.utc_offset)})"
    rows = [
        line((f" {history.title}", "strong"), dim(f"  {span}"), ("  SIMULATED" if history.simulated else "", "warn"))
    ]
    timed = [(gap.start + 0.005, gap_line(gap)) for gap in history.gaps]  # after all else at that moment
    timed += [(event.time, event_lines(event, when(event.time), width)) for event in history.events]
    if periods:
        summary = history.summary
        rows += counts_lines(summary, f"{duration(summary.window_s)} recorded", width)
        head, *period_rows = _period_rows(periods, [when(period.start) for period in periods], width)
        rows += [*latency_table(summary, width), [], head]
        timed += [(period.start, [row]) for period, row in zip(periods, period_rows, strict=True)]
    return [*rows, *(row for _, lines in sorted(timed, key=lambda item: item[0]) for row in lines)]


def span_line(names: list[str], current: str, since: float, until: float, utc_offset: int, width: int) -> list[Line]:
    spans = line(" ", *(badge(name, "accent") if name == current else dim(f" {name} ") for name in names))
    if length(spans) > width:
        spans = line(" ", badge(current, "accent"))
    form = "%b %d %H:%M"
    window = [dim(f"{clock(since, utc_offset, form)} to {clock(until, utc_offset, form)} {_zone(utc_offset)}")]
    return [left_and_right(spans, window, width) if length(spans + window) < width else spans]


def span_at_column(names: list[str], column: int) -> str | None:
    """The name that `span_line` draws at that column, when it has room for all of them."""
    start = 1
    for name in names:
        end = start + length([badge(name, "accent")])
        if start <= column < end:
            return name
        start = end
    return None


def cursor_lines(
    periods: list[Period], event: ServerEvent | None, utc_offset: int, why_none: str, width: int
) -> list[Line]:
    """The figures of the step under the History pane's cursor."""
    rows = event_lines(event, clock(event.time, utc_offset), width) if event else []
    if not periods:
        return rows + wrapped(why_none, width, "dim")
    period = functools.reduce(operator.add, periods)
    figures = _figures(period, "")
    names = ["tok/s", "first token", "first token p95", "requests", "errors", "queued", "KV"]
    rows = [*table([heading(*names), [figures[name] for name in names]], ">" * len(names), width), *rows]
    traffic = traffic_of(period)
    run = f"Run {period.run}, " if period.run else ""
    rows.append(line(dim(f" {run}{duration(period.seconds)} recorded  "), figures["remarks"]))
    return rows + latency_table(traffic, width)


def event_list(
    events: Sequence[ServerEvent],
    marked: Sequence[ServerEvent],
    cursor: float,
    utc_offset: int,
    height: int,
    width: int,
) -> list[Line]:
    """The events nearest to the cursor, as many as fit."""
    nearest = sorted(events, key=lambda event: abs(event.time - cursor))[: max(1, height)]
    rows = []
    for event in sorted(nearest, key=lambda event: event.time):
        when = dim(f" {clock(event.time, utc_offset, '%b %d %H:%M')}  ")
        row = line(when, (event_text(event), EVENT_STYLES.get(event.kind, "")))
        rows.append(selected(row) if event in marked else row)
    return rows or [[dim(" No launch, alert or benchmark in this time.")]]
