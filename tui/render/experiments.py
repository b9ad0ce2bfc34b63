"""The table of experiments, with the trials that are still queued."""

from collections.abc import Sequence
from dataclasses import dataclass

from servedeck.backends.measure.table import Row, Table
from servedeck.backends.measure.table_export import answers_text, change_text, is_confirmed
from servedeck.backends.protocol.results import Metric
from servedeck.profiles.values import counted
from servedeck.tui.render.text import (
    Cell,
    Line,
    Span,
    dim,
    duration,
    figure,
    fit,
    gib,
    heading,
    joined,
    length,
    line,
    table,
    wrapped,
)

WIDE = 115
ROOM_FOR_CHART = 145
CHART_WIDTH = 15
ROOM_FOR_LABELS = 32
"""The figures take their short form sooner than leave the labels less than this."""
LEAST_REACH_PCT = 10
"""The chart spans at least this much to each side of no change, so that a small difference looks small."""
SMALLER_POOL = 0.9
"""A KV pool below this share of the profile's is marked."""
LABEL_HEADING = "Differs from the profile"
_UNITS: dict[Metric, str] = {"decode_tok_s": "tok/s", "total_tok_s": "tok/s", "ttft_ms": "ms"}
_CHANGE_STYLES = {"faster": "good", "slower": "warn"}
_ANSWER_STYLES = {"CHANGED": "bad", "accepted": "warn", "unknown": "warn", "same": ""}


@dataclass(frozen=True)
class QueuedTrial:
    label: str
    step: str = ""
    """What it is doing, once it has begun."""


def _short_count(count: int | None) -> str:
    if count is None or count < 10_000:
        return figure(count)
    return f"{count / 1000:.0f}k" if count < 1_000_000 else f"{count / 1e6:.1f}M"


def _change_cell(row: Row, is_wide: bool) -> Span:
    if row.change is None:
        return "", ""
    style = "dim" if row.problem or row.has_changed_answers else _CHANGE_STYLES.get(row.change.verdict, "")
    if is_wide:
        return change_text(row), style
    if row.change.interval is None:
        return f"{row.change.percent:+z.0f}% prov.", style
    low, high = row.change.interval
    if abs((low + high) / 2 - row.change.percent) > 1:  # a wide interval reaches further up than down
        return f"{low:+z.0f} to {high:+z.0f}%", style
    return f"{row.change.percent:+z.0f}% ±{max(1, (high - low) / 2):.0f}", style


def _chart_cell(row: Row, reach_pct: float) -> Span:
    middle = CHART_WIDTH // 2

    def place(percent: float) -> int:
        return middle + round(max(-1, min(1, percent / reach_pct)) * middle)

    cells = [" "] * CHART_WIDTH
    cells[middle] = "│"
    if row.change is None:
        return "".join(cells), "rule"
    if row.change.interval:
        low, high = map(place, row.change.interval)
        cells[low : high + 1] = "━" * (high - low + 1)
    cells[place(row.change.percent)] = "●" if row.change.interval else "○"
    return "".join(cells), "accent"


def _pool_cell(row: Row, profile: Row, is_wide: bool) -> Span:
    text = figure(row.kv_tokens) if is_wide else _short_count(row.kv_tokens)
    if row.kv_tokens and profile.kv_tokens and row.kv_tokens < SMALLER_POOL * profile.kv_tokens:
        return f"▼{text}", "warn"
    return text, ""


def _answers_cell(row: Row, is_wide: bool) -> Span:
    text = answers_text(row)
    if text == "not checked":
        return dim(text if is_wide else "-")
    return text, _ANSWER_STYLES.get(text, "")


def _figure_columns(shown: Table, rows: Sequence[Row], width: int, is_wide: bool) -> list[Line]:
    """Its heading, then a line for each row. A column that no row has a figure for is left out."""
    profile = shown.profile_row
    reach_pct = max([LEAST_REACH_PCT, *(min(100, abs(row.change.percent)) for row in rows if row.change)])
    columns: list[tuple[str, str, list[Cell]]] = [
        ("Launches" if is_wide else "n", ">", [str(len(row.values)) for row in rows]),
        (_UNITS[shown.metric], ">", [(figure(row.value), "strong") for row in rows]),
    ]
    if shown.load and shown.load.slo:
        columns.append(("Streams" if is_wide else "at", ">", [figure(row.streams) for row in rows]))
    if any(row.change for row in rows):
        columns.append(("Change", "<", [_change_cell(row, is_wide) for row in rows]))
        if is_wide and width >= ROOM_FOR_CHART:
            columns.append(("", "<", [_chart_cell(row, reach_pct) for row in rows]))
    unit = " ms" if is_wide else ""
    first_tokens: list[Cell] = [figure(round(row.ttft_ms), unit) if row.ttft_ms else "-" for row in rows]
    columns.append(("First token" if is_wide else "TTFT", ">", first_tokens))
    if any(row.kv_tokens for row in rows):
        columns.append(("KV tokens" if is_wide else "KV", ">", [_pool_cell(row, profile, is_wide) for row in rows]))
    if any(row.memory_mib for row in rows):
        columns.append(("GPU GiB" if is_wide else "GiB", ">", [gib(row.memory_mib) for row in rows]))
    columns.append(("Ready in" if is_wide else "Ready", ">", [duration(row.seconds_to_ready) for row in rows]))
    if any(answers_text(row) for row in rows):
        columns.append(("Answers", "<", [_answers_cell(row, is_wide) for row in rows]))
    cells = [heading(*(name for name, _, _ in columns)), *zip(*(cells for _, _, cells in columns), strict=True)]
    return table(cells, "".join(align for _, align, _ in columns), width, gap=2 if is_wide else 1)


