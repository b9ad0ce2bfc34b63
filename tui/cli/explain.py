"""`explain`: a log file, with no node."""

from typing import BinaryIO

import click

from servedeck.backends.engines.registry import ENGINES, predict_from_log, read_log
from servedeck.backends.protocol.report import phase_seconds
from servedeck.profiles.errors import InputError
from servedeck.tui.cli.common import emit, json_option, set_option
from servedeck.tui.views.launch import report_lines
from servedeck.tui.views.text import STATE_STYLES, Line, line, rule, wrapped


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
    engine, document, prediction = ENGINES[report.engine], report.document(), None
    if edits:
        from servedeck.profiles.edits import parse_edit

        parsed = [parse_edit(edit) for edit in edits]
        changed = {engine.flags.field(edit.name): edit.value for edit in parsed if edit.table == "flags"}
        if any(edit.key == "env.CUDA_VISIBLE_DEVICES" for edit in parsed):
            changed["gpus"] = "others"
        prediction = predict_from_log(report, changed)
        document["prediction"] = prediction.document()

    def draw(width: int) -> list[Line]:
        title = line(
            (f" {engine.title} {report.version or ''}".rstrip(), "strong"),
            "  ",
            (report.state.upper(), STATE_STYLES[report.state]),
        )
        rows = [
            title,
            *report_lines(report, phase_seconds(report.phases, report.last_time), list(engine.log.landmarks), width),
        ]
        return rows + (
            [rule("Prediction", width), *wrapped(f"{prediction.verdict}. {prediction.describe()}", width)]
            if prediction
            else []
        )

    emit(as_json, document, draw)
