"""Reading logs: the cases, the engines' real recordings, and the shapes that logs come in."""

import calendar
import codecs
import gzip
import io
import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from servedeck.backends.engines.reading.dumps import parse_dump
from servedeck.backends.engines.reading.lines import MAX_LINE
from servedeck.backends.engines.registry import ENGINES, read_log
from servedeck.backends.nodes.log_rows import Rows
from servedeck.backends.nodes.logbook import Logbook
from servedeck.backends.protocol.messages import LogPiece
from servedeck.profiles.errors import InputError
from tests.support.cases import CASES, check_case
from tests.support.loglines import AT, OOM, crash, launch, traceback
from tests.support.rigs import FIXTURES

RECORDINGS = FIXTURES / "recordings"
CAUSES = {
    "draft-context-too-short": "context_exceeds_model",
    "draft-graphs-then-missing-library": "broken_install",
    "fraction-0.995-fails": "oom_runtime",
    "bad-model-path": "model_unavailable",
    "context-too-long": "context_exceeds_model",
    "mem-fraction-too-small": "kv_budget_too_small",
    "port-in-use": "port_in_use",
    "port-in-use-by-sglang": "port_in_use",
    "unknown-flag": "bad_flag",
    "bad-choice": "bad_flag",
    "bad-device": "bad_flag",
    "bad-value": "bad_flag",
    "equals-syntax": "bad_flag",
    "removed-flag": "bad_flag",
    "quant-v-without-fa": "bad_flag",
    "kv-alloc": "context_exceeds_kv",
    "not-gguf": "model_unavailable",
    "truncated-model": "model_unavailable",
    "max-model-len": "context_exceeds_model",
    "no-gpu": "broken_install",
    "cpu-needs-triton": "broken_install",
    "worker-init": "broken_install",
    "tp-heads": "parallelism_mismatch",
}


def read(data):
    return read_log(io.BytesIO(data), "the log")


def reading(data):
    document = read(data).document()
    return {
        key: document[key]
        for key in ("engine", "state", "phase", "cause", "kv_tokens", "graph_capture", "fixes", "flags")
    }


def case(name):
    return (FIXTURES / "cases" / f"{name}.log").read_bytes()


@pytest.mark.parametrize("log", CASES, ids=lambda path: path.stem)
def test_a_case(log):
    report = read(log.read_bytes())
    assert check_case(log, report) == {}
    assert report.cause is None or (report.failure.summary and report.fixes)


@pytest.mark.parametrize("log", sorted(RECORDINGS.rglob("*.log")), ids=lambda path: str(path.relative_to(RECORDINGS)))
def test_a_recording(log):
    report, name = read(log.read_bytes()), log.stem.removeprefix("fail-")
    # 0.5.9 logs nothing when its scheduler is killed; 1.0.1 reports the signal.
    killed = "host_oom_killed" if name == "scheduler-killed" and "1.0.1" in str(log) else None
    assert (report.engine[:4], report.cause) == (log.relative_to(RECORDINGS).parts[0][:4], CAUSES.get(name, killed))
    assert (report.state == "failed") == bool(report.cause) and (report.cause or report.phase == "serving")


def prefixed(prefix):
    return lambda data: b"".join(prefix + line + b"\n" for line in data.rstrip(b"\n").split(b"\n"))


SHAPES = {
    "docker": prefixed(b"2026-03-01T10:00:00.123456789Z "),
    "docker json": lambda data: "".join(
        json.dumps({"log": line + "\n", "stream": "stderr"}) + "\n" for line in data.decode().split("\n")
    ).encode(),
    "docker desktop": prefixed(b"2026-03-01 10:00:00.123 | "),
    "ts": prefixed(b"Mar  1 10:00:00 "),
    "compose": prefixed(b"llm-1  | "),
    "kubectl": prefixed(b"[pod/llm-7d9f/server] "),
    "cri": prefixed(b"2026-03-01T10:00:00.123456789Z stderr F "),
    "journald": prefixed(b"Mar 01 10:00:00 gpu7 python[4242]: "),
    "ray": prefixed(b"\x1b[36m(Engine pid=4242, ip=192.0.2.1)\x1b[0m "),
    "python logging": prefixed(b"2026-03-01 10:00:00,123 - launcher - INFO - "),
    "a harness's logger": prefixed(b"[2026-03-01 10:00:00] [harness.servers] [INFO] [node_1] "),
    "slurm": prefixed(b" 0: "),
    "colour": lambda data: data.replace(b"\n", b"\x1b[0m\n\x1b[31m"),
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "indented": prefixed(b"    "),
    "in Markdown": lambda data: b"It fails:\n\n" + prefixed(b"    ")(data) + b"\nAny idea?\n",
    "quoted": prefixed(b"> "),
    "only carriage returns": lambda data: data.replace(b"\n", b"\r"),
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "utf-16 with no mark": lambda data: data.decode().encode("utf-16-le"),
    "invalid bytes": lambda data: b"\xff\x80 before\n" + data,
    "gzip": gzip.compress,
    "no carriage returns": lambda data: data.replace(b"\r", b""),
    "after a good launch": lambda data: case("sglang_stopped_sigterm_v1") + data,
    "after a failed launch": lambda data: case("sglang_gpu_occupied_ray") + data,
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["sglang_oom_graph_capture", "sglang_serving_eagle3", "vllm_oom_sampler_warmup"])
def test_a_log_as_people_have_it_reads_like_the_clean_one(name, shape):
    assert reading(SHAPES[shape](case(name))) == reading(case(name))


