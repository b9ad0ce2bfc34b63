"""Numbers in a log's text."""

from __future__ import annotations

import math
import re

NUMBER = r"(-?\d{1,12}(?:\.\d{1,20})?)"


def parse_number(text: str, after: str) -> float | None:
    """The number that directly follows the pattern `after`."""
    found = re.search(after + NUMBER, text)
    return float(found[1]) if found else None


def finite_number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def parse_duration(text: str) -> int:
    """Seconds for a progress bar's `[H:]MM:SS`."""
    seconds = 0
    for part in text.split(":"):
        seconds = seconds * 60 + int(part or 0)
    return seconds
