"""A launch: its phases, its progress, its speed once it serves, and its failure."""

from servedeck.backends.engines.slow_phases import SUSPECTS
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.readings import Work
from servedeck.backends.protocol.report import Fix, Progress, Report
from servedeck.profiles.values import counted, show_value, snake
from servedeck.tui.render.text import (
    Cell,
    Line,
    dim,
    duration,
    figure,
    length,
    line,
    meter,
    rule,
    selected,
    sparkline,
    table,
    wrapped,
)

PHASE_NAMES = {
    "init": "init",
    "weights": "weights",
    "compile": "compile",
    "kv_cache": "KV",
    "graph_capture": "graphs",
    "warmup": "warm-up",
    "serving": "ready",
}
QUIET_S = 20
LOW_GIB = 1.5


def _phases(report: Report, seconds: dict[str, float | None], possible: list[str]) -> list[tuple[str, str]]:
    """Each phase with its style. One that this launch passed over is left out."""
    entered = list(dict.fromkeys([*seconds, *filter(None, [report.phase])]))
    done = report.phase == "serving" or report.state in ("failed", "stopped")
    furthest = max((possible.index(name) for name in entered if name in possible), default=-1)
    current = {"failed": "bad", "starting": "accent"}.get(report.state, "dim")
    if report.phase == "serving":  # its launch went well, whatever came later
        current = "good"
    styled = [(name, current if name == report.phase else "good") for name in entered]
    return styled if done else [*styled, *((name, "dim") for name in possible[furthest + 1 :])]


def phase_chain(report: Report, seconds: dict[str, float | None], possible: list[str], width: int) -> Line:
    def chain(with_times: bool) -> Line:
        spans: Line = []
        for name, style in _phases(report, seconds, possible):
            mark = {"good": "✓ ", "bad": "✗ ", "accent": "▸ "}.get(style, "")
            time = (
                f" {duration(seconds[name])}"
                if seconds.get(name) is not None and (with_times or style != "good")
                else ""
            )
            label = PHASE_NAMES[name].upper() if style in ("accent", "bad") else PHASE_NAMES[name]
            spans += line(
                (" › " if spans else " ", "rule"), (mark, style), (label, "" if style == "good" else style), dim(time)
            )
        return spans

    return chain(True) if length(chain(True)) <= width else chain(False)


def phase_table(server: Server, earlier: dict[str, float | None], width: int) -> list[Line]:
    rows: list[list[Cell]] = [
        [
            (PHASE_NAMES[name], "" if style == "good" else style),
            duration(server.phase_s.get(name)) * (style != "dim"),
            dim(f"({duration(earlier[name])})" if name in earlier else ""),
        ]
        for name, style in _phases(server.report, server.phase_s, list(server.engine.log.landmarks))
        if name != "serving"
    ]
    return table(rows, "<>>", width) + [[dim(" in brackets: last good run")]] * bool(earlier)


def _bar(title: str, bar: Progress, width: int) -> Line:
    if not bar.total:
        return line(f" {title} ", dim(f"starting, {figure(bar.free_gib)} GiB free" if bar.free_gib else "starting"))
    falling = (
        f"{bar.first_free_gib:.1f} → "
        if bar.first_free_gib and bar.free_gib and bar.first_free_gib - bar.free_gib >= 0.1
        else ""
    )
    facts = line(
        (f" {bar.done}/{bar.total}", "strong"),
        f"  {bar.size}" * bool(bar.size),
        (f"  free {falling}{bar.free_gib:.1f} GiB", "bad" * (bar.free_gib < LOW_GIB))
        if bar.free_gib is not None
        else "",
        dim(f"  {duration(bar.left_s)} left" * bool(bar.left_s)),
    )
    return line(f" {title} ", *meter((bar.done or 0) / bar.total, max(4, min(24, width - len(title) - 52))), *facts)


