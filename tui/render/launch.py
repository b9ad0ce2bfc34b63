"""A launch: its phases, its progress, its speed once it serves, and its failure."""

from servedeck.backends.engines.slow_phases import SUSPECTS
from servedeck.backends.nodes.phase_names import PHASE_NAMES
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.cause_names import cause_name
from servedeck.backends.protocol.readings import Work
from servedeck.backends.protocol.report import Fix, Progress, Report
from servedeck.backends.runs.time_left import TimeLeft
from servedeck.profiles.values import counted, show_value, snake
from servedeck.tui.render.text import (
    Cell,
    Line,
    dim,
    duration,
    figure,
    joined,
    length,
    line,
    meter,
    rule,
    table,
    wrapped,
)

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
    styled = [(name, current if name == (report.phase or "init") else "good") for name in entered]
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


def chain_of(server: Server, width: int) -> Line:
    return phase_chain(server.report, server.phase_s, list(server.engine.log.landmarks), width)


def phase_table(server: Server, earlier: dict[str, float | None], width: int) -> list[Line]:
    rows: list[list[Cell]] = [
        [
            (PHASE_NAMES[name], "" if style == "good" else style),
            "" if style == "dim" else duration(server.phase_s.get(name)),
            dim(f"({duration(earlier[name])})" if name in earlier else ""),
        ]
        for name, style in _phases(server.report, server.phase_s, list(server.engine.log.landmarks))
        if name != "serving"
    ]
    return table(rows, "<>>", width)


def _bar(title: str, bar: Progress, width: int) -> Line:
    if not bar.total:
        return line(f" {title} ", dim(f"starting, {figure(bar.free_gib)} GiB free" if bar.free_gib else "starting"))
    facts = line((f" {bar.done}/{bar.total}", "strong"), f"  {bar.size}" if bar.size else "")
    if bar.free_gib is not None:
        has_fallen = bar.first_free_gib is not None and bar.first_free_gib - bar.free_gib >= 0.1
        before = f"{bar.first_free_gib:.1f} → " if has_fallen else ""
        facts.append((f"  free {before}{bar.free_gib:.1f} GiB", "bad" if bar.free_gib < LOW_GIB else ""))
    return line(f" {title} ", *meter((bar.done or 0) / bar.total, max(4, min(64, width - len(title) - 46))), *facts)


def _time_left_text(left: TimeLeft | None) -> str:
    if left is None:
        return ""
    if left.is_overdue:
        return f"This phase is taking longer than in {left.basis}."
    phase = (
        f"about {duration(left.phase_s)} left in this phase"
        if (left.phase_s or 0) >= 1
        else "this phase should end soon"
    )
    launch = f", and {duration(left.launch_s)} until it is ready" if (left.launch_s or 0) >= 1 else ""
    return f"Based on {left.basis}: {phase}{launch}."


def progress(server: Server, left: TimeLeft | None, width: int) -> list[Line]:
    """What a starting server is doing now."""
    report = server.report
    rows = []
    if report.phase == "pull" and server.status.pull:
        rows.append(_bar("image layers", server.status.pull, width))
    if report.phase == "weights" and report.shards:
        rows.append(_bar("shards", report.shards, width))
    if report.phase == "graph_capture":
        rows += [_bar(f"{bar.kind} graphs"[-24:], bar, width) for bar in report.captures[-1:]]
    rows += wrapped(_time_left_text(left), width, "warn" if left and left.is_overdue else "")
    captured = [f"{bar.kind} graphs {bar.done}/{bar.total}" for bar in report.captures[:-1] if bar.total]
    rows += wrapped(joined(pool_text(report), *captured), width, "dim")
    if server.status.steps and report.phase in (None, "init"):
        rows.append([dim(f" {server.status.steps[-1]}")])
    return rows + (quiet(server, width) if (server.quiet_s or 0) >= QUIET_S else [])


def launch_lines(server: Server, left: TimeLeft | None, most_hints: int, width: int) -> list[Line]:
    chain = chain_of(server, width)
    doing = progress(server, left, width) if server.state == "starting" else []
    return [chain, *doing, *hints(server.report.hints, width, most_hints)]


def _work_text(work: Work) -> str:
    signs = [f"CPU {work.cpu_pct}%", f"disk {work.read_mb_s} MB/s"]
    if work.compilers:
        signs.append(f"compiling ({', '.join(work.compilers)})")
    if work.gpu_mib:
        signs.append(f"GPU memory {work.gpu_mib:+,} MiB")
    is_busy = work.cpu_pct > 5 or work.read_mb_s or work.compilers or work.gpu_mib
    return f"{'still working' if is_busy else 'and it looks idle'}: {', '.join(signs)}"


