"""Collects a log's errors and tells the cause from its consequences."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from servedeck.backends.engines.reading import causes
from servedeck.backends.protocol.masking import mask_text
from servedeck.backends.protocol.report import Failure, Stage
from servedeck.backends.protocol.states import CauseId

MAX_EVIDENCE, MAX_CONTEXT, MAX_TEXT = 60, 30, 2000
_EXCEPTION = re.compile(r"(?:\w+\.){0,8}(?:[A-Z]\w{0,60})?(?:Error|Exception)(?:: ?.*)?$")
_RAISED = re.compile(r"[A-Za-z_][\w.]{2,120}(?:: .*|:)?$")
_UNCAUGHT = re.compile(r", in (<module>|_run_module_as_main|_bootstrap|spawn_main)\s*$")
_CHAINING = ("During handling of the above exception", "The above exception was the direct cause")
_LATE_STAGES = ("graph_capture", "captured", "warmup", "serving")
_OOM_BY_STAGE: dict[Stage, CauseId] = {
    "init": "gpu_occupied",
    "weights": "oom_weights",
    "graph_capture": "oom_graph_capture",
}
_VAGUE = (None, "nccl_failure", "cuda_fault")


@dataclass(frozen=True)
class FailurePatterns:
    """An engine's own tables, which come before the common ones."""

    rules: causes.Rules[causes.Finding]
    fatal: re.Pattern[str]
    consequence: re.Pattern[str]
    harmless: re.Pattern[str]
    survived: re.Pattern[str] = re.compile("(?!)")
    """The line before a traceback that the engine logs and goes on from."""
    vital: re.Pattern[str] = re.compile("(?!)")
    """A frame that no exception leaves without ending the server or its launch."""


@dataclass
class Evidence:
    quote: str
    line: int | None
    rank: str
    stage: Stage
    exception: bool = False
    chained: bool = False
    uncaught: bool = False
    main_process: bool = False
    fatal: bool = False
    frame: str = ""
    """The innermost frame of its traceback."""
    framed: Stage = ""
    """The stage that its traceback's frames show."""
    context: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "\n".join([self.quote, *self.context])


