"""Reads the flags that llama-server accepts from its --help."""

import re
from typing import Any

from servedeck.backends.engines.catalog import LEADING_NUMBER, Catalog, Flag
from servedeck.profiles.values import scalar

_DESCRIPTION_COLUMN = 40
_SWITCH_DEFAULTS = {"enabled": True, "true": True, "disabled": False, "false": False}
_ENTRY = r"^(-{1,2}[A-Za-z].*)((?:\n(?: .*)?(?=\n|$))*)"
"""A flag's first row, and the indented rows after it."""


def read_help(output: str) -> Catalog:
    entries = re.findall(_ENTRY, output, re.MULTILINE)
    return Catalog([_read_flag(first_row, later_rows) for first_row, later_rows in entries], prefixes=False)


def _read_flag(first_row: str, later_rows: str) -> Flag:
    """The first row has the spellings, the value's name if it takes one, and the description if there is room."""
    start = re.match(r"(?:-[\w.-]+,? *)+", first_row)
    assert start
    spellings_end = len(start[0].rstrip())
    has_gap = first_row[_DESCRIPTION_COLUMN - 2 : _DESCRIPTION_COLUMN] == "  "
    value_end = _DESCRIPTION_COLUMN if has_gap and spellings_end < _DESCRIPTION_COLUMN else len(first_row)
    value = first_row[spellings_end:value_end].strip()
    description = " ".join((first_row[value_end:] + later_rows).split())
    spellings = re.findall(r"-[\w.-]+", start[0])
    long_spellings = [spelling for spelling in spellings if spelling.startswith("--")]
    name = (long_spellings or spellings)[0].lstrip("-")
    choices = re.fullmatch(r"\{(\w+(?:,\w+)+)\}", value)
    return Flag(
        name=name,
        spellings=tuple(spellings),
        field=name.replace("-", "_"),
        switch=not value,
        many=" " in value,
        type=_type_of(value, description),
        choices=tuple(choices[1].split(",")) if choices else (),
        default=_default_of(value, description),
        help=description,
        removed=description.partition(" (env:")[0] if "has been removed" in description else "",
    )


def _default_of(value: str, description: str) -> Any:
    """The default that the help states. The port gets none: releases differ, so an imported profile always names it."""
    stated = re.search(r"\(default: '?([\w.-]+)'?[,)]", description)
    if stated is None or value == "PORT":
        return None
    return scalar(stated[1]) if value else _SWITCH_DEFAULTS.get(stated[1])


def _type_of(value: str, description: str) -> str:
    if "on|off" in value:
        return "bool"
    takes_words = "'" in description or "deprecated" in description.lower()  # 'auto', or any value at all
    return LEADING_NUMBER if value in ("N", "PORT") and not takes_words else ""
