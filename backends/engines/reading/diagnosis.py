"""Tells the cause of a failure from its consequences."""

from __future__ import annotations

import re
from dataclasses import dataclass

from servedeck.backends.engines.reading import error_lines
from servedeck.backends.engines.reading.causes import CAUSES
from servedeck.backends.engines.reading.causes.row import EngineName
from servedeck.backends.engines.reading.errors import ErrorCollector, Evidence
from servedeck.backends.engines.reading.patterns import Patterns
from servedeck.backends.engines.reading.quotes import naming_line
from servedeck.backends.protocol.masking import mask_text
from servedeck.backends.protocol.report import Failure, Platform, Stage
from servedeck.backends.protocol.states import CauseId

_OOM_BY_STAGE: dict[Stage, CauseId] = {
    "init": "gpu_occupied",
    "weights": "oom_weights",
    "graph_capture": "oom_graph_capture",
}
_LASTING_CAUSES: tuple[CauseId, ...] = ("oom_runtime", "cuda_fault", "nccl_failure", "watchdog_timeout")
"""Errors of a single request that leave the whole server broken."""
_VAGUE_CAUSES: tuple[CauseId, ...] = ("unknown", "nccl_failure", "cuda_fault")
"""With one of these, another line may show a more exact cause."""


@dataclass(frozen=True)
class _Root:
    """The error that a failure began with."""

    evidence: Evidence
    cause: CauseId
    text: str


def _engine_cause_of(text: str, engine: EngineName) -> CauseId:
    for cause in CAUSES.values():
        if engine in cause.engine_patterns and cause.engine_patterns[engine].search(text):
            return cause.id
    return "unknown"


def _common_cause_of(text: str) -> CauseId:
    for cause in CAUSES.values():
        if cause.patterns.search(text):
            return cause.id
    for cause in CAUSES.values():
        if cause.weak_patterns.search(text):
            return cause.id
    return "unknown"


def _is_kernel_fault(text: str) -> bool:
    return bool(CAUSES["cuda_fault"].patterns.search(text))


def _first_with(patterns: Patterns, evidence: list[Evidence]) -> Evidence | None:
    return next((item for item in evidence if patterns.search(item.text)), None)


def _cause_by_frames(error: Evidence) -> CauseId:
    """For an error whose text matches no cause: guesses one from where it was raised."""
    if error_lines.ARGUMENT_CHECK.search(f"{error.innermost_frame}\n{error.quote}"):
        return "bad_flag"
    if error.frame_stage == "weights" and error_lines.SHARD_OUT_OF_RANGE.search(error.text):
        return "parallelism_mismatch" if "TP" in error.rank else "model_unsupported"
    if error.frame_stage == "weights" and error_lines.WRONG_WEIGHTS.search(error.text):
        return "model_unsupported"
    if error.is_in_import:
        return "broken_install"
    return "unknown"


def _joined(evidence: list[Evidence]) -> str:
    return "\n".join(item.text for item in evidence)