def _shortened(label: str, room: int) -> str:
    """Keeps its last value, which is what tells the trials of one flag apart."""
    name, _, value = label.rpartition(" ")
    room_for_name = room - len(f"… {value}")
    if len(label) <= room or room_for_name < 4 or label.startswith("("):
        return label
    return f"{name[:room_for_name]}… {value}"


def _label(shown: Table, row: Row, with_run: bool, width: int) -> Line:
    star = " "
    if row is shown.best:
        star = "★" if is_confirmed(row) else "☆"
    cells = line((star, "good"), ("▸" if row.is_running else " ", "accent"), " ")
    if with_run:
        cells += line(dim(f"{row.latest_run.number if row.latest_run else '-':>3}  "))
    cells += line(dim("(hidden) ") if row.is_hidden else "")
    cells += line(_shortened(row.label, width - length(cells)), dim(" (beside)") if row.was_beside else "")
    return cells + line((f" ({row.problem})", "bad") if row.problem and row.values else "")


def _without_figures(shown: Table, row: Row) -> Line:
    if row.problem:
        return line((f" {row.problem}", "bad"), dim(f"  {row.error}") if row.error else "")
    return [dim(" not measured with this workload" if shown.load else " not measured yet")]


def table_lines(
    shown: Table, rows: Sequence[Row], queued: Sequence[QueuedTrial], width: int, with_runs: bool = False
) -> list[Line]:
    measured = [row for row in rows if row.values]

    def labels_within(room: int) -> list[Line]:
        title = line(dim(f"   Run  {LABEL_HEADING}" if with_runs else f"   {LABEL_HEADING}"))
        of_queued = [line("   ", _shortened(trial.label, room - 3)) for trial in queued]
        return [title, *(_label(shown, row, with_runs, room) for row in rows), *of_queued]

    longest_label = max(map(length, labels_within(width)))
    columns = _figure_columns(shown, measured, width, is_wide=width >= WIDE) if measured else [[]]
    if measured and width - length(columns[0]) <= min(longest_label, ROOM_FOR_LABELS):
        columns = _figure_columns(shown, measured, width, is_wide=False)
    figures_heading, *figures = columns
    right_parts = [figures_heading]
    right_parts += [figures.pop(0) if row.values else _without_figures(shown, row) for row in rows]
    right_parts += [[(f" {trial.step}", "accent") if trial.step else dim(" queued")] for trial in queued]
    room = width - (length(figures_heading) or width // 3) - 1
    label_width = max(12, min(longest_label + 2, room))
    pairs = zip(labels_within(label_width), right_parts, strict=True)
    return [fit([*fit(label, label_width), (" ", ""), *right], width) for label, right in pairs]


def table_caption(shown: Table) -> str:
    if shown.load is None:
        return "nothing measured yet"
    others = len(shown.loads) - 1
    return joined(str(shown.load), shown.metric_text, f"{others} more (n)" if others else "")


def _field(text: str) -> Span:
    return dim(f" {text:<9}")


def row_lines(row: Row, width: int) -> list[Line]:
    """The details of one row, for which the table has no room."""
    rows = wrapped(row.label, width, "accent", _field("set-up"))
    figures = ", ".join(f"{figure(one.value)} in run {one.launch.lead.number}" for one in reversed(row.measurements))
    if not figures:
        figures = f"run {row.runs[-1]}" if row.runs else "none yet"
    acceptance = f"acceptance length {row.accept_length:.2f}" if row.accept_length else ""
    rows += wrapped(joined(figures, acceptance, row.problem), width, "", _field("launches"))
    rows += wrapped(row.error or "", width, "bad", _field("log"))
    if row.answers:
        accepted = f" {row.accepted_by} has accepted that." if row.accepted_by else ""
        rows += wrapped(row.answers.sentence + accepted, width, "", _field("answers"))
    return rows


def experiments_lines(shown: Table, width: int) -> list[Line]:
    """The whole table, for a command's output."""
    about = f"Workload: {shown.load}. {shown.metric_text.capitalize()}" if shown.load else "Nothing measured"
    against = counted(len(shown.profile_row.values), "launch")
    marker = " SIMULATED." if shown.simulated else ""
    rows = wrapped(f"{about}, against the profile's {against}.{marker}", width)
    rows += [[], *table_lines(shown, shown.rows, (), width, with_runs=True), []]
    rows += wrapped("★ the best   ☆ the best so far, not confirmed   ▸ running   ▼ a smaller KV pool", width, "dim")
    others = [str(load) for load in shown.loads if load != shown.load]
    return rows + wrapped("; ".join(others), width, "dim", dim(" Other workloads: "))
