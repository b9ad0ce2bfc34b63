"""What all exports share: cells that no spreadsheet runs as formulas, and files that are never overwritten unasked."""

import contextlib
import csv
import hashlib
import io
import math
import os
from collections.abc import Sequence
from pathlib import Path

from servedeck.profiles import locations
from servedeck.profiles.errors import ExistsError, InputError
from servedeck.profiles.files import create_numbered, create_text, write_text
from servedeck.profiles.text import visible

Row = dict[str, object]
"""A table's cells, by the name of their column."""


def _cell(value: object) -> str:
    if isinstance(value, str):
        text = visible(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # never a spreadsheet formula
    if isinstance(value, float):
        return f"{value:.6g}" if math.isfinite(value) else ""
    return "" if value is None else str(value)


def table_of(rows: list[Row], first_columns: Sequence[str] = ()) -> list[list[str]]:
    """The rows as text cells, below a first row with the columns' names."""
    columns = list(dict.fromkeys([*first_columns, *(name for row in rows for name in row)]))
    return [columns, *([_cell(row.get(name)) for name in columns] for row in rows)]


def csv_text(rows: list[Row], first_columns: Sequence[str] = ()) -> str:
    output = io.StringIO()
    csv.writer(output).writerows(table_of(rows, first_columns))
    return output.getvalue()


def _receipt(path: Path) -> Path:
    """The file that holds the digest of the last export to `path`. A mark inside the export would spoil a CSV."""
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


def write_text_export(path: Path, text: str) -> None:
    if _is_replaceable(path):
        write_text(path, text)
    else:
        try:
            create_text(path, text)
        except ExistsError:
            other = create_numbered(path, text)
            raise InputError(
                f"{path} was written by something else meanwhile, and was left as it is.",
                f"The export is in {other}.",
            ) from None
    with contextlib.suppress(InputError):  # with no receipt, the next export to this path is refused
        write_text(_receipt(path), hashlib.sha256(text.encode()).hexdigest())
