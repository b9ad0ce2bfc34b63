"""Takes a log line by line, and passes each message to its handler. The node, the Log pane and `explain` all use it."""

from __future__ import annotations

import re
from typing import ClassVar

from servedeck.backends.engines.reading import error_lines, stalls
from servedeck.backends.engines.reading.backlog import Backlog
from servedeck.backends.engines.reading.entries import Handler, LogEntry
from servedeck.backends.engines.reading.errors import Evidence
from servedeck.backends.engines.reading.launch_tracker import LaunchTracker
from servedeck.backends.engines.reading.line_format import MAX_MESSAGE
from servedeck.backends.engines.reading.lines import Lines, plain
from servedeck.backends.engines.reading.patterns import Patterns
from servedeck.backends.engines.reading.progress_bars import FRAME
from servedeck.backends.engines.reading.rate_lines import MAX_RATE_LINE
from servedeck.backends.protocol.report import Progress, Report

_USAGE_ERROR = Patterns(error_lines.USAGE_ERROR)


class LogReader(LaunchTracker):
    """Turns a log, fed in any pieces, into a report on the last launch in it."""

    launch: ClassVar[Patterns]
    """The first line of a launch."""
    noise_marks: ClassVar[tuple[str, ...]] = ('HTTP/1.1" ',)
    """Text in routine lines, which are ignored. Lines with the first mark are dropped unparsed while serving."""
    logs_rates_in_warmup: ClassVar[bool] = False
    _handlers: ClassVar[list[Handler]]

    def __init_subclass__(cls) -> None:
        cls._handlers = [member for member in vars(cls).values() if isinstance(member, Handler)]

    def __init__(self) -> None:
        super().__init__()
        self.lines = Lines()
        self._last_line_of_launch = 0
        """The last line known to belong to this launch. Notes after it may be the next launch's, so they are kept."""
        self._backlog = Backlog(self._can_wait)
        self._has_unread_rate = False

    def on_frame(self, label: str, bar: Progress) -> None:
        """Is called for each frame of a progress bar, with the text in front of it."""

    def feed(self, text: str) -> None:
        """Reads more of the log.

        This is the hot path: while the server is serving, most lines are set aside unparsed.
        """
        is_rate_line = self.is_rate_line
        noise_mark = self.noise_marks[0]
        backlog = self._backlog
        is_serving = self.phase == "serving"
        can_defer = self._can_defer_lines()
        for line in self.lines.feed(text):
            self.line_number += 1
            if is_serving and noise_mark in line:
                continue
            may_store_raw = can_defer or (is_serving and self.errors.has_fatal)
            if may_store_raw and is_rate_line(line) and len(line) < MAX_RATE_LINE:
                self.rate_lines.lines.append((self.line_number, line))
                self._has_unread_rate = True
                backlog.lines.clear()
            elif not (can_defer and backlog.takes(self.line_number, line)):
                self._catch_up()
                self._take_line(line)
                is_serving = self.phase == "serving"
                can_defer = self._can_defer_lines()

    def skip(self, lines: int | None) -> None:
        """Notes that part of the log was skipped. None means an unknown number of lines."""
        self.finish()
        self._catch_up()
        if lines is None:
            self.is_numbered = False
        else:
            self.line_number += lines

    def finish(self) -> None:
        """Reads the last line, if it has no newline."""
        if self.lines.pending:
            self.feed("\n")

    def _can_defer_lines(self) -> bool:
        """Whether the server is serving, and its next rate line would clear every error collected so far."""
        return self.state == "ready" and self.errors.are_all_survivable and not self.lines.is_mid_line

    def _can_wait(self, line: str) -> bool:
        entries = (entry for segment in Lines().segments(line) for entry in self.entries(segment))
        return not any(self._may_change_report(entry.text) for entry in entries)

    def _may_change_report(self, text: str) -> bool:
        tables = (*self.hint_patterns.values(), *error_lines.PLATFORMS.values())
        return bool(
            self.errors.may_end_server(text)
            or self.launch.match(text)
            or FRAME.search(text)
            or error_lines.STOPPED.search(text)
            or stalls.NOTICES.search(text)
            or any(patterns.search(text) for patterns in tables)
            or any(handler.patterns.match(text) for handler in self._handlers)
        )

    def _catch_up(self) -> None:
        """Reads the lines that `feed` has set aside."""
        if self._has_unread_rate:
            self._has_unread_rate = False
            self.errors.progressed(is_serving=True)
            self.clock = next((entry.clock for _, entry in self.rate_lines.newest_first()), "") or self.clock
        line_number = self.line_number
        while self._backlog.lines:
            self.line_number, line = self._backlog.lines.popleft()
            self._take_line(line)
        self.line_number = line_number

    def _take_line(self, line: str) -> None:
        for segment in self.lines.segments(line):
            for entry in self.entries(segment):
                if entry.text.strip():
                    self._take(entry, segment)

    def _take(self, entry: LogEntry, segment: str) -> None:
        text = entry.text
        if self.launch.match(text) or (self.phase not in (None, "init") and _USAGE_ERROR.match(text)):
            self._begin_launch()
        self.clock = entry.clock or self.clock
        self._detect_platform(text)
        if self.is_rate_line(text):
            self._take_rate_line(segment)
        elif self._take_frames(text) or self._call_handler(entry):
            return
        elif not any(mark in text for mark in self.noise_marks):
            self._take_other(entry)

    def _detect_platform(self, text: str) -> None:
        if self.platform == "cuda":
            shown = (platform for platform, patterns in error_lines.PLATFORMS.items() if patterns.search(text[:400]))
            self.platform = next(shown, "cuda")

    def _begin_launch(self) -> None:
        has_ended = self.errors.has_fatal or self.errors.ends_in_exception
        if self.phase in (None, "init") and not self.flags and not has_ended:
            self.enter("init")
            return
        self.notes = {note: line for note, line in self.notes.items() if line > self._last_line_of_launch}
        self.reset()

    def _take_rate_line(self, segment: str) -> None:
        self.rate_lines.lines.append((self.line_number, segment[:MAX_RATE_LINE]))
        lacks_log_start = self.phase is None
        has_muted_ready_line = self.phase == "warmup" and not self.logs_rates_in_warmup
        if (lacks_log_start or has_muted_ready_line) and not self.errors.has_fatal:
            self.become_ready()
        self.errors.progressed(self.phase == "serving")

    def _take_frames(self, text: str) -> bool:
        """Returns whether the text holds a progress bar."""
        if "%" not in text:
            return False
        end = 0
        for frame in FRAME.finditer(text):
            label = text[end : frame.start()].strip(" :")[-200:]
            self.on_frame(label, self.bars.read_frame(frame))
            self.stalls.clear()
            end = frame.end()
        if end and text[end:].strip():
            self._take_other(LogEntry(text[end:]))
        return end > 0

    def _call_handler(self, entry: LogEntry) -> bool:
        for handler in self._handlers:
            if match := handler.patterns.match(entry.text):
                handler.method(self, match, entry.rank)
                self._last_line_of_launch = self.line_number
                if handler.shows_progress:
                    self.errors.progressed(self.phase == "serving")
                    self.stalls.clear()
                return True
        return False

    def _take_other(self, entry: LogEntry) -> None:
        """Reads a line that no handler knows: it may be an error, a hint or a sign of a stop."""
        quoted_request = error_lines.QUOTED_REQUEST.match(entry.text)
        text = quoted_request[0] if quoted_request else entry.text[:MAX_MESSAGE]
        if self.phase and error_lines.STOPPED.search(text):
            self.state = "stopped"
        is_leaving = self.state in ("stopping", "stopped") and not self.errors.has_fatal
        if is_leaving and error_lines.FATAL.search(text):
            self.state = "stopped"
        self.note(text)
        self.stalls.read_line(text, self.line_number)
        had_ended = self.errors.has_fatal or self.state == "stopped"
        line = self.line_number if self.is_numbered else None
        item = Evidence(text, line, entry.rank, self.stages.get(entry.rank) or self.phase or "")
        self.errors.read_line(item, entry.is_ordinary)
        if item.is_exception:
            self._last_line_of_launch = self.line_number
        if item.in_main_process and self._belongs_to_next_launch(item, had_ended):
            self.reset()
            self.errors.evidence = [item]
            self.errors.ends_in_exception = True
        elif is_leaving:  # errors during a shutdown are no failure
            self.errors.has_fatal = False
            self.errors.evidence = []

    def _belongs_to_next_launch(self, raised: Evidence, had_ended: bool) -> bool:
        """Whether an exception belongs to an appended launch that died before it printed its flags."""
        if raised.frame_stage == "arguments" and self.phase not in (None, "init"):
            return True
        if not had_ended or self.errors.is_consequence(raised):
            return False
        if raised.quote.startswith(("KeyboardInt", "RuntimeError", "OSError: [Errno 98")):
            return False  # the parent process reports the same launch's end
        earlier = [item.quote for item in self.errors.evidence if item is not raised]
        if raised.quote in earlier:
            return False
        return self.state == "stopped" or any(re.search("sigquit|Killed", quote, re.IGNORECASE) for quote in earlier)

    def report(self, exited: bool = False) -> Report:
        """`exited` says that the process is known to have ended, which makes its last exception count."""
        self._catch_up()
        saved = (self.bars.shards, self.bars.captures, self.phases, self.state)
        self._read_open_bar()
        try:
            return self.build_report(exited)
        finally:  # the open bar's line is read again once it is complete
            self.bars.shards, self.bars.captures, self.phases, self.state = saved

    def _read_open_bar(self) -> None:
        """Reads the unfinished last line, since a bar gets its newline only when it closes."""
        text = self.lines.pending[-MAX_MESSAGE:]
        for frame in FRAME.finditer(text):  # the time left is estimated from all frames, not only the last
            self.bars.read_frame(frame)
        for segment in text.split("\r")[-2:]:
            if frames := list(FRAME.finditer(segment)):
                self._take_frames(plain(segment[: frames[-1].end()]))
