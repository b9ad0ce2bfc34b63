"""Run history and differences."""

from servedeck.backends.runs.diff import Diff
from servedeck.backends.runs.history import RunList
from servedeck.backends.runs.run import FlagChange, Run
from servedeck.profiles.values import change_text, show_value
from servedeck.tui.render.launch import PHASE_NAMES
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
    line,
    rule,
    table,
    wrapped,
)


def outcome(run: Run) -> Span:
    if run.stored.record is None:
        return "damaged", "warn"
    summary = run.summary
    if summary.state == "failed" and summary.cause and summary.cause != "unknown":
        return summary.cause, "bad"
    return summary.state, STATE_STYLES[summary.state]


def changes_text(changes: list[FlagChange]) -> str:
    return ", ".join(change_text(change.name, change.before, change.after) for change in changes)


def runs_table(run_list: RunList, width: int, utc_offset: int) -> list[Line]:
    wide = width >= 110
    rows: list[list[Cell]] = [
        heading(
            "run",
            "started" * wide,
            "profile" * wide,
            "outcome",
            "ready in",
            "tok/s",
            "by",
            "changed from the run before",
        )
    ]
    for run in run_list.runs:
        earlier = run_list.before(run) if run.stored.record else None
        what = (
            changes_text(run.changes_since(earlier)) or "nothing"
            if earlier
            else "found running" * bool(run.record.adopted)
        )
        marks = "[baseline] " * (run.number == run_list.baseline) + f"“{run.note}” " * bool(run.note)
        when = clock(run.record.started or None, utc_offset, "%m-%d %H:%M") * wide
        ready, speed = duration(run.seconds_to_ready), figure(run_list.speed(run.number))
        rows.append(
            [
                str(run.number),
                dim(when),
                run.name * wide,
                outcome(run),
                ready,
                speed,
                run.record.user or "-",
                (marks + what, "dim" * (what == "nothing" and not marks)),
            ]
        )
    return table(rows, "><<<>><<", width, shrink=[7])


def diff_lines(diff: Diff, width: int) -> list[Line]:
    rows: list[list[Cell]] = [heading("", "name", diff.a.label, diff.b.label, "")]
    for difference in diff.differences:
        quiet = difference.remark.startswith("expected")
        values = [(show_value(value), "dim" if quiet else "accent") for value in (difference.a, difference.b)]
        remark = (difference.remark, "bad" if difference.remark == "MUST AGREE" else "dim")
        rows.append([dim(difference.section), (difference.name, "dim" * quiet), *values, remark])
    lines = (
        table(rows, "<<<<<", width, shrink=[1, 2, 3, 4]) if diff.differences else [line((" No differences.", "good"))]
    )
    for label, names, style in (
        ("same", diff.same, "good"),
        ("unknown", diff.unknown, "warn"),
        ("folded", diff.folded, "dim"),
    ):
        lines += wrapped(", ".join(names), width, lead=(f" {label}: ", style))
    sides = (diff.a, diff.b)
    figures: list[list[Cell]] = [
        heading("", diff.a.label, diff.b.label),
        ["outcome", *(side.report.cause or side.report.state for side in sides)],
    ]
    figures += [
        [PHASE_NAMES[phase], *(duration(side.phase_s.get(phase)) for side in sides)]
        for phase in {**diff.a.phase_s, **diff.b.phase_s}
    ]
    figures.append(["KV tokens", *(figure(side.report.kv_tokens) for side in sides)])
    for name in ("weights", "kv", "graphs", "free_at_capture"):
        values_gib = [getattr(side.report.memory, name) for side in sides]
        figures += [[f"{name.replace('_', ' ')}, GiB", *map(figure, values_gib)]] * any(values_gib)
    return [*lines, [], rule("Times and memory", width), *table(figures, "<>>", width)]
