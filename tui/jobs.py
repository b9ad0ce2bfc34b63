"""The status line's own content: the one long operation that a console runs at a time, and its last message."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from servedeck.profiles.errors import ServedeckError
from servedeck.tui.keymap import PaneName
from servedeck.tui.render.text import Line, line, meter

if TYPE_CHECKING:
    from servedeck.backends.measure.progress import BenchProgress

MESSAGE_S = 12
MESSAGE_OVER_JOB_S = 3


@dataclass
class Job:
    title: str
    """What it is doing, in words that the subject can follow, such as `checking the trials of`."""
    subject: str
    """The server or the node that it works on."""
    node: str
    port: int | None
    pane: PaneName
    """The pane that it was started on. Only there does escape cancel it."""
    cancel: Callable[[], object] | None = None
    outlives_console: bool = False
    text: str = ""
    done: int = 0
    total: int = 0


class Jobs:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.current: Job | None = None
        self._on_change = on_change
        self._message: Line = []
        self._message_until = 0.0

    def say(self, text: str, style: str) -> None:
        self._message = line((f" {text}", style))
        self._message_until = time.monotonic() + (MESSAGE_OVER_JOB_S if self.current else MESSAGE_S)
        self._on_change()

    def clear_message(self) -> None:
        self._message_until = 0

    def require_idle(self) -> None:
        if busy := self.current:
            way_out = f" Press esc on the {busy.pane} pane to cancel that." if busy.cancel else ""
            raise ServedeckError(f"Still {busy.title} {busy.subject}.{way_out}")

    @contextlib.contextmanager
    def running(self, job: Job, cancellable: bool) -> Iterator[Job]:
        self.require_idle()
        task = asyncio.current_task()
        job.cancel = task.cancel if task and cancellable else None
        self.current = job
        self.clear_message()
        self._on_change()
        try:
            yield job
        finally:
            self.current = None
            self._on_change()

    def progress(self, text: str, done: int = 0, total: int = 0) -> None:
        if job := self.current:
            job.text = text
            job.done = done
            job.total = total
            self._on_change()

    def show_progress(self, progress: "BenchProgress") -> None:
        self.progress(progress.text, progress.done, progress.total)

    def status_line(self) -> Line:
        if time.monotonic() < self._message_until:
            return self._message
        job = self.current
        if job is None:
            return []
        progress = line(" ", *meter(job.done / job.total, 10), f" {job.done}/{job.total}") if job.total else []
        return line((f" ▸ {job.title} {job.subject}", "accent"), *progress, f"  {job.text}")
