"""`explain`: a log file, with no node."""

from typing import BinaryIO

import click

from servedeck.backends.engines.prediction import Prediction
from servedeck.backends.engines.registry import ENGINES, predict_from_log, read_log
from servedeck.backends.protocol.cause_names import cause_name
from servedeck.backends.protocol.report import Report, phase_seconds
from servedeck.profiles.errors import InputError
from servedeck.tui.cli.printing import emit
from servedeck.tui.cli.shared_options import json_option, set_option
from servedeck.tui.render.launch import report_lines
from servedeck.tui.render.text import STATE_STYLES, Line, line, rule, wrapped


@click.command(short_help="Say what a log file shows, and why it failed.")
@click.argument("log", type=click.File("rb"))
@set_option
@json_option
def explain(log: BinaryIO, edits: tuple[str, ...], as_json: bool) -> None:
    """Read LOG, or - for stdin: its phases, memory and cause of failure. With --set, predict that launch.

    \b
      servedeck explain server.log
      docker logs llm 2>&1 | servedeck explain - --set mem-fraction-static=0.9
    """
    try:
        report = read_log(log, log.name)
    except OSError as error:
        raise InputError(f"{log.name}: {error.strerror}.") from None
    document = report.document()
    prediction = None
    if edits:
        prediction = _predict(report, edits)
        document["prediction"] = prediction.document()
    emit(as_json, document, lambda width: _lines(report, prediction, width))


def _predict(report: Report, typed_edits: tuple[str, ...]) -> Prediction:
    from servedeck.profiles.edits import parse_edit  # needs pydantic, which is slow to import

    engine = ENGINES[report.engine]
    edits = [parse_edit(text) for text in typed_edits]
    changed = {engine.flags.field(edit.name): edit.value for edit in edits if edit.table == "flags"}
    if any(edit.key == "env.CUDA_VISIBLE_DEVICES" for edit in edits):
        changed["gpus"] = "others"
    return predict_from_log(report, changed)


def _verdict_text(prediction: Prediction) -> str:
    if prediction.verdict == "fits":
        return "It fits."
    if prediction.verdict == "unknown":
        return "It is not known whether it fits."
    return f"It is likely to fail: {cause_name(prediction.verdict)}."


def _lines(report: Report, prediction: Prediction | None, width: int) -> list[Line]:
    engine = ENGINES[report.engine]
    name = f" {engine.title} {report.version or ''}".rstrip()
    seconds = phase_seconds(report.phases, report.last_time)
    rows = [line((name, "strong"), "  ", (report.state.upper(), STATE_STYLES[report.state]))]
    rows += report_lines(report, seconds, engine, width)
    if prediction:
        rows.append(rule("Prediction", width))
        rows += wrapped(f"{_verdict_text(prediction)} {prediction.describe()}", width)
    return rows
