"""The known engines, and reading a log whose engine is not known beforehand."""

from dataclasses import replace
from typing import TYPE_CHECKING, BinaryIO

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.llamacpp.engine import LLAMACPP
from servedeck.backends.engines.log_text import LogText, as_written
from servedeck.backends.engines.prediction import Prediction
from servedeck.backends.engines.sglang.engine import SGLANG
from servedeck.backends.engines.vllm.engine import VLLM
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.report import Report
from servedeck.profiles.errors import InputError
from servedeck.profiles.values import flag_name

if TYPE_CHECKING:
    from servedeck.backends.engines.reading.reader import LogReader

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (SGLANG, VLLM, LLAMACPP)}
UNDECIDED_CHUNKS = 4
"""How many chunks of a log are kept while its engine is not known yet."""
WHOLE_DUMP = 100
"""A log that lists this many settings is taken to list all that its engine has."""


def engine_of(text: str) -> Engine | None:
    """The engine that was launched last, else the one with the most lines of its own."""

    def last_launch(engine: Engine) -> int:
        return max(text.rfind(marker) for marker in engine.log.launch_markers)

    latest = max(ENGINES.values(), key=last_launch)
    if last_launch(latest) >= 0:
        return latest
    counts = {engine: engine.log.signature.count(text) for engine in ENGINES.values()}
    likeliest = max(counts, key=lambda engine: counts[engine])
    return likeliest if counts[likeliest] else None


class _AnyEngineReader:
    """Feeds a log to the reader of whichever engine it shows, and changes over where another engine is launched."""

    def __init__(self) -> None:
        self.reader: LogReader | None = None
        self.held: list[str] = []
        """The latest chunks, which a new reader starts with."""
        self._lines_before_held = 0

    def feed(self, chunk: str) -> None:
        self.held.append(chunk)
        self._hold_only(1 if self.reader else UNDECIDED_CHUNKS)
        if engine := self._new_engine(chunk):
            self.reader = engine.reader()
            self.reader.skip(self._lines_before_held)
            self.reader.feed("".join(self.held))
        elif self.reader:
            self.reader.feed(chunk)

    def _hold_only(self, count: int) -> None:
        while len(self.held) > count:
            self._lines_before_held += self.held.pop(0).count("\n")

    def _new_engine(self, chunk: str) -> Engine | None:
        if self.reader is None:
            return engine_of(chunk)
        current = ENGINES[self.reader.engine]
        others = [engine for engine in ENGINES.values() if engine is not current]
        if not any(marker in chunk for engine in others for marker in engine.log.launch_markers):
            return None
        latest = engine_of(chunk)
        return None if latest is current else latest


def _looks_binary(chunk: str) -> bool:
    start = chunk[:4096]
    return start.count("\0") + start.count("\ufffd") > len(start) // 10


def read_log(stream: BinaryIO, name: str) -> Report:
    """Read a whole log of any engine, in constant memory."""
    log = LogText(stream)
    any_engine = _AnyEngineReader()
    is_binary = False
    for chunk in as_written(log):
        is_binary = is_binary or _looks_binary(chunk)
        any_engine.feed(chunk)
    reader = any_engine.reader
    if reader is None:
        if not any(chunk.strip() for chunk in any_engine.held):
            raise InputError(f"{name} is empty.", log.damage or "Capture both streams: server > file 2>&1.")
        titles = ", ".join(engine.title for engine in ENGINES.values())
        problem = "is binary, not a log" if is_binary else f"is not a log of a known engine ({titles})"
        advice = log.damage or "Give the server's own output, from its start if possible."
        raise InputError(f"{name} {problem}.", advice)
    reader.finish()
    report = ENGINES[reader.engine].advisor.advise(reader.report())
    return replace(report, hints=(log.damage, *report.hints)) if log.damage else report


def predict_from_log(report: Report, changed: Settings) -> Prediction:
    """Predicts a launch from a log alone. With no node to ask for a catalog, settings are checked against the log."""
    engine = ENGINES[report.engine]
    if problems := engine.checks.check(changed, env={}, models={}):
        raise InputError(" ".join(problem.message for problem in problems))
    known_fields = {*report.flags, *engine.flags.defaults, *engine.flags.key_flags, "gpus"}
    memory_fields = {any_engine.flags.key_flags[0] for any_engine in ENGINES.values()}
    for field in changed:
        if field not in known_fields and (len(report.flags) >= WHOLE_DUMP or field in memory_fields):
            return Prediction(why=f"{flag_name(field)} is not a setting of this {engine.title}.")
    return engine.predict(report, changed)
