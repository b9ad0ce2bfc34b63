"""Validation errors as messages that name the file, the line and the key, all at once."""

import difflib
from collections.abc import Iterable
from pathlib import Path

from pydantic import ValidationError

from servedeck.profiles.files import line_of


def describe_problems(error: ValidationError, path: Path, text: str, known_keys: Iterable[str]) -> list[str]:
    problems = []
    for item in error.errors(include_input=False):
        keys = tuple(part for part in item["loc"] if isinstance(part, str) and part != "[key]")
        reason = item["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
        if item["type"] == "extra_forbidden":
            close = difflib.get_close_matches(keys[-1].lower(), list(known_keys), n=1)
            reason = f"unknown key; did you mean {close[0]}?" if close else "unknown key"
        elif item["type"] == "missing":
            reason = "is missing"
        problems.append(f"{path}:{line_of(text, keys)}: {'.'.join(keys)}: {reason}")
    return problems
