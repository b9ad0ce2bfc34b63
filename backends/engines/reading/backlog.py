"""Puts off reading the lines of a serving server that cannot change its state.

Tracebacks of single requests can fill a log. They count only if the server dies before it next makes progress.
"""

from __future__ import annotations

import re
from collections import deque
from typing import Callable

_MAX_LINES = 500
_MAX_LENGTH = 2000
_MAX_SHAPES = 1000
_DIGITS_TO_ONE = bytes.maketrans(b"0123456789", b"1" * 10)
_REQUEST_ID = re.compile(rb"[1a-f]{16,}|[1a-f]{8}(?:-[1a-f]{4}){3}-[1a-f]{12}")


class Backlog:
    """The latest lines that were put off, with their numbers."""

    def __init__(self, can_wait: Callable[[str], bool]) -> None:
        """`can_wait` says whether a line may be put off.

        Its answer is reused for all lines that differ only in digits and ids, so it sees each digit as 1.
        """
        self.lines: deque[tuple[int, str]] = deque(maxlen=_MAX_LINES)
        self._can_wait = can_wait
        self._answers: dict[bytes, bool] = {}

    def takes(self, number: int, line: str) -> bool:
        """Keeps the line for later if it can wait, and returns whether it did."""
        if len(line) > _MAX_LENGTH:
            return False
        shape = line.encode("utf-8", "replace").translate(_DIGITS_TO_ONE)
        can_wait = self._answers.get(shape)
        if can_wait is None:
            can_wait = self._answer_for(_REQUEST_ID.sub(b"1", shape))
        if can_wait:
            self.lines.append((number, line))
        return can_wait

    def _answer_for(self, shape: bytes) -> bool:
        if shape not in self._answers:
            if len(self._answers) >= _MAX_SHAPES:
                self._answers.clear()
            self._answers[shape] = self._can_wait(shape.decode())
        return self._answers[shape]
