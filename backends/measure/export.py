"""Results as JSON, CSV or Markdown."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from servedeck.backends.measure.capacity import capacity_sentences
from servedeck.backends.operations.exports import Row, csv_text, table_of, write_text_export
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.probe_results import ProbeResult
from servedeck.backends.protocol.results import AbResult, BenchResult, Level, StoredResult
from servedeck.profiles.errors import InputError
from servedeck.profiles.text import json_text, visible

FORMATS = (".json", ".csv", ".md")
_NOT_COLUMNS = ("sample", "e2e_ms", "request_tpot_ms", "late_ms", "attainment_interval_pct", "misses")


def _scalars(entry: object) -> Row:
    return {name: value for name, value in encode(entry).items() if not isinstance(value, dict | list)}


def _level_row(level: Level) -> Row:
    """A level's cells.

    Columns that were added after the first release go last, so that the others keep their places.
    """
    row: Row = {}
    added_columns: Row = {}
    for name, value in encode(replace(level, timings=None)).items():
        if name in ("ttft_ms", "chunk_gap_ms"):
            row |= {f"{name}_{figure}": value[figure] for figure in ("p50", "p99")}
            added_columns |= {f"{name}_{figure}": value[figure] for figure in ("mean", "p95")}
        elif name in ("e2e_ms", "request_tpot_ms") and value:
            added_columns |= {f"{name}_{figure}": value[figure] for figure in ("mean", "p50", "p95", "p99")}
        elif name in ("rate", "attainment_pct", "goodput_rps"):
            if value is not None:
                added_columns[name] = value
        elif name not in _NOT_COLUMNS and not isinstance(value, dict | list):
            row[name] = value
    return row | added_columns


def _rows(result: StoredResult) -> list[Row]:
    if isinstance(result, BenchResult):
        rows = [_level_row(level) for level in result.levels]
    elif isinstance(result, AbResult):
        rows = [{**_scalars(launch), "side": result.sides[launch.side]} for launch in result.launches]
    else:
        rows = [{**_scalars(size), "backend": result.backend} for size in result.sizes]
    if result.simulated:
        return [{**row, "data": "SIMULATED"} for row in rows]
    return rows


def markdown_row(cells: list[str], is_in_code: bool = False) -> str:
    """With `is_in_code`, the caller has put any `<` between backticks, where it needs no escape."""
    escaped = [cell.replace("|", "\\|") for cell in cells]
    if not is_in_code:
        escaped = [cell.replace("<", "&lt;") for cell in escaped]
    return f"| {' | '.join(escaped)} |"


def _sentence(result: StoredResult) -> str | None:
    if isinstance(result, AbResult):
        answers = result.answers.sentence if result.answers else None
        return " ".join(filter(None, [result.sentence, answers]))
    if isinstance(result, ProbeResult):
        return result.interpretation.sentence
    return " ".join(capacity_sentences(result))


def _markdown_table(result: StoredResult) -> list[str]:
    columns, *rows = table_of(_rows(result))
    return [markdown_row(row) for row in (columns, ["---"] * len(columns), *rows)]


def _markdown(result: StoredResult) -> str:
    remarks = [visible(remark) for remark in (_sentence(result), *(result.notes or ())) if remark]
    lines = [*_markdown_table(result), "", *remarks]
    if isinstance(result, AbResult) and result.sweep:
        lines += ["", "The trials that chose B, one launch each:", "", *_markdown_table(result.sweep)]
    return "\n".join(lines).rstrip() + "\n"


def export(result: StoredResult, suffix: str, document: dict[str, Any] | None = None) -> str:
    """`document` is the JSON to write, where a command's own has more keys than the result."""
    if suffix == ".json":
        return json_text(document or encode(result)) + "\n"
    if suffix == ".csv":
        return csv_text(_rows(result))
    if suffix == ".md":
        return _markdown(result)
    raise InputError(f"Cannot export as {suffix or 'that'}.", f"End the name in {', '.join(FORMATS)}.")


def write_export(path: Path | None, result: StoredResult, document: dict[str, Any] | None = None) -> None:
    if path:
        write_text_export(path, export(result, path.suffix, document))