def progress(server: Server, usual_s: float | None, width: int) -> list[Line]:
    """What a starting server is doing now."""
    report, rows = server.report, []
    if report.phase == "weights" and report.shards:
        rows.append(_bar("shards", report.shards, width))
    if report.phase == "graph_capture":
        rows += [_bar(f"{bar.kind} graphs"[-24:], bar, width) for bar in report.captures[-1:]]
    facts = [pool_text(report)] if report.kv_tokens else []
    facts += [f"{bar.kind} graphs {bar.done}/{bar.total}" for bar in report.captures[:-1] if bar.total]
    facts += [f"this phase took {duration(usual_s)} in the last good run"] if usual_s and usual_s >= 1 else []
    rows += [[dim(" " + " · ".join(facts))]] if facts else []
    if server.status.steps and report.phase in (None, "init"):
        rows.append([dim(f" {server.status.steps[-1]}")])
    return rows + (quiet(server, width) if (server.quiet_s or 0) >= QUIET_S else [])


def _work_text(work: Work) -> str:
    signs = [f"CPU {work.cpu_pct}%", f"disk {work.read_mb_s} MB/s"]
    if work.compilers:
        signs.append(f"compiling ({', '.join(work.compilers)})")
    if work.gpu_mib:
        signs.append(f"GPU memory {work.gpu_mib:+,} MiB")
    is_busy = work.cpu_pct > 5 or work.read_mb_s or work.compilers or work.gpu_mib
    return f"{'still working' if is_busy else 'and not working'}: {', '.join(signs)}"


def quiet(server: Server, width: int) -> list[Line]:
    work = server.reading.work
    ranks = server.report.ranks
    stages = ["init", "joined", "weights", "loaded", "kv_cache", "graph_capture", "captured"]
    furthest = max(map(stages.index, ranks.values()), default=0)
    behind = [rank for rank, stage in ranks.items() if stages.index(stage) < furthest]
    text = f"Quiet for {duration(server.quiet_s)}"
    text += f", {_work_text(work)}." if work else "."
    text += f" Behind: {', '.join(behind[:8])}." * bool(behind)
    return wrapped(text, width, "warn") + wrapped(
        f"Usually {SUSPECTS.get(server.report.phase or 'init')}.", width, "dim"
    )


def pool_text(report: Report) -> str:
    if not report.kv_tokens:
        return ""
    is_divided = report.request_context is not None and report.request_context < report.kv_tokens
    share = f", {report.request_context:,} a request" if is_divided else ""
    return f"KV pool {report.kv_tokens:,} tokens{share}"


def serving(server: Server, width: int, stale: bool = False) -> list[Line]:
    throughput = server.report.throughput
    if throughput is None or stale:
        return [
            [
                dim(
                    " No current figures: the node is stale."
                    if stale
                    else " No rate can be read from its log or its counters."
                )
            ]
        ]
    idle = (
        throughput.total_tok_s == 0 and throughput.running == 0 and not throughput.queued and server.health != "stalled"
    )
    spark = max(0, min(60, width - 46))
    rate = (
        ("idle", "dim")
        if idle
        else dim("measuring")
        if throughput.total_tok_s is None
        else (figure(throughput.total_tok_s, " tok/s"), "strong")
    )
    each = figure(throughput.per_request_tok_s, " tok/s") if throughput.per_request_tok_s else "-"
    totals = [sample.total_tok_s for sample in server.rates]
    singles = [sample.per_request_tok_s for sample in server.rates]
    limit = server.report.effective.get("max_running_requests")
    facts = {
        "running": figure(throughput.running) + (f"/{limit}" if limit and throughput.running is not None else ""),
        "queued": None if throughput.queued is None else figure(throughput.queued),
        "KV": None if throughput.kv_usage is None else f"{throughput.kv_usage:.0%}",
        "accept length": f"{throughput.accept_length:.2f}" if throughput.accept_length and not idle else None,
        "decode graphs": None if throughput.graphs is None else "yes" if throughput.graphs else "NO",
    }
    return [
        line(
            dim(" decode total "),
            (sparkline(totals, spark), "accent"),
            (f"{rate[0]:>14}", rate[1]),
            dim(f"  from {throughput.source}" * (not idle)),
        ),
        line(dim(" per request  "), (sparkline(singles, spark), "good"), f"{each:>14}"),
        [span for name, value in facts.items() if value for span in line(dim(f" {name} "), value, "  ")],
    ]


