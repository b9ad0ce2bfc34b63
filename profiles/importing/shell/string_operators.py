"""`${NAME##*/}`, `${NAME//a/b}` and the like."""

import re

from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.shell.conditions import matches

_LONGEST = 4096
_LONGEST_REPLACEMENT = 100
_SLICE = re.compile(r"\s*(-?\d{1,9})(?::(\d{1,9}))?")
_PATTERN_SIGN = re.compile(r"[*?\[]")


def apply_operator(value: str, operator: str, operand: str) -> str | None:
    """None where the result is not known."""
    if operator == "%" and operand == "/":  # a mark cannot be cut in two by this one
        return value.removesuffix("/")
    if len(value) > _LONGEST or unknowns.MARK.search(value + operand):
        return None
    match operator:
        case "#" | "##" | "%" | "%%":
            return _trimmed(value, operator, operand)
        case "/" | "//":
            return _replaced(value, operand, every=operator == "//")
        case "^^" if not operand:
            return value.upper()
        case ",," if not operand:
            return value.lower()
        case ":" if bounds := _SLICE.fullmatch(operand):
            rest = value[int(bounds[1]) :]
            return rest[: int(bounds[2])] if bounds[2] else rest
    return None


def _trimmed(value: str, operator: str, pattern: str) -> str:
    cuts = range(len(value) + 1)
    for cut in cuts if operator in ("#", "%%") else reversed(cuts):
        start, end = value[:cut], value[cut:]
        removed, kept = (start, end) if operator.startswith("#") else (end, start)
        if matches(removed, pattern):
            return kept
    return value


def _replaced(value: str, operand: str, every: bool) -> str | None:
    # A slash at the start was escaped, since the pattern cannot be empty.
    operand = operand.replace("\\/", "/", 1) if operand.startswith("\\/") else operand
    rest, _, replacement = operand[1:].partition("/")
    pattern = operand[:1] + rest
    if not pattern or pattern[0] in "#%" or "\\" in operand or _PATTERN_SIGN.search(pattern):
        return None
    if len(replacement) >= _LONGEST_REPLACEMENT:
        return None
    return value.replace(pattern, replacement, -1 if every else 1)
