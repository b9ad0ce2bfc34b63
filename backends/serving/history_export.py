"""A history as CSV or JSON."""

from datetime import datetime, timedelta, timezone
from typing import Any

from servedeck.backends.operations.exports import Row, csv_text
from servedeck.backends.serving.history import History, sample_document
from servedeck.profiles.text import json_text

FORMATS = (".csv", ".json")
_PARTS = ("mean", "p50", "p95", "p99", "samples")


def _sample_cells(document: dict[str, Any]) -> Row:
    cells: Row = {}
    for name, value in document.items():
        if name == "gpus":
            for gpu in value:
                cells |= {f"gpu{gpu['index']}_{key}": figure for key, figure in gpu.items() if key != "index"}
        elif name.endswith("_ms"):
            cells |= {f"{name}_{part}": value[part] if value else None for part in _PARTS}
        elif name not in ("time", "start", "basis"):
            cells[name] = value
    return cells


def _csv(history: History) -> str:
    """One table in the order of time. Its column `kind` tells samples from gaps and events."""
    zone = timezone(timedelta(seconds=history.utc_offset))

    def row(start: float, end: float, kind: str, cells: Row) -> tuple[float, Row]:
        times = [datetime.fromtimestamp(moment, zone).isoformat(timespec="seconds") for moment in (end, start)]
        marked: Row = {"data": "SIMULATED"} if history.simulated else {}
        return start, {"time": times[0], "start": times[1], "kind": kind, **cells, **marked}

    rows = [
        row(period.start, period.end, "sample", _sample_cells(sample_document(period))) for period in history.periods
    ]
    columns = list(
        dict.fromkeys(["time", "start", "kind", *(name for _, cells in rows for name in cells), "run", "message"])
    )
    rows += [row(gap.start, gap.end, "gap", {}) for gap in history.gaps]
    rows += [row(one.time, one.time, one.kind, {"run": one.run, "message": one.message}) for one in history.events]
    return csv_text([cells for _, cells in sorted(rows, key=lambda timed: timed[0])], columns)


def history_text(history: History, suffix: str) -> str:
    return _csv(history) if suffix == ".csv" else json_text(history.document()) + "\n"
