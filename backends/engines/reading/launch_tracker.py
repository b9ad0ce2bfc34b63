"""What a log has shown of one launch, and the report that follows from it."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from servedeck.backends.engines.reading import stalls
from servedeck.backends.engines.reading.entries import wall_clock
from servedeck.backends.engines.reading.error_lines import FailurePatterns
from servedeck.backends.engines.reading.errors import ErrorCollector
from servedeck.backends.engines.reading.line_format import LineFormat
from servedeck.backends.engines.reading.patterns import NO_PATTERNS, Patterns
from servedeck.backends.engines.reading.progress_bars import ProgressBars
from servedeck.backends.engines.reading.rate_lines import RateLines
from servedeck.backends.engines.reading.transfers import FailedTransfer, FailedTransfers
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.masking import mask_json, mask_text
from servedeck.backends.protocol.report import Failure, Memory, Platform, Progress, Report, Stage, Throughput
from servedeck.backends.protocol.states import CauseId, Phase, State

if TYPE_CHECKING:
    from servedeck.backends.engines.reading.causes.row import EngineName

MAX_RANKS = 4096
_MAX_PHASES = 500
_MAX_NOTES = 40
_KV_SIZING_CAUSES: tuple[CauseId, ...] = ("kv_budget_too_small", "context_exceeds_kv")


class LaunchTracker(LineFormat):
    """The state of a `LogReader`, which an engine's handlers update."""

    engine: ClassVar[EngineName]
    failure_patterns: ClassVar[FailurePatterns] = FailurePatterns()
    hint_patterns: ClassVar[dict[str, Patterns]] = {}
    """Each hint, with the lines that give it."""
    note_patterns: ClassVar[Patterns] = NO_PATTERNS
    """Lines that may say why the engine changed a setting."""

    def __init__(self) -> None:
        self.line_number = 0
        self.is_numbered = True
        """False once an unknown number of lines has been skipped."""
        self.clock = ""
        self.notes: dict[str, int] = {}
        """The lines that may explain a setting, each with its line number."""
        self.reset()

    def reset(self) -> None:
        """Forget the launch, since another begins."""
        self.state: State = "unknown"
        self.version: str | None = None
        self.flags: Settings = {}
        self.derived: Settings = {}
        self.given: Settings = {}
        self.kv_tokens: int | None = None
        self.bars = ProgressBars()
        self.phases: tuple[tuple[Phase, str], ...] = ()
        self.stages: dict[str, Stage] = {}
        """The stage that each rank has reached."""
        self.hints: dict[str, None] = {}
        """An ordered set."""
        self.rate_lines = RateLines(type(self))
        self.failed_transfers = FailedTransfers()
        self.stalls = stalls.Stalls()
        self.platform: Platform = "cuda"
        self.errors = ErrorCollector(self.failure_patterns)

    @property
    def phase(self) -> Phase | None:
        return self.phases[-1][0] if self.phases else None

    # Methods that an engine's reader overrides.

    def seconds(self, clock: str) -> float | None:
        return wall_clock(clock)

    def age(self, at: float, local_now: float, uptime: float) -> float:
        """The seconds since `at`, a time on the log's clock. `local_now` is the node's local time, read as UTC."""
        return local_now - at

    def memory(self) -> Memory:
        return Memory()

    def throughput(self) -> Throughput | None:
        return None

    def has_worked_since(self, line: int) -> bool:
        """Whether the log shows work after this line number, other than generated tokens."""
        return False

    def computed_hints(self, throughput: Throughput | None) -> list[str]:
        """Hints that follow from the launch's figures, not from a single line."""
        return []

    # Methods that its handlers call.

    def enter(self, phase: Phase, rank: str | None = None, stage: Stage = "") -> None:
        """Moves the launch to a phase, and `rank`, if given, to `stage` or else to that phase."""
        if rank is not None and len(self.stages) < MAX_RANKS:
            self.stages[rank] = stage or phase
        if self.errors.has_fatal or self.phase in (phase, "serving") or len(self.phases) > _MAX_PHASES:
            return
        self.phases += ((phase, self.clock),)
        if self.state == "unknown":
            self.state = "starting"

    def become_ready(self) -> None:
        has_exited = any(item.in_main_process for item in self.errors.evidence)
        if has_exited and self.errors.has_fatal and self.phase != "serving":  # another launch shares the file
            self.reset()
        self.enter("serving")
        self.stages.clear()
        if self.state == "starting" and self.phase == "serving":
            self.state = "ready"

    def set_flags(self, flags: Settings) -> None:
        self.flags = {**self.flags, **mask_json(flags)}

    def note(self, text: str) -> None:
        """Records any hint that a line gives, and keeps the line if it may explain a setting."""
        for hint, patterns in self.hint_patterns.items():
            if patterns.search(text):
                self.hints[hint] = None
        is_serving = self.state == "ready" and not self.errors.has_fatal
        if is_serving or not self.note_patterns.search(text):
            return
        self.notes[mask_text(text[:400])] = self.line_number
        if len(self.notes) > _MAX_NOTES:
            del self.notes[next(iter(self.notes))]

    def update_shards(self, bar: Progress) -> None:
        self.bars.shards = replace(bar, kind="shards")
        if self.phase is None:
            self.enter("weights")

    def transfer_failed(self, text: str, rank: str, request_pattern: str) -> None:
        """Records a failed KV transfer. Where the line names no request, its time stands for one."""
        found = re.search(request_pattern, text)
        request = found[0] if found else self.clock
        self.failed_transfers.latest.append(FailedTransfer(self.line_number, rank, request, text[:600]))

    # Reporting.

    def build_report(self, exited: bool) -> Report:
        failure = self._failure(exited)
        throughput = self.throughput()
        phases = self.phases
        if failure and failure.cause in _KV_SIZING_CAUSES and self.phase in ("weights", "compile"):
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
            shards=self.bars.shards,
            captures=self.bars.captures,
            memory=self.memory(),
            throughput=throughput,
            failure=failure or self._transfer_failure(),
            hints=(*self._stall_hints(failure), *self.hints, *self.computed_hints(throughput)),
            notes=tuple(self.notes),
            phases=tuple((name, self.seconds(clock) if clock else None) for name, clock in phases),
            last_time=self.seconds(self.clock) if self.clock else None,
            ranks={rank: stage for rank, stage in self.stages.items() if rank},
        )

    def _failure(self, exited: bool) -> Failure | None:
        if not self.errors.prove_failure(self.phase == "serving", exited):
            return None
        from servedeck.backends.engines.reading.diagnosis import Diagnosis  # a healthy log never needs the causes

        return Diagnosis(self.errors, self.engine).failure(self.platform)

    def _transfer_failure(self) -> Failure | None:
        """A failure if KV transfers have failed for several requests since the last generated token."""
        transfers = self.failed_transfers.latest
        if self.state != "ready" or not transfers or self.has_worked_since(transfers[-1].line):
            return None
        return self.failed_transfers.failure_since(self.rate_lines.last_token_line(), self.is_numbered)

    def _stall_hints(self, failure: Failure | None) -> list[str]:
        if failure or not self.stalls.has_notices or self.state in ("stopping", "stopped"):
            return []
        return self.stalls.hints_since(self.rate_lines.last_token_line())
