"""Outside text and values in a form that is safe to print: on a terminal, or as strict JSON."""

import json
import math
import re
from typing import Any

_SURROGATE = re.compile("[\ud800-\udfff]")
"""Python carries a byte that is not UTF-8 as one of these, in arguments, file names and our own files."""
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class DecimalText(str):
    """A decimal such as `0.90`, which is passed on as it was typed, and is a number in JSON."""


def _escaped(match: re.Match[str]) -> str:
    code = ord(match[0])
    if 0xDC80 <= code <= 0xDCFF:
        code -= 0xDC00  # the byte that it stands for
    return f"\\x{code:02x}" if code <= 0xFF else f"\\u{code:04x}"


def visible(text: str) -> str:
    r"""Writes out control characters and bytes that are not UTF-8, as in `\x1b`. Newlines and tabs are kept."""
    return _UNSAFE.sub(_escaped, text.replace("\r\n", "\n"))


def invalid_text_at(value: Any, key: str = "") -> str | None:
    """The dotted key of the first text in a document that is not UTF-8, if there is one."""
    if isinstance(value, str):
        return key if _SURROGATE.search(value) else None
    children = []
    if isinstance(value, list):
        children = [(key, item) for item in value]
    elif isinstance(value, dict):
        for name, item in value.items():
            child_key = f"{key}.{name}".lstrip(".")
            children += [(child_key, name), (child_key, item)]
    for child_key, child in children:
        invalid = invalid_text_at(child, child_key)
        if invalid is not None:
            return invalid
    return None


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {_strict(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, DecimalText):
        return _strict(float(value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, str):
        return _SURROGATE.sub(_escaped, value)
    return value


def json_text(document: dict[str, Any]) -> str:
    """JSON that any parser takes: a number that is not finite is null, and all text is Unicode."""
    return json.dumps(_strict(document), indent=2, default=str, allow_nan=False)
