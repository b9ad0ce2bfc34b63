"""Flags whose value is a JSON object, such as vLLM's `speculative-config`."""

import json
from typing import Any

from servedeck.backends.protocol.engines import Settings
from servedeck.profiles.values import MAX_DEPTH, is_reference


def as_table(value: Any) -> dict[str, Any] | None:
    """The table that a value is, or holds as JSON text. None for anything else, a reference to a secret included."""
    try:
        table = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    return table if isinstance(table, dict) and not is_reference(table) else None


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base` with `changes` applied. A table that both have is merged in turn."""
    result = dict(base)
    for key, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if is_nested else value
    return result


def json_flag(settings: Settings, field: str) -> dict[str, Any]:
    """A flag's value, whether it was given as JSON text, as a table, or key by key as in `--flag.key value`."""
    table = as_table(settings.get(field)) or {}
    for name, value in settings.items():
        head, *keys = name.split(".")
        if head != field or not keys:
            continue
        change = as_table(value) or value
        for key in reversed(keys[:MAX_DEPTH]):
            change = {key: change}
        table = merged(table, change)
    return table
