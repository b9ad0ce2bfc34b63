"""Top-level keys that were typed below a table's header, where TOML makes them part of that table."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from servedeck.profiles.model import PROFILE_KEYS, Profile, Role

_HEADER = re.compile(r"""\s*\[([\w\s."'-]+)\]\s*(#.*)?""")
_HEADER_PART = re.compile(r"""\s*"[^"]*"|[^.]+""")
_BARE_KEY = re.compile(r"\s*(\w+)\s*[=.]")
_ENGINE_PROGRAM = re.compile(r"(.*/)?((sglang|vllm)(\.[\w.]+)?|llama-server)")


@dataclass(frozen=True)
class TableKey:
    """An unquoted key below a table's header. A quoted key, or one in an inline table, is taken to be meant there."""

    table: tuple[str, ...]
    name: str
    value: Any
    line: int

    def problem(self, path: Path) -> str:
        return (
            f"{path}:{self.line}: {self.name} is below [{'.'.join(self.table)}], which makes it part of that table; "
            "move it above the first table"
        )


def table_keys(text: str, document: dict[str, Any]) -> Iterator[TableKey]:
    table: tuple[str, ...] = ()
    for number, line in enumerate(text.split("\n"), 1):
        if header := _HEADER.fullmatch(line):
            table = tuple(part.strip(" \t\"'") for part in _HEADER_PART.findall(header[1]))
        elif table and (key := _BARE_KEY.match(line)):
            values = _table_at(document, table)
            if key[1] in values:
                yield TableKey(table, key[1], values[key[1]], number)


def _table_at(document: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    for name in names:
        child = document.get(name)
        document = child if isinstance(child, dict) else {}
    return document


def is_valid(model: type[BaseModel], keys: dict[str, Any]) -> bool:
    try:
        model.model_validate(keys)
    except ValidationError:
        return False
    return True


def misplaced_in_profile(path: Path, text: str, own: dict[str, Any], merged: dict[str, Any]) -> list[str]:
    """`own` is the file's own document, and `merged` has what it extends filled in."""
    problems = []
    for key in table_keys(text, own):
        if key.name not in PROFILE_KEYS:
            continue
        if key.table[0] == "roles" and len(key.table) <= 2:
            if len(key.table) == 1 or key.name not in Role.model_fields:
                problems.append(key.problem(path))
        elif key.table in (("slo",), ("launcher",)):
            problems.append(key.problem(path))
        elif _would_fit_above(key, own) and not _is_meant_there(key, merged):
            problems.append(f'{key.problem(path)}, or write "{key.name}" in quotes if it belongs there')
    return problems


def _would_fit_above(key: TableKey, own: dict[str, Any]) -> bool:
    """Whether the key would be valid at the top of the file, and is not there already."""
    if key.name in _table_at(own, key.table[:-1]):
        return False
    if key.name == "engine" and key.name in own:
        return False
    if key.name == "extends":
        return isinstance(key.value, str)
    if key.name == "unset":
        return isinstance(key.value, list)
    return is_valid(Profile, {"engine": "sglang", key.name: key.value})


def _is_meant_there(key: TableKey, merged: dict[str, Any]) -> bool:
    """Whether a key with a top-level name can also be a real member of its table."""
    table = key.table[2:] if key.table[0] == "roles" else key.table
    if table == ("env",):
        # If these two are misplaced, the launch is still the one that was meant.
        return key.name in ("description", "version")
    if table == ("flags",):
        # No engine has such a flag, but a wrapper script may.
        command = _table_at(merged, key.table[:-1]).get("command") or merged.get("command")
        words = _words(command)
        return bool(words) and not any(_ENGINE_PROGRAM.fullmatch(word) for word in words)
    if table == ("addresses",):
        parts = [merged, *_table_at(merged, ("roles",)).values()]
        return any(key.name in _words(part.get("nodes")) for part in parts if isinstance(part, dict))
    return True  # a key of a flag's JSON value


def _words(value: Any) -> list[str]:
    if isinstance(value, list):
        return [str(item) for item in value]
    return str(value or "").replace(",", " ").split()
