"""Results as JSON, CSV or Markdown."""

import contextlib
import csv
import hashlib
import io
import math
import os
from pathlib import Path
from typing import Any

from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.results import AbResult, BenchResult, Level, ProbeResult, StoredResult
from servedeck.profiles import locations
from servedeck.profiles.errors import ExistsError, InputError
from servedeck.profiles.files import create_numbered, create_text, write_text
from servedeck.profiles.text import json_text, visible

Row = dict[str, object]
"""A table's cells, by the name of their column."""
FORMATS = (".json", ".csv", ".md")


def _scalars(entry: object) -> Row:
    return {name: value for name, value in encode(entry).items() if not isinstance(value, dict | list)}


def _level_row(level: Level) -> Row:
    distributions = {"ttft_ms": level.ttft_ms, "chunk_gap_ms": level.chunk_gap_ms}
    row: Row = {}
    for name, value in encode(level).items():
        if name in distributions:
            row[f"{name}_p50"] = distributions[name].p50
            row[f"{name}_p99"] = distributions[name].p99
        elif name != "sample" and not isinstance(value, dict | list):
            row[name] = value
    return row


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


def _cell(value: object) -> str:
    if isinstance(value, str):
        text = visible(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # never a spreadsheet formula
    if isinstance(value, float):
        return f"{value:.6g}" if math.isfinite(value) else ""
    return "" if value is None else str(value)


def _table(result: StoredResult) -> list[list[str]]:
    """Its first row holds the names of the columns."""
    rows = _rows(result)
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return [columns, *([_cell(row.get(name)) for name in columns] for row in rows)]


def _csv(result: StoredResult) -> str:
    output = io.StringIO()
    csv.writer(output).writerows(_table(result))
    return output.getvalue()


def _markdown_row(cells: list[str]) -> str:
    escaped = [cell.replace("|", "\\|").replace("<", "&lt;") for cell in cells]
    return f"| {' | '.join(escaped)} |"


def _sentence(result: StoredResult) -> str | None:
    if isinstance(result, AbResult):
        return result.sentence
    if isinstance(result, ProbeResult):
        return result.interpretation.sentence
    return None


def _markdown(result: StoredResult) -> str:
    columns, *rows = _table(result)
    lines = [_markdown_row(row) for row in (columns, ["---"] * len(columns), *rows)]
    remarks = [visible(remark) for remark in (_sentence(result), *(result.notes or ())) if remark]
    return "\n".join([*lines, "", *remarks]).rstrip() + "\n"


def export(result: StoredResult, suffix: str, document: dict[str, Any] | None = None) -> str:
    """`document` is the JSON to write, where a command's own has more keys than the result."""
    if suffix == ".json":
        return json_text(document or encode(result)) + "\n"
    if suffix == ".csv":
        return _csv(result)
    if suffix == ".md":
        return _markdown(result)
    raise InputError(f"Cannot export as {suffix or 'that'}.", f"End the name in {', '.join(FORMATS)}.")


def _receipt(path: Path) -> Path:
    """Holds the digest of the last export to a path. A mark inside the file would spoil a CSV."""
    return locations.state_dir() / "exports" / hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()


def _is_replaceable(path: Path) -> bool:
    """Whether a file is empty, or an earlier export that nobody has changed."""
    try:
        if not (path.is_file() and os.access(path, os.W_OK)):
            return False
        if path.stat().st_size == 0:
            return True
        digest = _receipt(path).read_bytes()
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest().encode() == digest
    except OSError:
        return False


def check_destination(path: Path) -> None:
    if os.path.lexists(path) and not _is_replaceable(path):
        raise InputError(
            f"{path} exists, and is not an export as servedeck left it.", "Choose another name, or remove the file."
        )


def write_export(path: Path | None, result: StoredResult, document: dict[str, Any] | None = None) -> None:
    if path is None:
        return
    text = export(result, path.suffix, document)
    if _is_replaceable(path):
        write_text(path, text)
    else:
        try:
            create_text(path, text)
        except ExistsError:
            other = create_numbered(path, text)
            raise InputError(
                f"{path} was written by something else during the measurement, and was left as it is.",
                f"The export is in {other}.",
            ) from None
    with contextlib.suppress(InputError):  # with no receipt, the next export to this path is refused
        write_text(_receipt(path), hashlib.sha256(text.encode()).hexdigest())
