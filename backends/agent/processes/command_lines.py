"""Reads a running engine's flags from its command line, and from the files that the command line names."""

from __future__ import annotations

import re
from typing import Callable

from servedeck.backends.agent.processes import procs
from servedeck.backends.protocol import masking

NodePath = Callable[[str], str]
"""Turns a path as a process sees it into a path that this agent can open."""


def flag_values(argv: list[str], name: str) -> list[str]:
    """A flag's values on a command line, one for each time that it stands there."""
    values = []
    for word, following in zip(argv, [*argv[1:], ""]):
        flag, equals, attached = word.partition("=")
        if flag.startswith("--") and masking.full_flag(flag[2:]).replace("_", "-") == name:
            values.append(attached if equals else following)
    return values


def flag_value(argv: list[str], name: str) -> str | None:
    """A flag's last value, which is the one that the engine uses."""
    return next(reversed(flag_values(argv, name)), None)


def paths_of(pid: int | None) -> NodePath:
    """Resolves paths as a process does, in its own folder and container."""
    return lambda path: f"/proc/{pid}/root{path}" if path.startswith("/") else f"/proc/{pid}/cwd/{path}"


def read_file(node_path: NodePath, path: str) -> str:
    """Falls back to the plain path: another user's /proc cannot be read, but their file may be."""
    return procs.read(node_path(path)) or (procs.read(path) if path.startswith("/") else "")


def configured_value(node_path: NodePath, argv: list[str], name: str) -> str | None:
    """A flag's value from the command line, else from the engine's YAML file."""
    value = flag_value(argv, name)
    config = flag_value(argv, "config")
    if value is None and config:
        text = read_file(node_path, config)
        entry = re.search(rf"""^{name.replace("-", "[-_]")}:\s*['"]?([^\s'"]+)""", text, re.MULTILINE)
        value = entry[1] if entry else None
    return value
