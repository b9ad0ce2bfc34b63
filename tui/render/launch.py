"""A launch: its phases, its progress, its speed once it serves, and its failure."""

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.slow_phases import SUSPECTS
from servedeck.backends.nodes.phase_names import PHASE_NAMES
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.cause_names import cause_name
from servedeck.backends.protocol.readings import Work
from servedeck.backends.protocol.report import Fix, Progress, Report, Throughput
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
MOST_LAGGING_RANKS = 8
_PHASE_MARKS = {"good": "✓ ", "bad": "✗ ", "accent": "▸ "}
_RANK_STAGES = ["init", "joined", "weights", "loaded", "kv_cache", "graph_capture", "captured"]

PhaseSeconds = dict[str, float | None]


def _current_phase_style(report: Report) -> str:
    if report.phase == "serving":  # its launch went well, whatever came later
        return "good"
    return {"failed": "bad", "starting": "accent"}.get(report.state, "dim")


def _styled_phases(report: Report, seconds: PhaseSeconds, engine: Engine) -> list[tuple[str, str]]:
    """Each phase with its style: those that were entered, then those still to come. A skipped one is left out."""
    entered = list(seconds)
    if report.phase and report.phase not in entered:
        entered.append(report.phase)
    current = report.phase or "init"
    styled = [(name, _current_phase_style(report) if name == current else "good") for name in entered]
    if report.phase == "serving" or report.state in ("failed", "stopped"):
        return styled
    all_phases: list[str] = list(engine.log.landmarks)
    furthest = max((all_phases.index(name) for name in entered if name in all_phases), default=-1)
    return styled + [(name, "dim") for name in all_phases[furthest + 1 :]]


def _chain(phases: list[tuple[str, str]], seconds: PhaseSeconds, times_finished: bool) -> Line:
    spans: Line = []
    for name, style in phases:
        is_finished = style == "good"
        separator = " › " if spans else " "
        label = PHASE_NAMES[name].upper() if style in ("accent", "bad") else PHASE_NAMES[name]
        is_timed = seconds.get(name) is not None and (times_finished or not is_finished)
        time = f" {duration(seconds[name])}" if is_timed else ""
        mark = _PHASE_MARKS.get(style, "")
        spans += [(separator, "rule"), (mark, style), (label, "" if is_finished else style), dim(time)]
    return spans


def phase_chain(report: Report, seconds: PhaseSeconds, engine: Engine, width: int) -> Line:
    """The phases on one line. Where that is too long, the finished ones lose their times."""
    phases = _styled_phases(report, seconds, engine)
    whole = _chain(phases, seconds, times_finished=True)
    return whole if length(whole) <= width else _chain(phases, seconds, times_finished=False)


def phases_of(server: Server, width: int) -> Line:
    return phase_chain(server.report, server.phase_s, server.engine, width)


