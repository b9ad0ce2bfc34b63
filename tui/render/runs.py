"""The table of runs, and one run in detail."""

from servedeck.backends.nodes.phase_names import PHASE_NAMES
from servedeck.backends.protocol.cause_names import cause_name
from servedeck.backends.protocol.launchers import SHORT_DIGEST
from servedeck.backends.runs.lookup import RunList
from servedeck.backends.runs.run import FlagChange, Run
from servedeck.tui.render.launch import report_lines
from servedeck.tui.render.predicted import predicted_lines
from servedeck.tui.render.text import (
    STATE_STYLES,
    Cell,
    Line,
    Span,
    clock,
    dim,
    duration,
    figure,
    heading,
    joined,
    line,
    rule,
    table,
    wrapped,
)

WIDE = 110


def outcome(run: Run) -> Span:
    if run.stored.record is None:
        return "damaged", "warn"
    summary = run.summary
    if summary.state == "failed" and summary.cause and summary.cause != "unknown":
        return cause_name(summary.cause), "bad"
    return summary.state, STATE_STYLES[summary.state]


def changes_text(changes: list[FlagChange]) -> str:
    return ", ".join(map(str, changes))


def _what_changed(run_list: RunList, run: Run) -> Span:
    earlier = run_list.before(run) if run.stored.record else None
    changes = changes_text(run.changes_since(earlier)) if earlier else ""
    marks = ["[baseline]" if run.number == run_list.baseline else "", f"“{run.note}”" if run.note else ""]
    if text := " ".join(filter(None, [*marks, changes])):
        return text, ""
    if earlier:
        return dim("nothing")
    return dim("found running" if run.record.adopted else "")


def runs_table(run_list: RunList, width: int, utc_offset: int, names_servers: bool = True) -> list[Line]:
    names = ["run", "started", "profile", "port", "outcome", "ready in", "tok/s", "by", "changed from the run before"]
    left_out = set() if names_servers else {"profile", "port"}
    if width < WIDE:
        left_out |= {"started", "by"}
    if width < WIDE and not any(run_list.speed(run.number) for run in run_list.runs):
        left_out.add("tok/s")
    names = [name for name in names if name not in left_out]
    rows = [heading(*names)]
    for run in run_list.runs:
        cells: dict[str, Cell] = {
            "run": str(run.number),
            "started": dim(clock(run.record.started or None, utc_offset, "%m-%d %H:%M")),
            "profile": f"{run.name} {run.record.role}".strip() or "-",
            "port": str(run.port or "-"),
            "outcome": outcome(run),
            "ready in": duration(run.seconds_to_ready),
            "tok/s": figure(run_list.speed(run.number)),
            "by": run.record.user or "-",
            "changed from the run before": _what_changed(run_list, run),
        }
        rows.append([cells[name] for name in names])
    align = "".join(">" if name in ("run", "port", "ready in", "tok/s") else "<" for name in names)
    return table(rows, align, width, shrink=[len(names) - 1])


def speed_caption(run_list: RunList) -> str:
    """A run that was measured under another load has no figure in the column."""
    return f"tok/s: {run_list.load}" if run_list.load else ""


def _origin_lines(run: Run, utc_offset: int, width: int) -> list[Line]:
    when = clock(run.record.started or None, utc_offset, "%Y-%m-%d %H:%M:%S")
    how = "Found running, and started" if run.record.adopted else "Started"
    launcher = run.record.launcher
    where = f", in {launcher.title} {launcher.target}" if launcher else ""
    if run.status.instance and run.status.instance.image_digest:
        where += f" from image {run.status.instance.image_digest[:SHORT_DIGEST]}"
    who = run.record.user or "an unknown user"
    return wrapped(f"{how} {when} by {who}, on port {run.port}{where}. {run.note}", width)


def run_brief_lines(run: Run, earlier: Run | None, utc_offset: int, width: int) -> list[Line]:
    if run.stored.record is None:
        return wrapped("Its record is damaged, or from a newer servedeck.", width, "warn")
    summary = run.summary
    phases = [f"{PHASE_NAMES.get(name, name)} {duration(seconds)}" for name, seconds in summary.phase_s.items()]
    pool = f"KV pool {summary.kv_tokens:,} tokens" if summary.kv_tokens else ""
    rows = _origin_lines(run, utc_offset, width)
    if earlier:
        rows += wrapped(
            changes_text(run.changes_since(earlier)), width, "accent", dim(f" Since run {earlier.number}: ")
        )
    rows += wrapped(joined(*phases, pool), width, "dim")
    return rows + wrapped(" ".join(run.process.argv), width, "dim")


def run_lines(run: Run, command: str, utc_offset: int, width: int) -> list[Line]:
    """The run must have been opened, so that it has its report."""
    assert run.report and run.engine
    rows = [line(" ", outcome(run)), *_origin_lines(run, utc_offset, width)]
    rows += report_lines(run.report, run.summary.phase_s, run.engine, width)
    if predicted := predicted_lines(run.record.predicted, run.report, width):
        rows += [rule("Memory", width), *predicted]
    return [*rows, rule("Command", width), *wrapped(command, width, "dim")]
