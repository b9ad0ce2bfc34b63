"""Reads an engine's argument dump: Python reprs, which are not always literals."""

from __future__ import annotations

import ast
import math
import re
import warnings
from typing import Any

from servedeck.backends.protocol.engines import Settings

MAX_DEPTH = 4
MAX_INTEGER_BITS = 1024
"""Python refuses to write a very long integer as JSON."""
_STRING_OR_MARK = re.compile(r"""'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|[\[\](){},]""")
_ENTRY = re.compile(r"""\s*['"]?(\w+)['"]?\s*[=:]\s*(.*?)\s*""", re.DOTALL)


def _as_json(value: Any) -> Any:
    """A value that comes back from JSON as it went in."""
    if isinstance(value, dict):
        return {_as_json(str(key)): _as_json(item) for key, item in value.items()}
    if isinstance(value, set):
        return _as_json(sorted(value, key=repr))
    if isinstance(value, (list, tuple)):
        return [_as_json(item) for item in value]
    if isinstance(value, str):  # JSON joins an escaped pair of surrogates
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    if isinstance(value, int):
        return value if value.bit_length() <= MAX_INTEGER_BITS else hex(value)
    if value is None or (isinstance(value, float) and math.isfinite(value)):
        return value
    return repr(value)


def _parse_value(text: str, depth: int) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _as_json(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        if text.startswith("{'") and depth < MAX_DEPTH:
            return parse_dump(text[1:], depth + 1)
        return text


def _split_entries(text: str) -> list[str]:
    entries = []
    start = 0
    level = 0
    for part in _STRING_OR_MARK.finditer(text):
        mark = part[0]
        if mark in "[({":
            level += 1
        elif mark in "])}":
            level -= 1
        if level < 0 or (mark == "," and level == 0):
            entries.append(text[start : part.start()])
            start = part.end()
        if level < 0:
            break
    return entries


def parse_dump(text: str, depth: int = 0) -> Settings:
    """`a=1, b='x')` or `'a': 1, 'b': 'x'}`, read up to the closing bracket. A value that was cut off is left out."""
    entries = (_ENTRY.fullmatch(entry.strip()) for entry in _split_entries(text))
    return {entry[1]: _parse_value(entry[2], depth) for entry in entries if entry}
