"""Collects a log's errors, line by line."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from servedeck.backends.engines.reading import error_lines
from servedeck.backends.engines.reading.error_lines import FailurePatterns
from servedeck.backends.protocol.report import Stage

MAX_EVIDENCE = 60
MAX_CONTEXT_LINES = 30
MAX_DETAIL_LINES = 5
MAX_NOTICES = 4
MAX_QUOTE = 2000
TRACEBACK = "Traceback (most recent call last)"
_EXCEPTION = re.compile(r"(?:\w+\.){0,8}(?:[A-Z]\w{0,60})?(?:Error|Exception)(?:: ?.*)?$")
_ANY_RAISED_NAME = re.compile(r"[A-Za-z_][\w.]{2,120}(?:: .*|:)?$")
_MAIN_FRAMES = ("<module>", "_run_module_as_main")
_CHILD_FRAMES = ("_bootstrap", "spawn_main")
_THREAD_FRAME = "_bootstrap_inner"
_CHAINING = ("During handling of the above exception", "The above exception was the direct cause")
_LATE_STAGES: tuple[Stage, ...] = ("graph_capture", "captured", "warmup", "serving")


@dataclass(frozen=True)
class NumberedLine:
    """A line of the log. Its number is None if an unknown number of lines was skipped before it."""

    text: str
    number: int | None


@dataclass(eq=False)
class Evidence:
    """One line that may show or explain a failure, with what its traceback showed."""

    quote: str
    line: int | None
    rank: str
    stage: Stage
    is_exception: bool = False
    is_chained: bool = False
    """Raised while the one before it was handled."""
    is_uncaught: bool = False
    in_main_process: bool = False
    is_fatal: bool = False
    is_in_import: bool = False
    """Raised while a library was imported."""
    innermost_frame: str = ""
    frame_stage: Stage = ""
    """The stage that its traceback's frames show."""
    context: list[NumberedLine] = field(default_factory=list)
    """The lines that followed it, such as the rest of a long message."""

    @property
    def text(self) -> str:
        return "\n".join([self.quote, *(line.text for line in self.context)])

    @property
    def is_error(self) -> bool:
        return self.is_exception or self.is_fatal


@dataclass
class _Frames:
    """What the frames of the traceback that is being read have shown."""

    outermost: str = ""
    innermost: str = ""
    assertion: NumberedLine | None = None
    """The innermost frame's source line, if that is an `assert`."""
    stage: Stage = ""
    is_critical: bool = False
    has_module: bool = False
    is_in_import: bool = False

    @property
    def outermost_function(self) -> str:
        return _function_of(self.outermost)


def _function_of(frame: str) -> str:
    return frame.rpartition(", in ")[2].rstrip()


