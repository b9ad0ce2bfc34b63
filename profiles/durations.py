"""Lengths of time as people write them: 500ms, 90s, 10m, 8h, 7d, or several together."""

import re

_UNIT_S = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"(\d{1,9}(?:\.\d{1,9})?|\.\d{1,9})\s*(ms|sec|min|[smhdw])\s*"


def parse_duration(text: str) -> float | None:
    """In seconds. None for anything else, a number without its unit too."""
    typed = text.strip().lower()
    if not re.fullmatch(f"(?:{_PART})+", typed, re.ASCII):
        return None
    return sum(float(number) * _UNIT_S[unit] for number, unit in re.findall(_PART, typed))
