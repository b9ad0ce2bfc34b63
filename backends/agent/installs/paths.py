"""Paths on the node: those that begin with what was typed, and the usual places for models and engines."""

from __future__ import annotations

import os
import time

from servedeck.backends.agent.processes.procs import SCOPE_VARIABLE

MOST_PATHS = 200
LISTING_S = 1


def _entries(folder: str, start: str) -> list[os.DirEntry[str]]:
    """The entries that begin with `start`. Hidden ones need their dot typed. A huge folder is listed only in part."""
    deadline = time.monotonic() + LISTING_S
    found = []
    with os.scandir(folder) as entries:
        for entry in entries:
            is_hidden = entry.name.startswith(".") and not start
            if entry.name.startswith(start) and entry.name.isprintable() and not is_hidden:
                found.append(entry)
            if time.monotonic() > deadline:
                break
    return sorted(found, key=lambda entry: entry.name)[:MOST_PATHS]


def complete(typed: str) -> list[str]:
    head, slash, start = typed.rpartition("/")
    lead = head + slash
    try:
        if typed.startswith("~") and not slash:
            return [f"{typed}/"] if os.path.expanduser(typed) != typed else []
        entries = _entries(os.path.join(os.path.expanduser("~"), os.path.expanduser(lead)), start)
    except (OSError, ValueError):
        return []
    return [lead + entry.name + ("/" if os.path.isdir(entry.path) else "") for entry in entries]


def usual_places(patterns: tuple[str, ...]) -> list[str]:
    """A node of the demo or of a test has its own home, and must not find what the machine has outside it."""
    is_scoped = SCOPE_VARIABLE in os.environ
    return [os.path.expanduser(pattern) for pattern in patterns if pattern.startswith("~") or not is_scoped]
