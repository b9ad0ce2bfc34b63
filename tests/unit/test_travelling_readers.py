"""The log readers run on a node, and their reports travel back as JSON."""

import json
import subprocess
import sys

import pytest

from servedeck.backends.engines.reading.registry import reader_for
from servedeck.backends.engines.registry import ENGINES, read_log
from servedeck.backends.protocol.codec import decode, encode
from servedeck.backends.protocol.report import Report
from servedeck.backends.transports.payload import shipped_modules
from tests.support.loglines import AT, read
from tests.support.rigs import FIXTURES

LOGS = sorted([*FIXTURES.glob("cases/*.log"), *FIXTURES.glob("recordings/*/*.log")])


def through_json(report):
    return decode(Report, json.loads(json.dumps(encode(report), allow_nan=False)))


def modules_after(code):
    program = f"import sys\n{code}\nprint(*(name for name in sys.modules if name.startswith('servedeck.')))"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


@pytest.mark.parametrize("log", LOGS, ids=lambda log: f"{log.parent.name}/{log.stem}")
def test_a_report_survives_json(log):
    with log.open("rb") as stream:
        report = read_log(stream, log.name)
    assert through_json(report) == report


@pytest.mark.parametrize(
    "value",
    [
        "(1, (2,))",
        "{2, 1}",
        "b'x'",
        "{1: 2, (3,): 4}",
        "1e999",
        "nan",
        "1j",
        "...",
        r"'\ud83d\ude00'",
        "0x" + "f" * 4000,
    ],
    ids=lambda value: value[:20],
)
def test_a_flag_that_json_cannot_hold_is_made_to_fit(value):
    report = read(f"{AT}server_args=ServerArgs(odd={value}, tp_size=2)\n")
    assert report.flags.keys() == {"odd", "tp_size"}
    assert through_json(report) == report


@pytest.mark.parametrize("name", ENGINES)
def test_a_reader_imports_only_what_travels_and_no_other_engine(name):
    loaded = modules_after(f"from {reader_for.__module__} import reader_for\nreader_for({name!r})().report()")
    assert loaded <= shipped_modules().keys()
    assert {other for other in ENGINES if f"servedeck.backends.engines.{other}" in loaded} == {name}


def test_an_unknown_engine_has_no_reader():
    assert reader_for("other") is None


def test_the_engines_import_no_reader_until_a_log_is_read():
    loaded = modules_after("import servedeck.backends.engines.registry")
    assert not [name for name in loaded if name.endswith((".reader", ".causes", ".faults"))]