def phase_table(server: Server, earlier: PhaseSeconds, width: int) -> list[Line]:
    rows: list[list[Cell]] = [
        [
            (PHASE_NAMES[name], "" if style == "good" else style),
            "" if style == "dim" else duration(server.phase_s.get(name)),
            dim(f"({duration(earlier[name])})" if name in earlier else ""),
        ]
        for name, style in _styled_phases(server.report, server.phase_s, server.engine)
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
    meter_width = max(4, min(64, width - len(title) - 46))
    return line(f" {title} ", *meter((bar.done or 0) / bar.total, meter_width), *facts)


def _time_left_text(left: TimeLeft | None) -> str:
    if left is None:
        return ""
    if left.is_overdue:
        return f"This phase is taking longer than in {left.basis}."
    phase = "this phase should end soon"
    if (left.phase_s or 0) >= 1:
        phase = f"about {duration(left.phase_s)} left in this phase"
    launch = f", and {duration(left.launch_s)} until it is ready" if (left.launch_s or 0) >= 1 else ""
    return f"Based on {left.basis}: {phase}{launch}."


def _capture_texts(captures: tuple[Progress, ...]) -> list[str]:
    return [f"{bar.kind} graphs {bar.done}/{bar.total}" for bar in captures if bar.total]


def progress_lines(server: Server, left: TimeLeft | None, width: int) -> list[Line]:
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
    rows += wrapped(joined(_pool_text(report), *_capture_texts(report.captures[:-1])), width, "dim")
    if server.status.steps and report.phase in (None, "init"):
        rows.append([dim(f" {server.status.steps[-1]}")])
    return rows + (quiet_lines(server, width) if (server.quiet_s or 0) >= QUIET_S else [])


def launch_lines(server: Server, left: TimeLeft | None, most_hints: int, width: int) -> list[Line]:
    chain = phases_of(server, width)
    doing = progress_lines(server, left, width) if server.state == "starting" else []
    return [chain, *doing, *hint_lines(server.report.hints, width, most_hints)]


def _work_text(work: Work) -> str:
    signs = [f"CPU {work.cpu_pct}%", f"disk {work.read_mb_s} MB/s"]
    if work.compilers:
        signs.append(f"compiling ({', '.join(work.compilers)})")
    if work.gpu_mib:
        signs.append(f"GPU memory {work.gpu_mib:+,} MiB")
    is_busy = work.cpu_pct > 5 or work.read_mb_s or work.compilers or work.gpu_mib
    return f"{'still working' if is_busy else 'and it looks idle'}: {', '.join(signs)}"


def quiet_lines(server: Server, width: int) -> list[Line]:
    """For a launch that has logged nothing for a while."""
    work = server.reading.work
    ranks = server.report.ranks
    furthest = max(map(_RANK_STAGES.index, ranks.values()), default=0)
    lagging = [rank for rank, stage in ranks.items() if _RANK_STAGES.index(stage) < furthest]
    text = f"Quiet for {duration(server.quiet_s)}"
    text += f", {_work_text(work)}." if work else "."
    if lagging:
        text += f" Ranks that lag: {', '.join(lagging[:MOST_LAGGING_RANKS])}."
    rows = wrapped(text, width, "warn")
    if suspects := SUSPECTS.get(server.report.phase or "init"):
        rows += wrapped(f"Usual causes: {suspects}.", width, "dim")
    return rows


def _pool_text(report: Report) -> str:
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


def _load_facts(server: Server, throughput: Throughput) -> dict[str, str]:
    facts = {"running": figure(throughput.running)}
    limit = server.report.effective.get("max_running_requests")
    if limit and throughput.running is not None:
        facts["running"] += f"/{limit}"
    if throughput.queued is not None:
        facts["queued"] = figure(throughput.queued)
    if throughput.kv_usage is not None:
        facts["KV"] = f"{throughput.kv_usage:.0%}"
    if throughput.accept_length and not is_idle(server):
        facts["accept length"] = f"{throughput.accept_length:.2f}"
    if throughput.graphs is not None:
        facts["decode graphs"] = "yes" if throughput.graphs else "NO"
    return facts


def rate_lines(server: Server) -> list[Line]:
    """A ready server's load of this moment, for the command line."""
    throughput = server.report.throughput
    if throughput is None:
        return [[dim(" No rate can be read from its log or its counters.")]]
    rate = dim("measuring") if throughput.total_tok_s is None else (figure(throughput.total_tok_s, " tok/s"), "strong")
    total = [dim("idle")] if is_idle(server) else [rate, dim(f"  from {throughput.source}")]
    return [
        line(dim(" decode total  "), *total),
        line(dim(" per request   "), figure(throughput.per_request_tok_s or None, " tok/s")),
        [
            span
            for name, value in _load_facts(server, throughput).items()
            for span in line(dim(f" {name} "), value, "  ")
        ],
    ]


def _is_urgent(hint: str) -> bool:
    """Hints are plain text, so the ones that threaten the server are known by their first words."""
    return hint.startswith(("NO GPU", "Capture began", "Its "))


def hint_lines(texts: tuple[str, ...], width: int, limit: int | None = None) -> list[Line]:
    urgent_first = sorted(texts, key=lambda hint: not _is_urgent(hint))[:limit]
    return [
        row for hint in urgent_first for row in wrapped(hint, width, "warn" if _is_urgent(hint) else "dim", dim(" · "))
    ]


def cause_lines(report: Report, width: int) -> list[Line]:
    failure = report.failure
    if failure is None:
        return []
    rows = [*wrapped(failure.summary, width, "bad"), *wrapped(" ".join(failure.details), width)]
    if failure.quote:
        place = ", ".join(filter(None, [failure.rank, f"log line {failure.line}" if failure.line else ""]))
        later = f"; {counted(failure.folded, 'later error')} left out" if failure.folded else ""
        first_seen = f"First seen: {place}" if place else "First seen"
        rows.append([dim(f" {first_seen}{later}")])
        rows += wrapped(failure.quote, width, "dim", ("  │ ", "rule"))[:3]
    return rows


def cause_section(report: Report, width: int) -> list[Line]:
    return [rule("Cause", width, dim(cause_name(report.cause))), *cause_lines(report, width)] if report.cause else []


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


def fixes_section(report: Report, width: int) -> list[Line]:
    rows = [row for fix in report.fixes for row in _fix_lines(fix, report, width)]
    return [rule("Fixes", width, dim("best first; figures are estimates")), *rows] if rows else []


def _memory_lines(report: Report, width: int) -> list[Line]:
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


def report_lines(report: Report, seconds: PhaseSeconds, engine: Engine, width: int) -> list[Line]:
    """A whole launch, for `explain` and for a past run."""
    chain = phase_chain(report, seconds, engine, width)
    rate = f"last rate {figure(report.throughput.total_tok_s, ' tok/s')}" if report.throughput else ""
    rows = [chain] if chain else []
    rows += wrapped(joined(_pool_text(report), *_capture_texts(report.captures), rate), width)
    rows += _memory_lines(report, width)
    rows += cause_section(report, width)
    rows += fixes_section(report, width)
    if report.hints:
        rows += [rule("Hints", width), *hint_lines(report.hints, width)]
    return rows