def quiet(server: Server, width: int) -> list[Line]:
    work = server.reading.work
    ranks = server.report.ranks
    stages = ["init", "joined", "weights", "loaded", "kv_cache", "graph_capture", "captured"]
    furthest = max(map(stages.index, ranks.values()), default=0)
    behind = [rank for rank, stage in ranks.items() if stages.index(stage) < furthest]
    text = f"Quiet for {duration(server.quiet_s)}"
    text += f", {_work_text(work)}." if work else "."
    if behind:
        text += f" Ranks that lag: {', '.join(behind[:8])}."
    return wrapped(text, width, "warn") + wrapped(
        f"Usual causes: {SUSPECTS.get(server.report.phase or 'init')}.", width, "dim"
    )


def pool_text(report: Report) -> str:
    if not report.kv_tokens:
        return ""
    is_divided = report.request_context is not None and report.request_context < report.kv_tokens
    share = f", {report.request_context:,} a request" if is_divided else ""
    return f"KV pool {report.kv_tokens:,} tokens{share}"


def is_idle(server: Server) -> bool:
    throughput = server.report.throughput
    if throughput is None or server.health == "stalled":
        return False
    return throughput.total_tok_s == 0 and throughput.running == 0 and not throughput.queued


def rate_lines(server: Server) -> list[Line]:
    """A ready server's load of this moment, for the command line."""
    throughput = server.report.throughput
    if throughput is None:
        return [[dim(" No rate can be read from its log or its counters.")]]
    rate = dim("measuring") if throughput.total_tok_s is None else (figure(throughput.total_tok_s, " tok/s"), "strong")
    total = [dim("idle")] if is_idle(server) else [rate, dim(f"  from {throughput.source}")]
    limit = server.report.effective.get("max_running_requests")
    facts = {
        "running": figure(throughput.running) + (f"/{limit}" if limit and throughput.running is not None else ""),
        "queued": None if throughput.queued is None else figure(throughput.queued),
        "KV": None if throughput.kv_usage is None else f"{throughput.kv_usage:.0%}",
        "accept length": f"{throughput.accept_length:.2f}"
        if throughput.accept_length and not is_idle(server)
        else None,
        "decode graphs": {True: "yes", False: "NO", None: None}[throughput.graphs],
    }
    return [
        line(dim(" decode total  "), *total),
        line(dim(" per request   "), figure(throughput.per_request_tok_s or None, " tok/s")),
        [span for name, value in facts.items() if value for span in line(dim(f" {name} "), value, "  ")],
    ]


def _is_urgent(hint: str) -> bool:
    return hint.startswith(("NO GPU", "Capture began", "Its "))


def hints(texts: tuple[str, ...], width: int, limit: int | None = None) -> list[Line]:
    urgent_first = sorted(texts, key=lambda hint: not _is_urgent(hint))[:limit]
    return [
        row for hint in urgent_first for row in wrapped(hint, width, "warn" if _is_urgent(hint) else "dim", dim(" · "))
    ]


def cause_text(report: Report, width: int) -> list[Line]:
    failure = report.failure
    if failure is None:
        return []
    rows = [*wrapped(failure.summary, width, "bad"), *wrapped(" ".join(failure.details), width)]
    if failure.quote:
        place = ", ".join(filter(None, [failure.rank, f"log line {failure.line}" if failure.line else ""]))
        later = f"; {counted(failure.folded, 'later error')} left out" if failure.folded else ""
        rows.append([dim(f" First seen{': ' + place if place else ''}{later}")])
        rows += wrapped(failure.quote, width, "dim", ("  │ ", "rule"))[:3]
    return rows


def cause(report: Report, width: int) -> list[Line]:
    return [rule("Cause", width, dim(cause_name(report.cause))), *cause_text(report, width)] if report.cause else []


def _edit_text(edit: str, report: Report) -> str:
    name, _, value = edit.partition("=")
    if not value:
        return f"unset {name}"
    old = report.flags.get(snake(name))
    return f"{name} = {value}" if old is None else f"{name} {show_value(old)} → {value}"


def edits_text(fix: Fix, report: Report) -> str:
    return ", ".join(_edit_text(edit, report) for edit in fix.edits)


def _fix_lines(fix: Fix, report: Report, width: int) -> list[Line]:
    lead = dim(" · ")
    edits = edits_text(fix, report)
    if not edits:
        return wrapped(fix.why, width, lead=lead)
    if len(edits) + len(fix.why) + 5 <= width:
        return [line(lead, (edits, "accent"), dim(f"  {fix.why}"))]
    return wrapped(edits, width, "accent", lead) + wrapped(fix.why, width, "dim", "     ")


def fixes(report: Report, width: int) -> list[Line]:
    rows = [row for fix in report.fixes for row in _fix_lines(fix, report, width)]
    return [rule("Fixes", width, dim("best first; figures are estimates")), *rows] if rows else []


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
        *([rule("Hints", width)] if report.hints else []),
        *hints(report.hints, width),
    ]
