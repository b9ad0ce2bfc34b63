"""What every engine's log reader shares. The live view and `explain` both use it."""

from __future__ import annotations

import calendar
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Callable, ClassVar, NamedTuple

from servedeck.backends.engines.reading import causes
from servedeck.backends.engines.reading.faults import Evidence, FailurePatterns, Faults
from servedeck.backends.engines.reading.lines import Lines, plain, unwrap
from servedeck.backends.protocol.masking import mask_json, mask_text
from servedeck.backends.protocol.report import Failure, Memory, Progress, Report, Stage, Traffic
from servedeck.backends.protocol.states import Phase, State

FRAME = re.compile(
    r"(\d{1,3})%(?: Completed )?\|(?:[^|]{0,400}\|)? ?(\d{1,9})/(\d{1,9}) \[[\d:]+(?:<([\d:]{1,12}|\?))?[^\]]{0,40}\]"
)
_USAGE_ERROR = re.compile(causes.USAGE_ERROR)


class LogEntry(NamedTuple):
    """One message of a log, without its header."""

    text: str
    rank: str = ""
    clock: str = ""
    ordinary: bool = False
    """A log record of its own, as against raw or error output."""


Handler = Callable[[Any, "re.Match[str]", str], None]


def on(pattern: str, progress: bool = True) -> Callable[[Handler], Handler]:
    """Marks a method as the handler of the messages that begin with a pattern. It gets the match and the rank."""

    def mark(handler: Handler) -> Handler:
        handler.__dict__["handles"] = (re.compile(pattern), progress)
        return handler

    return mark


def pairs(text: str) -> dict[str, str]:
    return {name.strip(): value for name, _, value in (part.rpartition(": ") for part in text.split(", "))}


def wall_clock(clock: str) -> float | None:
    """Seconds for `[YYYY-]MM-DD HH:MM:SS`, taken as UTC since the log names no zone."""
    try:
        return calendar.timegm((2024, *map(int, re.findall(r"\d+", clock)))[-6:])
    except ValueError:
        return None


