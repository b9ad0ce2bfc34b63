"""The engines, and telling them from a log."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.llamacpp.engine import LLAMACPP
from servedeck.backends.engines.log_text import LogText
from servedeck.backends.engines.prediction import Prediction
from servedeck.backends.engines.sglang.engine import SGLANG
from servedeck.backends.engines.vllm.engine import VLLM
from servedeck.backends.protocol.report import Report
from servedeck.profiles.errors import InputError

if TYPE_CHECKING:
    from servedeck.backends.engines.reading.reader import LogReader

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (SGLANG, VLLM, LLAMACPP)}
UNDECIDED_CHUNKS = 4
WHOLE_DUMP = 100
"""A log with this many settings lists all that its engine has."""


def engine_of(text: str) -> Engine | None:
    """The engine that was launched last, else the one with the most lines of its own."""
    launches = {max(map(text.rfind, engine.log.launch_markers)): engine for engine in ENGINES.values()}
    if max(launches) >= 0:
        return launches[max(launches)]
    counts = {engine: len(engine.log.signature.findall(text)) for engine in ENGINES.values()}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] else None


def read_log(stream: BinaryIO, name: str) -> Report:
    """Read a whole log of any engine, in constant memory."""
    reader: LogReader | None = None
    held: list[str] = []
    lines_before, binary = 0, False
    log = LogText(stream)
    for text in log:
        binary = binary or text[:4096].count("\0") + text[:4096].count("\ufffd") > min(len(text), 4096) // 10
        if len(held) == (UNDECIDED_CHUNKS if reader is None else 1):
            lines_before += held.pop(0).count("\n")
        held.append(text)
        others = [m for e in ENGINES.values() if reader and e.name != reader.engine for m in e.log.launch_markers]
        engine = engine_of(text) if reader is None or any(marker in text for marker in others) else None
        if engine and (reader is None or engine.name != reader.engine):
            reader, text = engine.reader(), "".join(held)
            reader.skip(lines_before)
            lines_before += sum(part.count("\n") for part in held[:-1])
            del held[:-1]
        if reader:
            reader.feed(text)
    if reader is None and not any(text.strip() for text in held):
        raise InputError(f"{name} is empty.", log.damage or "Capture both streams: server > file 2>&1.")
    if reader is None:
        titles = ", ".join(engine.title for engine in ENGINES.values())
        problem = "is binary, not a log" if binary else f"is not a log of a known engine ({titles})"
        raise InputError(
            f"{name} {problem}.", log.damage or "Give the server's own output, from its start if possible."
        )
    reader.finish()
    report = ENGINES[reader.engine].advisor.advise(reader.report())
    return replace(report, hints=(log.damage, *report.hints)) if log.damage else report


def predict_from_log(report: Report, changed: dict[str, Any]) -> Prediction:
    """With no node there is no catalog, so the log must show that the settings are this engine's."""
    engine = ENGINES[report.engine]
    if objections := engine.advisor.check(changed, {}, {}):
        raise InputError(" ".join(objection.message for objection in objections))
    memory_flags = {other.flags.key_flags[0] for other in ENGINES.values()}
    for field in changed.keys() - {*report.flags, *engine.flags.defaults, *engine.flags.key_flags, "gpus"}:
        if len(report.flags) >= WHOLE_DUMP or field in memory_flags:
            return Prediction(why=f"{field.replace('_', '-')} is no setting of this {engine.title}.")
    return engine.predict(report, changed)
