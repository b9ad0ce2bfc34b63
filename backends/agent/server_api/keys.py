"""Finds the API keys that a running server accepts, and the path prefix of its API."""

from __future__ import annotations

from dataclasses import dataclass, field

from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.processes.command_lines import (
    NodePath,
    configured_value,
    flag_value,
    flag_values,
    read_file,
)
from servedeck.backends.protocol.engines import EngineTraits

FIRST_KEY = "accepted-key#1"
"""The name that `keys_in` gives to the first key that a server accepts."""


@dataclass(frozen=True)
class Access:
    """What a request to a server needs besides its address."""

    key: str = field(repr=False)
    prefix: str


def keys_in(argv: list[str], env: dict[str, str], node_path: NodePath, engine: EngineTraits) -> dict[str, str]:
    """Every API key that a server accepts, however it was given. They are named `accepted-key#1` and so on."""
    separator = engine.key_separator
    given = separator.join(flag_values(argv, "api-key")) if separator else configured_value(node_path, argv, "api-key")
    given = given or env.get(engine.key_variable, "")
    key_file = flag_value(argv, "api-key-file")
    rows = read_file(node_path, key_file).splitlines() if key_file else []
    keys = [*(given.split(separator) if separator else [given]), *(row for row in rows if not row.startswith("#"))]
    accepted = {f"accepted-key#{n}": key for n, key in enumerate(filter(None, map(str.strip, keys)), 1)}
    if given:
        accepted["api-key"] = given
    return accepted


def access(pid: int, engine: EngineTraits, secrets: dict[str, str]) -> Access:
    prefix = flag_value(procs.argv(pid), engine.prefix_flag) if engine.prefix_flag else None
    return Access(secrets.get(FIRST_KEY) or secrets.get("api-key", ""), prefix or "")