class LogReader:
    """Feed it text in any pieces; `report` says the same for the same text. The last launch in a log counts."""

    engine: ClassVar[str]
    failure_patterns: ClassVar[FailurePatterns]
    header: ClassVar[re.Pattern[str]]
    launch: ClassVar[re.Pattern[str]]
    rate_marks: ClassVar[tuple[str, str]]
    """Two substrings of the periodic lines, which are set aside unparsed while serving."""
    noise_marks: ClassVar[tuple[str, ...]] = ('HTTP/1.1" ',)
    names_processes: ClassVar[bool] = False
    hint_rules: ClassVar[causes.Rules[str]]
    note_pattern: ClassVar[re.Pattern[str]]
    _handlers: ClassVar[list[tuple[re.Pattern[str], bool, Handler]]]

    def __init_subclass__(cls) -> None:
        cls._handlers = [(*method.handles, method) for method in vars(cls).values() if hasattr(method, "handles")]

    def __init__(self) -> None:
        self.lines = Lines()
        self.count = 0
        self.numbered = True
        self.clock = ""
        self.notes: dict[str, int] = {}
        self._own_line = 0
        """The last line that surely belongs to this launch. The next one's notes come before its own first line."""
        self.reset()

    def reset(self) -> None:
        self.state: State = "unknown"
        self.version: str | None = None
        self.flags: dict[str, Any] = {}
        self.derived: dict[str, Any] = {}
        self.given: dict[str, Any] = {}
        self.kv_tokens: int | None = None
        self.shards: Progress | None = None
        self.captures: tuple[Progress, ...] = ()
        self.phases: tuple[tuple[Phase, str], ...] = ()
        self.stages: dict[str, Stage] = {}
        self.hints: dict[str, None] = {}
        self.rate_lines: deque[tuple[int, str]] = deque(maxlen=256)
        self.failed_transfers: deque[tuple[int, str, str, str]] = deque(maxlen=32)
        self.faults = Faults(self.failure_patterns)

    @property
    def phase(self) -> Phase | None:
        return self.phases[-1][0] if self.phases else None

    @classmethod
    def records(cls, segment: str) -> Iterator[LogEntry]:
        """The messages in a segment: another process's record can be glued onto a progress frame."""
        text, process = unwrap(segment)
        process = process if cls.names_processes else ""
        header = cls.header.search(text, 0, 4000 if "%" not in text[:200] else len(text))
        if header and header.start() and ("%" in text[: header.start()] or text.startswith("..")):
            yield LogEntry(text[: header.start()], process)
        yield cls.record(header, text[header.end() :], process) if header else LogEntry(text, process)

    @classmethod
    def record(cls, header: re.Match[str], text: str, process: str) -> LogEntry:
        raise NotImplementedError

    def seconds(self, clock: str) -> float | None:
        return wall_clock(clock)

    def age(self, at: float, local_now: float, uptime: float) -> float:
        """How long ago a time on the log's clock was."""
        return local_now - at

    def on_frame(self, label: str, bar: Progress) -> None:
        """One frame of a progress bar."""

    def memory(self) -> Memory:
        raise NotImplementedError

    def traffic(self) -> Traffic | None:
        raise NotImplementedError

    def generated(self, text: str) -> bool:
        """Whether a periodic line shows that tokens were generated."""
        return False

    def moved_on(self, line: int) -> bool:
        """Whether the server shows in some other way that it has worked since a line."""
        return False

    def transfer_failed(self, text: str, rank: str, request_id: str) -> None:
        """Note a failed KV transfer. Where the pattern finds no request, the time tells them apart."""
        request = re.search(request_id, text)
        self.failed_transfers.append((self.count, rank, request[0] if request else self.clock, text[:600]))

    def request_failure(self) -> Failure | None:
        """KV transfers have failed for several requests since the last generated token."""
        if not self.failed_transfers:
            return None
        last = next((line for line, record in self.recent() if self.generated(record.text)), 0)
        failures = [entry for entry in self.failed_transfers if entry[0] > last]
        if len({entry[2] for entry in failures}) < 2 or self.moved_on(failures[-1][0]):
            return None
        line, rank, _, text = failures[0]
        text = mask_text(text)
        return Failure(
            "kv_transfer_failure", text, text, line if self.numbered else None, rank, "serving", len(failures) - 1
        )

    def computed_hints(self, traffic: Traffic | None) -> list[str]:
        return []

    def feed(self, text: str) -> None:
        first, second = self.rate_marks
        noise, quick = self.noise_marks[0], self._is_quiet()
        for line in self.lines.feed(text):
            self.count += 1
            if quick and first in line and second in line and len(line) < 2000:
                self.rate_lines.append((self.count, line))
            elif not (quick and noise in line):
                self._line(line)
                quick = self._is_quiet()

    def skip(self, lines: int | None) -> None:
        """Part of the log is passed over."""
        self.finish()
        self.count += lines or 0
        self.numbered = self.numbered and lines is not None

    def finish(self) -> None:
        if self.lines.pending:
            self.feed("\n")

    def _is_quiet(self) -> bool:
        return self.phase == "serving" and (self.faults.fatal or not self.faults.evidence)

    def _line(self, line: str) -> None:
        for segment in self.lines.segments(line):
            for record in self.records(segment):
                if record.text.strip():
                    self._take(record, segment)

    def _take(self, record: LogEntry, segment: str) -> None:
        text = record.text
        if self.launch.match(text) or (_USAGE_ERROR.match(text) and self.phase not in (None, "init")):
            self._relaunch(text)
        self.clock = record.clock or self.clock
        if all(mark in text for mark in self.rate_marks):
            self._rate_line(segment)
        elif not self._frames(text) and not self._handle(record) and not any(m in text for m in self.noise_marks):
            self._other(record)

    def _relaunch(self, text: str) -> None:
        if self.phase in (None, "init") and not self.flags and not self.faults.fatal and not self.faults.suspect:
            self.enter("init")
            return
        self.notes = {note: line for note, line in self.notes.items() if line > self._own_line}
        self.reset()

    def _rate_line(self, segment: str) -> None:
        self.rate_lines.append((self.count, segment[:2000]))
        if self.phase is None:  # a log whose beginning is cut off
            self.become_ready()
        self.faults.progressed(self.phase == "serving")

    def _frames(self, text: str) -> bool:
        position = 0
        for frame in FRAME.finditer(text) if "%" in text else ():
            parts = [int(part or 0) for part in frame[4].split(":")] if frame[4] not in (None, "?") else []
            left = sum(part * 60**power for power, part in enumerate(reversed(parts))) if parts else None
            label = text[position : frame.start()].strip(" :")[-200:]
            self.on_frame(label, Progress("", int(frame[2]), int(frame[3]), left_s=left))
            position = frame.end()
        if position and text[position:].strip():
            self._other(LogEntry(text[position:]))
        return position > 0

    def _handle(self, record: LogEntry) -> bool:
        for pattern, progress, handler in self._handlers:
            if match := pattern.match(record.text):
                handler(self, match, record.rank)
                self._own_line = self.count
                if progress:
                    self.faults.progressed(self.phase == "serving")
                return True
        return False

    def _other(self, record: LogEntry) -> None:
        text = echo[0] if (echo := causes.ECHO.match(record.text)) else record.text[:4000]
        if causes.STOPPED.search(text) and self.phase:
            self.state = "stopped"
        leaving = self.state in ("stopping", "stopped") and not self.faults.fatal
        if leaving and causes.FATAL.search(text):
            self.state = "stopped"
        self.note(text)
        before = (self.faults.fatal or self.state == "stopped", [item.quote for item in self.faults.evidence])
        stage = self.stages.get(record.rank) or self.phase or ""
        raised = self.faults.see(
            Evidence(text, self.count if self.numbered else None, record.rank, stage), record.ordinary
        )
        self._own_line = self.count if raised else self._own_line
        if raised and raised.main_process and self._begins_anew(raised, *before):
            self.reset()
            self.faults.evidence, self.faults.suspect = [raised], True
        elif leaving:
            self.faults.fatal = False
            self.faults.evidence = []

    def _begins_anew(self, raised: Evidence, has_ended: bool, earlier: list[str]) -> bool:
        """An appended launch that died before it printed its flags."""
        if raised.framed == "arguments" and self.phase not in (None, "init"):
            return True
        if (
            not has_ended
            or self.faults.is_consequence(raised)
            or raised.quote in earlier
            or raised.quote.startswith("KeyboardInt")
        ):
            return False
        ended = self.state == "stopped" or any(re.search("sigquit|Killed", quote, re.IGNORECASE) for quote in earlier)
        return ended and not re.match("RuntimeError|OSError: .Errno 98", raised.quote)

    def note(self, text: str) -> None:
        self.hints.update((hint, None) for hint, pattern in self.hint_rules if pattern.search(text))
        if self.note_pattern.search(text):
            if self.state == "ready" and not self.faults.fatal:
                return
            self.notes[mask_text(text[:400])] = self.count
            if len(self.notes) > 40:
                del self.notes[next(iter(self.notes))]

    def enter(self, phase: Phase, rank: str | None = None, stage: Stage = "") -> None:
        if rank is not None and len(self.stages) < 4096:
            self.stages[rank] = stage or phase
        if self.faults.fatal or self.phase in (phase, "serving") or len(self.phases) > 500:
            return
        self.phases += ((phase, self.clock),)
        self.state = "starting" if self.state == "unknown" else self.state

    def become_ready(self) -> None:
        self.enter("serving")
        self.stages.clear()
        self.state = "ready" if self.state == "starting" and self.phase == "serving" else self.state

    def set_flags(self, flags: dict[str, Any]) -> None:
        self.flags = {**self.flags, **mask_json(flags)}

    def show_shards(self, bar: Progress) -> None:
        self.shards = replace(bar, kind="shards")
        if self.phase is None:
            self.enter("weights")

    def show_capture(self, bar: Progress) -> None:
        """Update the capture bar of this kind, or begin the next one."""
        last = self.captures[-1] if self.captures else None
        if last and last.kind == bar.kind:
            bar = replace(bar, first_free_gib=last.first_free_gib or bar.free_gib, size=bar.size or last.size)
            self.captures = (*self.captures[:-1], replace(bar, free_gib=last.free_gib) if bar.free_gib is None else bar)
        else:
            self.captures = (*self.captures[-15:], bar)

    def recent(self) -> Iterator[tuple[int, LogEntry]]:
        """The periodic lines with their line numbers, newest first."""
        for number, line in reversed(self.rate_lines):
            for segment in reversed(Lines().segments(line)):
                for record in self.records(segment):
                    if self.rate_marks[0] in record.text:
                        yield number, record

    def _failure(self, exited: bool) -> Failure | None:
        if self.state in ("stopping", "stopped") and not self.faults.fatal and not self.faults.evidence:
            return None
        return self.faults.failure(self.phase == "serving", exited)

    def report(self, exited: bool = False) -> Report:
        saved = self.shards, self.captures, self.phases, self.state
        for segment in self.lines.pending[-4000:].split("\r")[-2:]:  # a bar has no newline until it closes
            if frames := list(FRAME.finditer(segment)):
                self._frames(plain(segment[: frames[-1].end()]))
        try:
            return self._report(exited)
        finally:
            self.shards, self.captures, self.phases, self.state = saved

    def _report(self, exited: bool) -> Report:
        failure, traffic, phases = self._failure(exited), self.traffic(), self.phases
        if (
            failure
            and failure.cause in ("kv_budget_too_small", "context_exceeds_kv")
            and self.phase in ("weights", "compile")
        ):
            phases += (("kv_cache", self.clock),)
        if failure and not phases:
            phases = (("init", self.clock),)
        return Report(
            self.engine,
            state="failed" if failure else self.state,
            phase=phases[-1][0] if phases else None,
            version=self.version,
            flags=self.flags,
            derived=dict(self.derived),
            given=self.given,
            kv_tokens=self.kv_tokens,
            shards=self.shards,
            captures=self.captures,
            memory=self.memory(),
            traffic=traffic,
            failure=failure or (self.request_failure() if self.state == "ready" else None),
            hints=(*self.hints, *self.computed_hints(traffic)),
            notes=tuple(self.notes),
            phases=tuple((name, self.seconds(clock) if clock else None) for name, clock in phases),
            last_time=self.seconds(self.clock) if self.clock else None,
            ranks={rank: stage for rank, stage in self.stages.items() if rank},
        )
