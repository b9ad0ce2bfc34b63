"""A history as lines: its summary, then a row for each step of time, with the events and gaps between them."""

from servedeck.backends.protocol.traffic import Period, traffic_of
from servedeck.backends.serving.history import Gap, History
from servedeck.tui.render.events import event_lines
from servedeck.tui.render.text import Cell, Line, clock, dim, duration, figure, heading, line, meter, table
from servedeck.tui.render.traffic import HEALTH_STYLES, counts_lines, latency_table, milliseconds, percentile

ROWS = 30
BAR_WIDTH = 10
WIDE = 110


def _zone(utc_offset: int) -> str:
    hours, seconds = divmod(abs(utc_offset), 3600)
    return f"UTC{'-' if utc_offset < 0 else '+'}{hours:02d}:{seconds // 60:02d}" if utc_offset else "UTC"


def _busiest_gpu(period: Period) -> str:
    used = [gpu.util for gpu in period.gpus if gpu.util is not None]
    return f"{max(used):.0f}%" if used else "-"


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
        "running": figure(traffic.running and float(traffic.running)),
        "queued": figure(traffic.queued and float(traffic.queued)),
        "KV": "-" if traffic.kv_used_pct is None else f"{traffic.kv_used_pct:.0f}%",
        "GPU": _busiest_gpu(period),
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
    timed = [(gap.start + 0.005, gap_line(gap)) for gap in history.gaps]
    timed += [(event.time, event_lines(event, when(event.time), width)) for event in history.events]
    if periods:
        summary = history.summary
        rows += counts_lines(summary, f"{duration(summary.window_s)} recorded", width)
        head, *period_rows = _period_rows(periods, [when(period.start) for period in periods], width)
        rows += [*latency_table(summary, width), [], head]
        timed += [(period.start, [row]) for period, row in zip(periods, period_rows, strict=True)]
    return [*rows, *(row for _, lines in sorted(timed, key=lambda item: item[0]) for row in lines)]
