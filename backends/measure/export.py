"""Results as JSON, CSV or Markdown."""

import contextlib
import csv
import hashlib
import io
import math
import os
from pathlib import Path
from typing import Any

from servedeck.profiles import locations
from servedeck.profiles.errors import ExistsError, InputError
from servedeck.profiles.files import create_numbered, create_text, write_text
from servedeck.profiles.text import json_text, visible

Json = dict[str, Any]
FORMATS = (".json", ".csv", ".md")


def _rows(result: Json) -> list[Json]:
    rows = []
    for entry in result.get("levels") or result.get("sizes") or result.get("launches") or []:
        row: Json = {"side": result["sides"][entry["side"]]} if "side" in entry else {}
        for key, value in entry.items():
            if key in ("ttft_ms", "chunk_gap_ms"):
                row |= {f"{key}_{part}": value[part] for part in ("p50", "p99")}
            elif not isinstance(value, dict | list) and key not in ("sample", "side"):
                row[key] = value
        rows.append({**row, **({"backend": result["backend"]} if "backend" in result else {})})
    return [{**row, "data": "SIMULATED"} for row in rows] if result.get("simulated") else rows


def _cell(value: Any) -> str:
    if isinstance(value, str):
        text = visible(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # never a spreadsheet formula
    if isinstance(value, float):
        return f"{value:.6g}" if math.isfinite(value) else ""
    return "" if value is None else str(value)


def export(result: Json, suffix: str) -> str:
    rows = _rows(result)
    columns = list({key: None for row in rows for key in row})
    table = [columns, *([_cell(row.get(key)) for key in columns] for row in rows)]
    if suffix == ".json":
        return json_text(result) + "\n"
    if suffix == ".csv":
        output = io.StringIO()
        csv.writer(output).writerows(table)
        return output.getvalue()
    if suffix != ".md":
        raise InputError(f"Cannot export as {suffix or 'that'}.", f"End the name in {', '.join(FORMATS)}.")
    table.insert(1, ["---"] * len(columns))
    lines = ["| " + " | ".join(cell.replace("|", "\\|").replace("<", "&lt;") for cell in row) + " |" for row in table]
    sentence = result.get("sentence") or result.get("interpretation", {}).get("sentence")
    remarks = [visible(remark) for remark in [sentence, *result.get("notes", [])] if remark]
    return "\n".join([*lines, "", *remarks]).rstrip() + "\n"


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


def write_export(path: Path | None, result: Json) -> None:
    if path is None:
        return
    text = export(result, path.suffix)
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