@pytest.mark.parametrize("shape", ["indented", "only carriage returns"])
@pytest.mark.parametrize("log", sorted((FIXTURES / "field").glob("*.log")), ids=lambda path: path.stem)
def test_a_pasted_log_has_the_same_error_on_the_same_line(log, shape):
    clean = log.read_bytes().replace(b"\r", b"\n")
    assert read(SHAPES[shape](clean)).document() == read(clean).document()


@pytest.mark.parametrize(
    ("line", "engine", "cause"),
    [
        (
            "ValueError: Free memory on device (3.1/79.1 GiB) on startup is less than desired GPU memory utilization",
            "vllm",
            "gpu_occupied",
        ),
        ("ValueError: No available memory for the cache blocks.", "vllm", "kv_budget_too_small"),
        ("RuntimeError: The memory capacity is unbalanced. Some GPUs may be occupied.", "sglang", "gpu_occupied"),
        ("RuntimeError: alloc_req_slots runs out of memory.", "sglang", "oom_runtime"),
        (
            "error loading model: error loading model architecture: unknown model architecture: 'x'",
            "llamacpp",
            "model_unsupported",
        ),
    ],
)
def test_an_engines_own_error_is_enough_to_tell_it(line, engine, cause):
    report = read(f"{line}\n".encode())
    assert (report.engine, report.cause) == (engine, cause)


def as_json_log(data):
    """vLLM's lines as its JSON formatter writes them. What has no header stays as it is."""
    lines = []
    for line in data.decode().split("\n"):
        if found := re.match(r"\((\w+) pid=(\d+)\) ([A-Z]+) (\S+ \S+) \[\S+\] (.*)", line):
            name, pid, level, time, message = found.groups()
            record = {"asctime": f"2026-{time},123", "levelname": level, "name": "vllm.v1", "processName": name}
            line = json.dumps({**record, "process": int(pid), "message": message})
        lines.append(line)
    return "\n".join(lines).encode()


@pytest.mark.parametrize("log", sorted((FIXTURES / "field").glob("vllm_*.log")), ids=lambda path: path.stem)
def test_a_json_log_reads_like_the_text(log):
    assert read(as_json_log(log.read_bytes())) == read(log.read_bytes())


SURVIVED = (
    "[2026-03-01 10:00:00] Error in request: too long\n"
    + traceback("ValueError: too long")
    + '[2026-03-01 10:00:00] INFO:     127.0.0.1:4000 - "POST /generate HTTP/1.1" 500 Internal Server Error\n'
)
DECODE = f"{AT}Decode batch, #running-req: 1, gen throughput (token/s): 9.0, #queue-req: 0\n"


@pytest.mark.parametrize("between", ["", DECODE])
def test_tracebacks_that_a_server_survives_are_parsed_once_and_hide_no_failure(between, monkeypatch):
    reader = ENGINES["sglang"].reader()
    parsed = []
    take_line = reader._take_line
    monkeypatch.setattr(reader, "_take_line", lambda line: (parsed.append(line), take_line(line)))
    log = launch("serving") + (SURVIVED + between) * 5000
    reader.feed(log)
    assert reader.report().state == "ready" and len(parsed) < 1000
    reader.feed(crash(OOM))
    failure = reader.report().failure
    assert (failure.quote, failure.line) == (OOM, log.count("\n") + 3)


def test_a_log_cut_at_either_end():
    data = case("sglang_oom_graph_capture")
    assert read(data[data.index(b"Load weight end") :]).cause == "oom_graph_capture"
    early = read(data[: data.index(b"Load weight end")])
    assert (early.state, early.phase, early.cause) == ("starting", "weights", None)


@pytest.mark.parametrize(
    "log", [log for log in CASES if "cause" not in log.with_suffix(".json").read_text().replace('"cause": null', "")]
)
def test_no_beginning_of_a_healthy_log_is_a_certain_failure(log):
    reader = ENGINES[log.name.partition("_")[0]].reader()
    for line in log.read_bytes().decode().split("\n"):
        reader.feed(line + "\n")
        failure = reader.report().failure
        assert not (failure and failure.certain), line


