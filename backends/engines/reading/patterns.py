"""Tables of regular expressions for a log's lines."""

from __future__ import annotations

import re
from functools import cached_property


class Patterns:
    """Several wordings of one thing, which match as one expression.

    Each has an example line in the tests. They are compiled on first use, since a healthy log needs few of them.
    """

    def __init__(self, *alternatives: str, ignore_case: bool = False) -> None:
        self.alternatives = alternatives
        self.flags = re.IGNORECASE if ignore_case else 0

    @cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile("|".join(self.alternatives), self.flags)

    def search(self, text: str) -> re.Match[str] | None:
        return self._compiled.search(text) if self.alternatives else None

    def match(self, text: str) -> re.Match[str] | None:
        return self._compiled.match(text) if self.alternatives else None

    def count(self, text: str) -> int:
        return len(self._compiled.findall(text)) if self.alternatives else 0


def any_case(*alternatives: str) -> Patterns:
    return Patterns(*alternatives, ignore_case=True)


NO_PATTERNS = Patterns()
