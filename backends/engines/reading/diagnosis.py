"""Tells the cause of a failure from its consequences."""

from __future__ import annotations

import re
from dataclasses import dataclass

from servedeck.backends.engines.reading import error_lines
from servedeck.backends.engines.reading.causes import CAUSES, EngineName
from servedeck.backends.engines.reading.errors import TRACEBACK, ErrorCollector, Evidence
from servedeck.backends.protocol.masking import mask_text
from servedeck.backends.protocol.report import Failure, Stage
from servedeck.backends.protocol.states import CauseId

_OOM_BY_STAGE: dict[Stage, CauseId] = {
    "init": "gpu_occupied",
    "weights": "oom_weights",
    "graph_capture": "oom_graph_capture",
}
_VAGUE_CAUSES: tuple[CauseId, ...] = ("unknown", "nccl_failure", "cuda_fault")
"""Causes behind which another line may show a more exact one."""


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


def _joined(evidence: list[Evidence]) -> str:
    return "\n".join(item.text for item in evidence)


class Diagnosis:
    """Works a failure out from collected errors, of which at least one is an exception or fatal."""

    def __init__(self, errors: ErrorCollector, engine: EngineName) -> None:
        self._errors = errors
        self._engine = engine
        self._evidence = errors.evidence
        self._proofs = [item for item in errors.evidence if item.is_proof]
        self._primary = [item for item in self._proofs if not errors.is_consequence(item)]
        """The errors that do not just follow from another."""
        self._killed = next((item for item in errors.evidence if error_lines.KILLED.search(item.text)), None)

    def failure(self) -> Failure:
        root = self._root_of_primary_errors() if self._primary else self._root_of_consequences()
        first = root.evidence
        quote = first.quote
        if quote.rstrip().endswith(":"):
            quote = " ".join([quote, *first.context[:1]])
        exceptions = sum(item.is_exception and not item.is_chained for item in self._evidence)
        return Failure(
            cause=self._cause_by_stage(root),
            quote=mask_text(quote),
            text=mask_text(root.text),
            line=first.line,
            rank=first.rank,
            stage=first.stage,
            folded=max(0, exceptions + self._errors.dropped_exceptions - 1),
            certain=self._errors.has_fatal,
        )

    def _cause_of(self, text: str) -> CauseId:
        cause = _engine_cause_of(text, self._engine)
        return _common_cause_of(text) if cause == "unknown" else cause

    def _cause_by_stage(self, root: _Root) -> CauseId:
        """Where the engine does not say what GPU memory ran out for, the stage does."""
        if root.cause != "oom_runtime":
            return root.cause
        for text in [root.text, *(item.text for item in self._primary if not root.evidence.is_exception)]:
            if _engine_cause_of(text, self._engine) == "oom_runtime":
                return "oom_runtime"
        if re.search("Capture .{0,30}graph failed", root.text):
            return "oom_graph_capture"
        return _OOM_BY_STAGE.get(root.evidence.stage, "oom_runtime")

    def _root_of_consequences(self) -> _Root:
        """The process that failed first has left no error of its own."""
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
        return _Root(self._most_telling_line(), self._cause_of(text), text)

    def _most_telling_line(self) -> Evidence:
        for item in self._evidence:
            if not item.is_proof and self._cause_of(item.text) != "unknown":
                return item
        for item in self._proofs:
            if item.is_exception and not item.quote.startswith("EOFError"):
                return item
        return self._proofs[0]

    def _root_of_primary_errors(self) -> _Root:
        first = self._primary[0]
        chain = self._chain_from(first)
        causes = (self._cause_of(item.text) for item in chain)
        cause = next((cause for cause in causes if cause != "unknown"), None)
        root = _Root(first, cause or "unknown", _joined(chain))
        last = chain[-1]
        if cause is None and error_lines.ARGUMENT_CHECK.search(f"{last.innermost_frame}\n{last.quote}"):
            return _Root(last, "bad_flag", root.text)
        better = self._named_by_engine(root, chain) or self._more_exact(root)
        if better:
            return better
        return root if cause else self._unexplained(root)

    def _chain_from(self, first: Evidence) -> list[Evidence]:
        chain = [first]
        for item in self._evidence[self._evidence.index(first) + 1 :]:
            if not item.is_chained:
                break
            chain.append(item)
        return chain

    def _named_by_engine(self, root: _Root, chain: list[Evidence]) -> _Root | None:
        """The engine's next words can say what the memory was for."""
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
        """A clue, or another rank's error, that says more than a vague one."""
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
            is_only_word = root.cause == "unknown" and cause != "unknown" and item in peers
            if is_exact or is_kernel_fault or is_only_word:
                return _Root(item, cause, f"{item.text}\n{root.text}")
        return None

    def _unexplained(self, root: _Root) -> _Root:
        """No row knows the first error, but the way it ended or the heading of its traceback may tell."""
        first = root.evidence
        if self._killed and not first.is_exception and not error_lines.CRASHED.search(first.quote):
            return _Root(self._killed, "host_oom_killed", _joined(self._evidence))
        for item in self._evidence:
            if item.is_fatal and TRACEBACK in item.quote:
                return _Root(first, _engine_cause_of(item.quote, self._engine), root.text)
        return root