class Diagnosis:
    """Finds a failure's cause among the collected errors. At least one of them must be an exception or a fatal line."""

    def __init__(self, errors: ErrorCollector, engine: EngineName) -> None:
        self._errors = errors
        self._engine = engine
        self._evidence = errors.evidence
        self._error_items = [item for item in errors.evidence if item.is_error]
        self._primary = [item for item in self._error_items if not errors.is_consequence(item)]
        """The errors that do not just follow from another."""
        self._killed = _first_with(error_lines.KILLED, errors.evidence)

    def failure(self, platform: Platform) -> Failure:
        root = self._root_of_primary_errors() if self._primary else self._root_without_primary_error()
        first = root.evidence
        quoted = naming_line(self._with_related_lines(first))
        exceptions = sum(item.is_exception and not item.is_chained for item in self._evidence)
        return Failure(
            cause=self._cause_by_stage(root),
            quote=mask_text(quoted.text),
            text=mask_text(root.text),
            line=quoted.number,
            rank=first.rank,
            stage=first.stage,
            folded=max(0, exceptions + self._errors.dropped_exceptions - 1),
            certain=self._errors.has_fatal,
            frame=mask_text(first.innermost_frame.strip()),
            notices=tuple(map(mask_text, self._errors.notices)),
            platform=platform,
        )

    def _with_related_lines(self, first: Evidence) -> list[Evidence]:
        """An exception with those chained to it, or a native error with the line after it if that is a clue."""
        if first not in self._evidence:
            return [first]
        if first.is_exception:
            return self._chain_from(first)
        position = self._evidence.index(first)
        following = self._evidence[position + 1 : position + 2]
        return [first, *(item for item in following if error_lines.CLUE.search(item.quote))]

    def _cause_of(self, text: str) -> CauseId:
        cause = _engine_cause_of(text, self._engine)
        return _common_cause_of(text) if cause == "unknown" else cause

    def _cause_by_stage(self, root: _Root) -> CauseId:
        """Refines an out-of-memory error or a timeout by the stage of the launch in which it happened."""
        if error_lines.READY_TIMEOUT.search(root.text) and root.cause == "rendezvous_timeout":
            return "rendezvous_timeout" if root.evidence.stage == "init" else "watchdog_timeout"
        if root.cause != "oom_runtime":
            return root.cause
        texts = [root.text]
        if not root.evidence.is_exception:  # native code spreads one error over several lines
            texts += [item.text for item in self._primary]
        for text in texts:
            if _engine_cause_of(text, self._engine) == "oom_runtime":
                return "oom_runtime"
        if re.search("Capture .{0,30}graph failed", root.text):
            return "oom_graph_capture"
        return _OOM_BY_STAGE.get(root.evidence.stage, "oom_runtime")

    def _root_without_primary_error(self) -> _Root:
        """Every error only follows from another: the process that failed first logged nothing of its own."""
        text = _joined(self._evidence)
        for item in self._evidence:
            if _is_kernel_fault(item.quote):  # it aborts the worker, which then looks killed
                return _Root(item, "cuda_fault", text)
        if self._killed:
            return _Root(self._killed, "host_oom_killed", text)
        if self._errors.passed_over:
            last = self._errors.passed_over[-1]
            cause = self._cause_of(last.text)
            if cause != "unknown":
                return _Root(last, cause, last.text)
        cause = self._cause_of(text)
        if cause == "unknown" and (dead := self._silent_death()):
            return _Root(dead, "process_killed", text)
        return _Root(self._most_telling_line(), cause, text)

    def _silent_death(self) -> Evidence | None:
        if worker := _first_with(error_lines.DIED, self._evidence):
            return worker
        return _first_with(error_lines.SERVER_KILLED, self._error_items[:1])

    def _most_telling_line(self) -> Evidence:
        for item in self._evidence:
            if not item.is_error and self._cause_of(item.text) != "unknown":
                return item
        for item in self._error_items:
            if item.is_exception and not item.quote.startswith("EOFError"):
                return item
        return self._error_items[0]

    def _root_of_primary_errors(self) -> _Root:
        first = self._first_error()
        chain = self._chain_from(first)
        root = self._root_of_chain(chain)
        better = self._named_by_engine(root, chain) or self._more_exact(root)
        if better:
            return better
        is_explained = root.cause != "unknown" or first.is_exception or error_lines.CRASHED.search(first.quote)
        if self._killed and not is_explained:
            return _Root(self._killed, "host_oom_killed", _joined(self._evidence))
        return root

    def _first_error(self) -> Evidence:
        """The error that the failure began with. Errors of single requests are skipped, unless they break the GPU."""
        has_ended = False
        for item in self._evidence:
            has_ended = has_ended or item.is_fatal
            if item not in self._primary:
                continue
            is_of_a_request = item.stage == "serving" and not (has_ended or item.is_uncaught)
            if not is_of_a_request or self._cause_of(item.text) in _LASTING_CAUSES:
                return self._start_of_chain(item)
        return self._primary[0]

    def _start_of_chain(self, last: Evidence) -> Evidence:
        position = self._evidence.index(last)
        while position and self._evidence[position].is_chained and self._evidence[position - 1] in self._primary:
            position -= 1
        return self._evidence[position]

    def _root_of_chain(self, chain: list[Evidence]) -> _Root:
        """The first exception in a chain that matches a cause. Those before it were handled, and may be harmless."""
        text = _joined(chain)
        for item in chain:
            cause = self._cause_of(item.text)
            if cause != "unknown":
                return _Root(item, cause, text)
        cause = _cause_by_frames(chain[-1])
        return _Root(chain[0] if cause == "unknown" else chain[-1], cause, text)

    def _chain_from(self, first: Evidence) -> list[Evidence]:
        chain = [first]
        for item in self._evidence[self._evidence.index(first) + 1 :]:
            if not item.is_chained:
                break
            chain.append(item)
        return chain

    def _named_by_engine(self, root: _Root, chain: list[Evidence]) -> _Root | None:
        """After an out-of-memory error, the engine's own next message can say what the memory was for."""
        is_exception = root.evidence.is_exception
        is_native_cuda_error = root.cause == "cuda_fault" and not is_exception
        if root.cause != "oom_runtime" and not is_native_cuda_error:
            return None
        for item in chain if is_exception else self._primary:
            cause = _engine_cause_of(item.text, self._engine)
            if cause != "unknown":
                return _Root(root.evidence, cause, root.text)
        return None

    def _more_exact(self, root: _Root) -> _Root | None:
        """Looks for a clue, or another rank's error, that gives a more exact cause than a vague root."""
        if root.cause not in _VAGUE_CAUSES and root.cause != "disk_full":  # the disk may be /dev/shm
            return None
        clues = [item for item in self._evidence if not item.is_exception and error_lines.CLUE.search(item.quote)]
        # Other ranks' NCCL errors follow from whatever ended the first one, so a sharper error wins over them.
        may_be_secondary = root.cause == "nccl_failure" or (
            root.cause in _VAGUE_CAUSES and not root.evidence.is_exception
        )
        peers = self._primary if may_be_secondary else []
        for item in [*clues, *peers]:
            cause = self._cause_of(item.text)
            is_exact = cause not in _VAGUE_CAUSES and cause != "broken_install"
            is_kernel_fault = cause == "cuda_fault" and root.cause != "cuda_fault" and _is_kernel_fault(item.text)
            is_only_known_cause = root.cause == "unknown" and cause != "unknown" and item in peers
            if is_exact or is_kernel_fault or is_only_known_cause:
                return _Root(item, cause, f"{item.text}\n{root.text}")
        return None
