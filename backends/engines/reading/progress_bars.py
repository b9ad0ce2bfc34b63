"""The progress bars in a log: loading the weights' shards, and capturing graphs."""

from __future__ import annotations

import re
from dataclasses import replace

from servedeck.backends.engines.reading.numbers import parse_duration
from servedeck.backends.engines.reading.pace import Pace
from servedeck.backends.protocol.report import Progress

FRAME = re.compile(r"(\d{1,3})%(?: Completed )?\|(?:[^|]{0,400}\|)? ?(\d{1,9})/(\d{1,9}) \[([\d:]{1,12})[^\]]{0,54}\]")
"""One frame of a progress bar: percent, done, total and time so far."""
_MAX_CAPTURES = 16


class ProgressBars:
    """The latest state of one launch's bars."""

    def __init__(self) -> None:
        self.shards: Progress | None = None
        self.captures: tuple[Progress, ...] = ()
        """One bar for each kind of graph, in the order in which they began."""
        self._pace = Pace()

    def read_frame(self, frame: re.Match[str]) -> Progress:
        """Turns a match of FRAME into a bar, and counts it toward the estimate of the time left."""
        done = int(frame[2])
        total = int(frame[3])
        return Progress("", done, total, left_s=self._pace.left_s(done, total, parse_duration(frame[4])))

    def update_capture(self, bar: Progress) -> None:
        """Updates the last capture bar if it is of the same kind, and otherwise adds a new one."""
        if not self.captures or self.captures[-1].kind != bar.kind:
            self.captures = (*self.captures, bar)[-_MAX_CAPTURES:]
            return
        last = self.captures[-1]
        updated = replace(
            bar,
            size=bar.size or last.size,
            free_gib=last.free_gib if bar.free_gib is None else bar.free_gib,
            first_free_gib=last.first_free_gib or bar.free_gib,
        )
        self.captures = (*self.captures[:-1], updated)