def hints(report: Report, width: int, limit: int | None = None) -> list[Line]:
    urgent = sorted(report.hints, key=lambda hint: not hint.startswith(("NO GPU", "Capture began", "Its ")))
    styles = ["warn" if hint.startswith(("NO GPU", "Capture began", "Its ")) else "dim" for hint in urgent]
    rows = [wrapped(hint, width, style, dim(" · ")) for hint, style in zip(urgent, styles, strict=True)]
    return [row for hint in rows[:limit] for row in hint]


def cause(report: Report, width: int) -> list[Line]:
    failure = report.failure
    if failure is None:
        return []
    place = ", ".join(filter(None, [failure.rank, f"log line {failure.line}" if failure.line else ""]))
    rows = [rule("Cause", width, dim(failure.cause)), *wrapped(failure.summary, width, "bad")]
    rows += wrapped(" ".join(failure.details), width)
    if failure.quote:
        folded = f"; {counted(failure.folded, 'later error')} folded" * bool(failure.folded)
        rows += [
            [dim(f" First seen{': ' + place if place else ''}{folded}")],
            *wrapped(failure.quote, width, "dim", ("  │ ", "rule"))[:3],
        ]
    return rows


def _edit_text(edit: str, report: Report) -> str:
    name, _, value = edit.partition("=")
    old = report.flags.get(snake(name))
    return (
        f"unset {name}"
        if not value
        else f"{name} {show_value(old)} → {value}"
        if old is not None
        else f"{name} = {value}"
    )


def fix_lines(fix: Fix, report: Report, width: int, lead: Cell) -> list[Line]:
    edits = ", ".join(_edit_text(edit, report) for edit in fix.edits)
    if not edits:
        return wrapped(fix.why, width, lead=lead)
    if len(edits) + len(fix.why) + 5 <= width:
        return [line(lead, (edits, "accent"), dim(f"  {fix.why}"))]
    return wrapped(edits, width, "accent", lead) + wrapped(fix.why, width, "dim", "     ")


def fixes(report: Report, width: int, cursor: int | None = None) -> list[Line]:
    rows = [rule("Fixes", width, dim("best first; figures are estimates"))] if report.fixes else []
    for number, fix in enumerate(report.fixes):
        first, *rest = fix_lines(fix, report, width, " ▸ " if number == cursor else dim(" · "))
        rows += [selected(first, width) if number == cursor else first, *rest]
    return rows


def memory_lines(report: Report, width: int) -> list[Line]:
    memory = report.memory
    parts = {
        "weights": memory.weights,
        "KV pool": memory.kv,
        "graphs": memory.graphs,
        "free at capture": memory.free_at_capture,
        "free at ready": memory.free_at_ready,
    }
    text = " · ".join(f"{name} {value:.2f}" for name, value in parts.items() if value is not None)
    return wrapped(text, width, lead=dim(" GiB per GPU: "))


def report_lines(report: Report, seconds: dict[str, float | None], possible: list[str], width: int) -> list[Line]:
    """A whole launch, for `explain` and for a past run."""
    facts = [pool_text(report)] if report.kv_tokens else []
    facts += [f"{bar.kind} graphs {bar.done}/{bar.total}" for bar in report.captures if bar.total]
    facts += [f"last rate {figure(report.throughput.total_tok_s, ' tok/s')}"] if report.throughput else []
    rows = [phase_chain(report, seconds, possible, width), *wrapped(" · ".join(facts), width)]
    return [
        *filter(None, rows),
        *memory_lines(report, width),
        *cause(report, width),
        *fixes(report, width),
        *([rule("Hints", width)] * bool(report.hints)),
        *hints(report, width),
    ]
