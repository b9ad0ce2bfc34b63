"""Compares an engine's version with a release."""

import re

_VERSION = re.compile(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?")
_OLDEST_RELEASE = (0, 2)
"""A checkout with no tag calls itself 0.0.0 or 0.1.dev1, whatever its age."""


def is_before(version: str | None, *release: int) -> bool | None:
    """Whether `version` is older than `release`, as in `is_before("0.5.9", 1, 0)`. None if it is not known."""
    found = _VERSION.match(version or "")
    if found is None:
        return None
    numbers = tuple(int(part or 0) for part in found.groups())
    return numbers < release if numbers >= _OLDEST_RELEASE else None