class ErrorCollector:
    """Keeps the errors that may have ended the server, and drops them when the server shows that it went on."""

    def __init__(self, patterns: FailurePatterns) -> None:
        self._patterns = patterns
        self.evidence: list[Evidence] = []
        self.has_fatal = False
        self.ends_in_exception = False
        """Whether nothing since the last exception has shown that the server went on."""
        self.dropped_exceptions = 0
        self.passed_over: list[Evidence] = []
        """The last exceptions that were dropped because ordinary lines followed.

        Those lines may have come from another process, so these can still be the cause.
        """
        self.notices: list[str] = []
        """The workarounds that the engine has logged since it last made progress."""
        self._previous_line = ""
        self._takes_context = False
        self._in_traceback = False
        self._frames = _Frames()
        self._is_chained = False
        self._is_survived = False
        self._heading: Evidence | None = None
        """The first line of the chain of tracebacks, which alone may name the rank."""

    def progressed(self, is_serving: bool) -> None:
        """Drops the errors so far, since the server has made progress. Those that ended a process are kept."""
        if self.has_fatal:
            return
        self.evidence = [] if is_serving else [item for item in self.evidence if item.is_uncaught]
        self.passed_over = []
        self.notices = []
        self.ends_in_exception = False
        self._in_traceback = False
        self._takes_context = False

    @property
    def are_all_survivable(self) -> bool:
        """Whether the server's next progress would clear all errors collected so far."""
        return not (self.has_fatal or self._in_traceback or any(item.is_uncaught for item in self.evidence))

    def may_end_server(self, text: str) -> bool:
        """Whether a line is fatal, or is a frame which shows that its exception ends a process."""
        if text.startswith("  File "):
            is_process_entry = _function_of(text) in (*_MAIN_FRAMES, *_CHILD_FRAMES)
            return is_process_entry or bool(self._patterns.critical_frames.search(text))
        return bool(self._patterns.fatal.search(text) or error_lines.FATAL.search(text))

    def prove_failure(self, is_serving: bool, exited: bool) -> bool:
        """Whether the errors show that the server has failed. `exited` says that its process is gone."""
        if not any(item.is_error for item in self.evidence):
            return False
        if self.has_fatal or exited:
            return True
        if is_serving:  # a request's exception ends only that request
            return any(item.in_main_process for item in self.evidence)
        return self.ends_in_exception

    def is_consequence(self, item: Evidence) -> bool:
        """Whether it only follows from another error, or announces one."""
        if TRACEBACK in item.quote:
            return True
        return bool(self._patterns.consequence.search(item.quote) or error_lines.CONSEQUENCE.search(item.quote))

    def read_line(self, item: Evidence, is_ordinary: bool) -> None:
        """Classifies one line, and keeps it if it is evidence. `is_ordinary` is as in `LogEntry`."""
        text = item.quote[:MAX_QUOTE]
        item.quote = text
        item.is_fatal = self._is_fatal(item)
        if ("--" in text or "=" in text) and not text.startswith("  ") and error_lines.NOTICE.search(text):
            self.notices = [*self.notices, text][-MAX_NOTICES:]
        if TRACEBACK in text:
            self._begin_traceback(item)
        elif text.startswith(_CHAINING):
            self._is_chained = True
            self._takes_context = False
        elif text.startswith("  File "):
            self._add_frame(text)
        elif self._in_traceback and text.startswith("  "):
            self._add_source_line(item)
        elif not is_ordinary and self._is_exception(item):
            self._add_exception(item)
        elif item.is_fatal or error_lines.CLUE.search(text):
            self._add(item)
        elif is_ordinary and self.ends_in_exception and error_lines.TEARDOWN.search(text):
            self._takes_context = False
        elif is_ordinary and (not self._in_traceback or _EXCEPTION.match(text)):  # or the end of a warning's traceback
            self._log_continued()
        elif self._takes_context and self.evidence:
            self._add_context(item)
        self._previous_line = text

    def _add_context(self, item: Evidence) -> None:
        """Attaches a line to the last error.

        A compiler can print pages first, so room is kept for the line that matters.
        """
        context = self.evidence[-1].context
        has_room_for_detail = len(context) < MAX_CONTEXT_LINES + MAX_DETAIL_LINES
        if len(context) < MAX_CONTEXT_LINES or (has_room_for_detail and error_lines.DETAIL.search(item.quote)):
            context.append(NumberedLine(item.quote, item.line))

    def _is_fatal(self, item: Evidence) -> bool:
        text = item.quote
        # Once the launch has reached a stage, a missing program is only an optional helper.
        if not item.stage and (text.endswith(": command not found") or error_lines.NEVER_STARTED.search(text)):
            return True
        return bool(self._patterns.fatal.search(text) or error_lines.FATAL.search(text))

    def _is_exception(self, item: Evidence) -> bool:
        if _EXCEPTION.match(item.quote):
            return True
        return self._in_traceback and not item.is_fatal and bool(_ANY_RAISED_NAME.match(item.quote))

    def _begin_traceback(self, item: Evidence) -> None:
        self._in_traceback = True
        self._takes_context = False
        self._frames = _Frames()
        if not self._is_chained:
            self._heading = item
            self._is_survived = not item.is_fatal and self._announces_survival(self._previous_line)
        if item.is_fatal:
            self._add(item)

    def _announces_survival(self, line: str) -> bool:
        return bool(error_lines.SURVIVED.search(line) or self._patterns.survived.search(line))

    def _add_frame(self, text: str) -> None:
        self._in_traceback = True
        self._takes_context = False
        frames = self._frames
        frames.outermost = frames.outermost or text
        frames.innermost = text
        if frames.has_module and error_lines.LIBRARY_MODULE.search(text):
            frames.is_in_import = True
        if "importlib" in text or _function_of(text) == "<module>":
            frames.has_module = True
        if not frames.is_critical and self._patterns.critical_frames.search(text):
            frames.is_critical = True
        for stage, patterns in error_lines.STAGE_FRAMES.items():
            if not frames.stage and patterns.search(text):
                frames.stage = stage

    def _add_source_line(self, item: Evidence) -> None:
        is_underline = not item.quote.strip(" ^~")
        if not is_underline:
            self._frames.assertion = NumberedLine(item.quote, item.line) if "assert" in item.quote else None

    def _log_continued(self) -> None:
        """An ordinary line has followed, so the exceptions before it were probably handled."""
        if self._in_traceback:
            self._is_chained = False
        self._in_traceback = False
        self._takes_context = False
        if self.has_fatal or any(item.is_uncaught for item in self.evidence):
            return
        before_serving = [item for item in self.evidence if item.is_exception and item.stage != "serving"]
        self.passed_over = before_serving or self.passed_over
        self.evidence = [item for item in self.evidence if not item.is_exception]
        self.ends_in_exception = False

    def _add_exception(self, item: Evidence) -> None:
        self._describe_exception(item)
        if item.is_uncaught:
            self._mark_chain_uncaught(item)
        in_thread = self._frames.outermost_function == _THREAD_FRAME
        is_survived = self._in_traceback and self._is_survived and not item.is_fatal
        in_helper = bool(error_lines.HELPER_FRAME.search(self._frames.outermost))
        is_critical = self._in_traceback and self._frames.is_critical and not (in_thread and item.stage == "serving")
        self._in_traceback = False
        self._is_chained = False
        self._frames = _Frames()
        if is_survived or in_helper or self._patterns.harmless.search(item.text):
            return
        if not in_thread:
            self.ends_in_exception = True
        if is_critical and _EXCEPTION.match(item.quote) and not self.is_consequence(item):
            item.is_fatal = True
        self._add(item)

    def _describe_exception(self, item: Evidence) -> None:
        frames = self._frames
        is_wrapped = self._takes_context and self._previous_line.endswith(" raised:")  # torch.compile's way to chain
        item.is_exception = True
        item.is_chained = self._is_chained or is_wrapped
        item.in_main_process = frames.outermost_function in _MAIN_FRAMES
        item.is_uncaught = item.in_main_process or frames.outermost_function in _CHILD_FRAMES
        item.is_in_import = frames.is_in_import
        item.innermost_frame = frames.innermost
        if frames.assertion:
            item.context = [frames.assertion]
        if not self._in_traceback:
            return
        if self._heading and not item.rank:
            item.rank = self._heading.rank
            item.stage = self._heading.stage
        item.frame_stage = frames.stage
        if item.stage not in _LATE_STAGES and frames.stage not in ("", "arguments"):
            item.stage = frames.stage

    def _mark_chain_uncaught(self, last: Evidence) -> None:
        later = last
        for earlier in reversed(self.evidence):
            if not later.is_chained:
                return
            earlier.is_uncaught = True
            later = earlier

    def _add(self, item: Evidence) -> None:
        """Keeps the latest errors until one is fatal, and from then on the earliest."""
        if self.has_fatal and len(self.evidence) >= MAX_EVIDENCE:
            self._takes_context = False
            if item.is_exception:
                self.dropped_exceptions += 1
            return
        if not self.has_fatal:
            del self.evidence[: 1 - MAX_EVIDENCE]
        self.evidence.append(item)
        self.has_fatal = self.has_fatal or item.is_fatal
        self._takes_context = item.is_exception or not self._in_traceback
