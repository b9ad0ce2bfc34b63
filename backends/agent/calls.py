"""One request in progress."""

from __future__ import annotations

import threading
from typing import Callable, Generic, TypeVar

Progress = TypeVar("Progress")


class Call(Generic[Progress]):
    """Lets a handler report its progress, and tells it when the operator no longer waits for it."""

    def __init__(self, progress: Callable[[Progress], None]) -> None:
        self.progress = progress
        self.cancelled = threading.Event()
