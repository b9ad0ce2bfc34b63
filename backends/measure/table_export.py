"""The table of experiments in words and figures, and as Markdown for a pull request, CSV or JSON."""

from collections import Counter
from pathlib import PurePath

from servedeck.backends.measure.export import markdown_row
from servedeck.backends.measure.table import Row, Table
from servedeck.backends.operations.exports import csv_text
from servedeck.profiles.text import json_text, visible
from servedeck.profiles.values import counted

_COLUMNS = (
    "Streams",
    "Launches",
    "Change",
    "First token, ms",
    "KV tokens",
    "GPU memory, GiB",
    "Ready in, s",
    "Answers",
)


def change_text(row: Row) -> str:
    if row.change is None:
        return ""
    if row.change.interval is None:
        return f"{row.change.percent:+z.1f}% provisional"
    low, high = row.change.interval
    return f"{row.change.percent:+z.1f}% ({low:+z.1f} to {high:+z.1f})"


def is_confirmed(row: Row) -> bool:
    return row.change.interval is not None if row.change else len(row.values) > 1


def answers_text(row: Row) -> str:
    if row.answers is None:
        return "" if row.is_profile or not row.values else "not checked"
    if row.answers.verdict != "changed":
        return row.answers.verdict
    return "accepted" if row.accepted_by else "CHANGED"


def _number(value: float | None, decimals: int = 0) -> str:
    return "" if value is None else f"{value:,.{decimals}f}"


def _code(text: str) -> str:
    """The text as Markdown inline code, so that no flag or value is read as markup."""
    return "`" + " ".join(visible(text).replace("`", "'").split()) + "`"


def _cells(table: Table, row: Row) -> list[str]:
    label = "the profile" if row.is_profile else _code(row.label)
    if row is table.best:
        label += " (best)" if is_confirmed(row) else " (best so far)"
    if row.was_beside:
        label += " (beside the live server)"
    problem = f"{row.problem}: {_code(row.error)}" if row.error else row.problem
    return [
        label,
        _number(row.value, 1),
        _number(row.streams) if table.load and table.load.slo else "",
        str(len(row.values)),
        "; ".join(filter(None, [change_text(row), problem])),
        _number(row.ttft_ms),
        _number(row.kv_tokens),
        _number(row.memory_mib / 1024 if row.memory_mib else None, 1),
        _number(row.seconds_to_ready, 1),
        answers_text(row).replace("accepted", "changed, accepted"),
    ]


def _measured_on(table: Table) -> str:
    run = table.profile_row.latest_run
    if run is None:
        return ""
    versions = [f"{name} {version}" for name, version in run.versions.items()][:2]
    hardware = run.facts.hardware
    cards = Counter(gpu.name for gpu in hardware.gpus) if hardware else {}
    machine = [f"{count} x {name}" for name, count in cards.items()]
    if hardware and not cards:
        machine = [f"{hardware.cpus} CPUs"]
    model = run.facts.models.get("model")
    parts = [*versions, *(f"a node with {one}" for one in machine)]
    if model:
        parts.insert(0, PurePath(model.name).name)
    return f" Measured with {visible(', '.join(parts))}." if parts else ""


def markdown(table: Table) -> str:
    title = f"### Experiments on {_code(table.name) if table.name else 'a server without a profile'}"
    header = ["Differs from the profile", table.metric_text, *_COLUMNS]
    alignments = ["---", "--:", "--:", "--:", "---", "--:", "--:", "--:", "--:", "---"]
    body = [_cells(table, row) for row in table.rows]
    filled = [column for column in range(len(header)) if any(cells[column] for cells in body)]
    launches = counted(len(table.profile_row.values), "launch")
    lines = [
        f"{title} (SIMULATED)" if table.simulated else title,
        "",
        f"Workload: {_code(str(table.load)) if table.load else 'none yet'}.{_measured_on(table)}",
        "",
        *(markdown_row([cells[column] for column in filled], is_in_code=True) for cells in (header, alignments, *body)),
        "",
        f"Each change is against the profile ({launches}), with its 95% interval over launches. "
        "It is provisional until both sides have two launches.",
    ]
    if hidden := len(table.all_rows) - len(table.rows):
        lines[-1] += f" Hidden, and left out: {counted(hidden, 'set-up')}."
    if table.best and table.best.command:
        lines += ["", "To launch the best:", "", "````sh", table.best.command, "````"]
    return "\n".join(lines) + "\n"


def _csv(table: Table) -> str:
    rows: list[dict[str, object]] = []
    for row in table.rows:
        document = row.document()
        low, high = document.pop("interval_pct") or (None, None)
        cells = {name: " ".join(map(str, cell)) if isinstance(cell, list) else cell for name, cell in document.items()}
        cells |= {"interval_low_pct": low, "interval_high_pct": high, "workload": str(table.load or "")}
        rows.append({**cells, "data": "SIMULATED"} if table.simulated else cells)
    return csv_text(rows)


def export_table(table: Table, suffix: str) -> str:
    if suffix == ".json":
        return json_text(table.document()) + "\n"
    return _csv(table) if suffix == ".csv" else markdown(table)