class Faults:
    def __init__(self, failure_patterns: FailurePatterns) -> None:
        self.failure_patterns = failure_patterns
        self.evidence: list[Evidence] = []
        self.fatal = False
        self.suspect = False
        self.overflow = 0
        self._open = False
        self._continuing = False
        self._chained = False
        self._first_frame: str | None = None
        self._frame = self._source = self._previous = ""
        self._framed_stage: Stage = ""
        self._survived = self._vital = False
        self._owner: Evidence | None = None
        self._passed_over: list[Evidence] = []
        """The last errors of this phase that ordinary lines followed. Those may have been another process's."""

    def progressed(self, serving: bool) -> None:
        """The server went on, so what came before was no failure, unless a process died of it."""
        if not self.fatal:
            self.evidence = [] if serving else [item for item in self.evidence if item.uncaught]
            self.suspect = self._open = self._continuing = False
            self._passed_over = []

    def see(self, here: Evidence, ordinary: bool) -> Evidence | None:
        """Take one line. An ordinary line is a log record of its own, as against raw or error output."""
        text = here.quote = here.quote[:MAX_TEXT]
        never_ran = not here.stage and text.endswith(": command not found")  # later, it is some optional helper
        here.fatal = never_ran or bool(self.failure_patterns.fatal.search(text) or causes.FATAL.search(text))
        previous, self._previous = self._previous, text
        if "Traceback (most recent call last)" in text:
            self._begin_traceback(here, previous)
        elif text.startswith(_CHAINING):
            self._chained, self._continuing = True, False
        elif text.startswith("  File "):
            self._open, self._continuing = True, False
            self._first_frame, self._frame = self._first_frame or text, text
            self._vital = self._vital or bool(self.failure_patterns.vital.search(text))
            framed = (stage for stage, pattern in causes.STAGE_FRAMES.items() if pattern.search(text))
            self._framed_stage = self._framed_stage or next(framed, "")
        elif self._open and text.startswith("  "):
            self._source = text if "assert" in text else self._source if not text.strip(" ^~") else ""
        elif not ordinary and (_EXCEPTION.match(text) or (self._open and _RAISED.match(text) and not here.fatal)):
            self._chained = self._chained or (self._continuing and previous.endswith(" raised:"))
            return self._add_exception(here)
        elif here.fatal or causes.CLUE.search(text):
            self._add(here)
        elif ordinary and self.suspect and causes.TEARDOWN.search(text):
            self._continuing = False
        elif ordinary and (not self._open or _EXCEPTION.match(text)):  # or the end of a warning's traceback
            self._chained = self._chained and not self._open
            self._open = self._continuing = False
            if not self.fatal and not any(item.uncaught for item in self.evidence):
                passed = [item for item in self.evidence if item.exception and item.stage != "serving"]
                self._passed_over = passed or self._passed_over
                self.evidence, self.suspect = [item for item in self.evidence if not item.exception], False
        elif self._continuing and self.evidence and len(self.evidence[-1].context) < MAX_CONTEXT:
            self.evidence[-1].context.append(text)
        return None

    def _begin_traceback(self, here: Evidence, heading: str) -> None:
        self._open, self._continuing, self._first_frame, self._source = True, False, None, ""
        self._vital, self._framed_stage = False, ""
        if not self._chained:
            self._owner = here
            self._survived = not here.fatal and bool(
                causes.SURVIVED.search(heading) or self.failure_patterns.survived.search(heading)
            )
        if here.fatal:
            self._add(here)

    def _add_exception(self, here: Evidence) -> Evidence:
        frame = _UNCAUGHT.search(self._first_frame or "")
        here.exception, here.chained, here.uncaught = True, self._chained, bool(frame)
        here.main_process = bool(frame and frame[1] in ("<module>", "_run_module_as_main"))
        here.context = [self._source] if self._source else []
        if self._owner and self._open and not here.rank:
            here.rank, here.stage = self._owner.rank, self._owner.stage
        here.framed = self._framed_stage if self._open else ""
        if here.stage not in _LATE_STAGES and here.framed not in ("", "arguments"):
            here.stage = here.framed
        for earlier, later in zip(reversed(self.evidence), [here, *reversed(self.evidence)]):
            if not later.chained:
                break
            earlier.uncaught = earlier.uncaught or here.uncaught
        here.frame, survived = self._frame, self._survived and self._open and not here.fatal
        in_thread = (self._first_frame or "").endswith("_bootstrap_inner")
        vital, self._vital = self._vital and self._open and not (in_thread and here.stage == "serving"), False
        self._open, self._chained, self._first_frame, self._frame, self._source = False, False, None, "", ""
        if not survived and not self.failure_patterns.harmless.search(here.text):
            self.suspect = self.suspect or not in_thread
            here.fatal = here.fatal or bool(vital and _EXCEPTION.match(here.quote) and not self.is_consequence(here))
            self._add(here)
        return here

    def _add(self, item: Evidence) -> None:
        self._continuing = len(self.evidence) < MAX_EVIDENCE or not self.fatal
        if not self._continuing:
            self.overflow += item.exception
            return
        if not self.fatal:
            del self.evidence[: 1 - MAX_EVIDENCE]
        self.evidence.append(item)
        self.fatal = self.fatal or item.fatal
        self._continuing = item.exception or not self._open

    def is_consequence(self, item: Evidence) -> bool:
        if "Traceback (most recent" in item.quote:
            return True
        return bool(self.failure_patterns.consequence.search(item.quote) or causes.CONSEQUENCE.search(item.quote))

    def _own_cause_of(self, text: str) -> causes.Finding | None:
        return next((cause for cause, pattern in self.failure_patterns.rules if pattern.search(text)), None)

    def _cause_of(self, text: str) -> causes.Finding | None:
        return next(
            (cause for cause, pattern in (*self.failure_patterns.rules, *causes.COMMON) if pattern.search(text)), None
        )

    def failure(self, serving: bool, exited: bool) -> Failure | None:
        """`exited` says that the process is known to have ended, which makes its last exception count."""
        died = any(item.main_process for item in self.evidence) if serving else self.suspect
        if not (self.fatal or died or exited) or not any(item.exception or item.fatal for item in self.evidence):
            return None
        first, cause, text = self._root()
        if cause == causes.OOM:
            stage = "graph_capture" if re.search("Capture .{0,30}graph failed", text) else first.stage
            cause = _OOM_BY_STAGE.get(stage, "oom_runtime")
        errors = sum(item.exception and not item.chained for item in self.evidence) + self.overflow
        return Failure(
            cause or "unknown",
            mask_text(first.quote if first.quote.rstrip()[-1:] != ":" else " ".join(first.text.split("\n")[:2])),
            mask_text(text),
            first.line,
            first.rank,
            first.stage,
            folded=max(0, errors - 1),
            certain=self.fatal,
        )

    def _root(self) -> tuple[Evidence, causes.Finding | None, str]:
        proofs = [item for item in self.evidence if item.exception or item.fatal]
        own = [item for item in proofs if not self.is_consequence(item)]
        whole = "\n".join(item.text for item in self.evidence)
        killed = next((item for item in self.evidence if causes.KILLED.search(item.text)), None)
        faulted = next((item for item in self.evidence if causes.KERNEL_FAULT.search(item.quote)), None)
        if not own and faulted:  # it aborts the worker, which then looks killed
            return faulted, "cuda_fault", whole
        if not own and not killed and self._passed_over and (cause := self._cause_of(self._passed_over[-1].text)):
            return self._passed_over[-1], cause, self._passed_over[-1].text
        if not own:
            clue = next((item for item in self.evidence if item not in proofs and self._cause_of(item.text)), None)
            telling = (item for item in proofs if item.exception and not item.quote.startswith("EOFError"))
            first = killed or clue or next(telling, proofs[0])
            return first, "host_oom_killed" if killed else self._cause_of(whole), whole
        first = own[0]
        chain = [first]
        for item in self.evidence[self.evidence.index(first) + 1 :]:
            if not item.chained:
                break
            chain.append(item)
        text = "\n".join(item.text for item in chain)
        cause = next(filter(None, (self._cause_of(item.text) for item in chain)), None)
        if cause is None and causes.ARGUMENT_CHECK.search(f"{chain[-1].frame}\n{chain[-1].quote}"):
            return chain[-1], "bad_flag", text
        if cause == causes.OOM or (cause == "cuda_fault" and not first.exception):
            # The engine's next words can say what the memory was for.
            for item in chain if first.exception else own:
                if named := self._own_cause_of(item.text):
                    return first, named, text
        if cause in _VAGUE or cause == "disk_full":
            clues = [item for item in self.evidence if not item.exception and causes.CLUE.search(item.quote)]
            # Other ranks' NCCL errors follow from whatever ended the first one, so a sharper error wins over them.
            peers = [item for item in own if cause == "nccl_failure" or (cause in _VAGUE and not first.exception)]
            for item in [*clues, *peers]:
                sharper = self._cause_of(item.text)
                exact = sharper not in (*_VAGUE, "broken_install") or (
                    cause != sharper == "cuda_fault" and causes.KERNEL_FAULT.search(item.text)
                )
                if exact or (sharper and item in peers and cause is None):
                    return item, sharper, f"{item.text}\n{text}"
        if cause is None and killed and not first.exception and not causes.CRASHED.search(first.quote):
            return killed, "host_oom_killed", whole
        if cause is None:
            owner = next((item for item in self.evidence if item.fatal and "Traceback (most" in item.quote), None)
            cause = self._own_cause_of(owner.quote) if owner else None
        return first, cause, text
