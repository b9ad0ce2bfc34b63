"""A server that repeats a notice of waiting, and makes no progress."""

from __future__ import annotations

from collections import deque

from servedeck.backends.engines.reading.patterns import Patterns
from servedeck.backends.protocol.masking import mask_text

REPEATS = 3
_MAX_COUNTED = 1000
WAITING = {
    "A kernel build waits for a lock. If no compiler runs, an earlier launch left the lock file behind.": Patterns(
        r"waiting for baton", r"[Ww]aiting (for|to acquire) .{0,30}\block\b"
    ),
    "A worker hangs, or is in a long kernel build.": Patterns(r"No available shared memory broadcast block"),
    "Ray lacks the GPUs that were asked for.": Patterns(r"Waiting for creating a placement group"),
    "Another node or rank has not joined.": Patterns(
        r"Waiting for \d+ local, [1-9]\d* remote", r"[Ww]aiting in store based barrier", r"client socket .* retry"
    ),
    "The scheduler does not answer.": Patterns(r"^Health check failed"),
    "A download keeps failing.": Patterns(r"Retrying in \d+s \[Retry", r"Trying to resume download"),
}
"""What each notice means when it is repeated. If several are, the first in this table is reported."""
NOTICES = Patterns(*(pattern for patterns in WAITING.values() for pattern in patterns.alternatives))


class Stalls:
    """The notices of waiting since the last progress."""

    def __init__(self) -> None:
        self._line_numbers: dict[str, deque[int]] = {}
        self._wordings: dict[str, str] = {}

    def read_line(self, text: str, line_number: int) -> None:
        if not NOTICES.search(text):
            return
        meaning = next(meaning for meaning, patterns in WAITING.items() if patterns.search(text))
        self._line_numbers.setdefault(meaning, deque(maxlen=_MAX_COUNTED)).append(line_number)
        self._wordings[meaning] = mask_text(text)[:160]

    def clear(self) -> None:
        self._line_numbers.clear()

    @property
    def has_notices(self) -> bool:
        return bool(self._line_numbers)

    def hints_since(self, line_number: int) -> list[str]:
        for meaning in WAITING:
            repeats = sum(number > line_number for number in self._line_numbers.get(meaning, ()))
            if repeats >= REPEATS:
                return [f'No progress, and this was logged {repeats} times: "{self._wordings[meaning]}". {meaning}']
        return []