@pytest.mark.parametrize(
    ("data", "words"), [(b"", "empty"), (bytes(range(256)) * 9, "binary"), (b"Dear diary\n", "known engine")]
)
def test_what_is_no_log_is_refused(data, words):
    with pytest.raises(InputError, match=words):
        read(data)


def test_an_endless_line_is_not_held():
    reader = ENGINES["sglang"].reader()
    for _ in range(8):
        reader.feed("x" * MAX_LINE)
        assert len(reader.lines.pending) <= MAX_LINE
    reader.feed("\n" + case("sglang_oom_graph_capture").decode())
    assert reader.report().cause == "oom_graph_capture"


@settings(max_examples=60)
@given(st.sampled_from(CASES), st.lists(st.integers(1, 3000), min_size=1, max_size=12))
def test_any_split_into_pieces_gives_the_same_report(log, sizes):
    text, kind = log.read_bytes().decode(), ENGINES[log.name.partition("_")[0]].reader
    whole, pieces, position = kind(), kind(), 0
    whole.feed(text)
    for number, size in enumerate(itertools.cycle(sizes)):
        pieces.feed(text[position : position + size])
        if number % 500 < 5:
            pieces.report()  # looking must change nothing
        if (position := position + size) >= len(text):
            break
    assert pieces.report() == whole.report()


LINES = sorted({line[:400] for log in [*CASES, *RECORDINGS.rglob("*.log")] for line in log.read_bytes().split(b"\n")})
FIGURES = st.sampled_from([b"0", b"-1", b"9" * 400, b"1e999", b"0.0", b"", b"nan", b"None", b"[", "²".encode()])
DAMAGED = st.builds(lambda line, figure: re.sub(rb"(?<=[=( ])\d[\d.]*", figure, line), st.sampled_from(LINES), FIGURES)


@settings(max_examples=200)
@given(st.lists(st.one_of(st.sampled_from(LINES), DAMAGED, st.binary(max_size=40)), max_size=40))
def test_no_bytes_make_a_reader_raise(lines):
    for engine in ENGINES.values():
        reader = engine.reader()
        reader.feed(b"\n".join(lines).decode(errors="replace"))
        report = engine.advisor.advise(reader.report(exited=True))
        json.dumps(
            [report.document(), engine.predict(report, {engine.flags.key_flags[0]: 0.5}).document()], allow_nan=False
        )


@pytest.mark.parametrize("unit", ["(", "'", " ", "1", "%|", "a.", "[", "Error", "--a-", "api_key=", "50%| 1/2 ["])
@pytest.mark.timeout(60)
def test_no_long_line_stalls_a_reader(unit):
    for start in (b"", b"server_args=ServerArgs(", b"Traceback (most recent call last):\nValueError: "):
        assert read(b"Load weight begin\n" + start + unit.encode() * 30_000 + b"\n").engine == "sglang"


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.from_regex(r"[a-z_]{1,8}", fullmatch=True), VALUES, max_size=6), st.text())
def test_an_argument_dump_comes_back_whole_and_any_text_is_survived(flags, junk):
    assert parse_dump(", ".join(f"{name}={value!r}" for name, value in flags.items()) + ")" + junk) == flags
    assert parse_dump(repr(flags)[1:]) == flags
    assert isinstance(parse_dump(junk), dict)


def test_warnings_are_those_since_ready_with_each_wording_once_and_none_that_is_routine():
    text = (
        "0.00.100.000 W load: an early warning\n"
        "0.01.000.000 I main: server is listening on http://127.0.0.1:8080\n"
        "0.02.000.000 W slot update_slots: id 0 | task 1 | input truncated, n_ctx = 512\n"
        "0.03.000.000 W srv  prompt_save:  - saving prompt with length 228\n"
        "0.04.000.000 W slot update_slots: id 1 | task 7 | input truncated, n_ctx = 512\n"
    )
    book = Logbook(ENGINES["llamacpp"])
    book.add(LogPiece("text", 0, len(text), text))
    assert [row.line for row in Rows(book).warnings()] == [5]


@pytest.mark.parametrize(
    ("logged", "now", "seconds"),
    [
        ("06-01 12:00:00", (2027, 6, 1, 12, 0, 30), 30),
        ("12-31 23:59:50", (2027, 1, 1, 0, 0, 20), 30),
        ("12-31 12:00:00", (2027, 1, 2, 12, 0, 0), 2 * 86400),
        ("02-28 23:59:50", (2027, 3, 1, 0, 0, 20), 30),
        ("02-29 23:59:50", (2028, 3, 1, 0, 0, 20), 30),
        ("06-01 14:00:00", (2027, 6, 1, 12, 0, 0), -7200),  # a container's clock in another zone
    ],
)
def test_a_line_of_vllm_has_its_true_age_although_it_names_no_year(logged, now, seconds):
    reader = ENGINES["vllm"].reader()
    assert reader.age(reader.seconds(logged), calendar.timegm(now), uptime=0) == seconds
