"""What every engine must do. A new engine adds its row to SAMPLES."""

import io
import json
import re
from typing import NamedTuple

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from servedeck.backends.engines.other import OTHER
from servedeck.backends.engines.reading.causes import CAUSES
from servedeck.backends.engines.reading.registry import meter_for
from servedeck.backends.engines.registry import ENGINES, read_log
from servedeck.backends.operations.command_line import command_line
from servedeck.backends.operations.import_files import from_text
from servedeck.backends.operations.importing import from_log
from servedeck.backends.operations.server_specs import server_specs
from servedeck.backends.protocol.codec import decode, encode
from servedeck.backends.protocol.facts import ModelFacts
from servedeck.backends.protocol.report import PHASES, Failure, Report
from servedeck.backends.protocol.words import SecretReference
from servedeck.profiles.edits import parse_edit
from servedeck.profiles.model import Profile
from servedeck.profiles.store import examples
from tests.support.rigs import FIXTURES, REPOSITORY


class Sample(NamedTuple):
    healthy_log: str
    poll: str
    running: int
    command: str
    flags: dict


SAMPLES = {
    "sglang": Sample(
        "recordings/sglang-1.0.1/launch.log",
        "recordings/sglang-1.0.1/metrics-2-during.txt",
        4,
        "/env/bin/python3.11 -u -m sglang.launch_server --model /m --tp=2 --cuda-graph-bs 1 2",
        {"model-path": "/m", "tp-size": 2, "cuda-graph-bs": [1, 2]},
    ),
    "vllm": Sample(
        "cases/vllm_serving_spec_decode.log",
        "recordings/vllm-0.35.0/metrics-registered-no-engine.txt",
        0,
        """/env/bin/python /env/bin/vllm serve /m -tp 2 --no-enable-prefix-caching -sc '{"method":"ngram"}'""",
        {
            "model": "/m",
            "tensor-parallel-size": 2,
            "enable-prefix-caching": False,
            "speculative-config": '{"method":"ngram"}',
        },
    ),
    "llamacpp": Sample(
        "recordings/llama-cpp-b9222/launch-verbosity4.log",
        "recordings/llama-cpp-b9222/slots-during-1.json",
        4,
        "./llama-server -m /m -ngl -1 --no-mmap",
        {"model": "/m", "gpu-layers": -1, "mmap": False},
    ),
}


@pytest.fixture(params=ENGINES)
def engine(request):
    return ENGINES[request.param]


def test_its_log_is_recognised_and_passes_its_landmarks(engine):
    data = (FIXTURES / SAMPLES[engine.name].healthy_log).read_bytes()
    report = read_log(io.BytesIO(data), "the log")
    assert (report.engine, report.phase, report.cause) == (engine.name, "serving", None)
    assert report.kv_tokens and report.memory.kv and engine.flags.models(report.flags)["model"]
    assert set(engine.log.landmarks) <= set(PHASES)
    for markers in (engine.log.launch_markers, engine.log.landmarks["weights"], engine.log.landmarks["serving"]):
        assert any(marker.encode() in data for marker in markers)
    assert engine.flags.models(engine.flags.settings(from_log(report, None).profile.flags)) == engine.flags.models(
        report.flags
    )


def test_its_command_is_found_and_imported_and_a_mention_of_it_is_not(engine):
    sample = SAMPLES[engine.name]
    profile = from_text(sample.command).profile
    assert (profile.engine, profile.flags) == (engine.name, sample.flags)
    pattern = re.compile(engine.traits.process)
    assert pattern.match("\0".join([*profile.command, ""]))
    assert not pattern.match("\0".join(["grep", *profile.command, ""]))


def test_its_poll_gives_the_running_requests(engine):
    sample = SAMPLES[engine.name]
    route = "/slots" if sample.poll.endswith(".json") else "/metrics"
    meter = meter_for(engine.api.metering({}))
    meter.update(lambda path: (200, (FIXTURES / sample.poll).read_text()) if path == route else (404, ""))
    assert meter.gauges.running == sample.running and meter.progress is not None


def test_every_cause_is_put_into_words_with_edits_that_parse(engine):
    for cause in CAUSES:
        report = engine.advisor.advise(Report(engine.name, "failed", failure=Failure(cause, "")))
        assert report.failure.summary
        assert all(fix.why for fix in report.fixes)
        assert all(parse_edit(edit).key == edit.partition("=")[0] for fix in report.fixes for edit in fix.edits)


def test_it_predicts_nothing_from_nothing(engine):
    prediction = engine.predict(Report(engine.name), {engine.flags.key_flags[0]: 0.5})
    assert (prediction.verdict, prediction.kv_tokens) == ("unknown", None) and prediction.why


def test_it_has_an_example(engine):
    profiles = [example.profile for example in examples() if example.profile.engine == engine.name]
    assert profiles and all(server_specs(profile, None, {})[0].argv() for profile in profiles)


def test_its_name_decides_nothing_outside_its_folder(engine):
    sources = [path for top in ("tui", "backends") for path in (REPOSITORY / top).rglob("*.py")]
    outside = [path for path in sources if not {"engines", "demo"} & set(path.parts)]
    assert [path for path in outside if f'"{engine.name}"' in path.read_text()] == []


WORD = st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]), max_size=12).filter(
    lambda t: not t.startswith(("-", "~")) and t.lower() != "false"  # a switch that is off is left out
)
NUMBER = st.integers(-99, 10**9) | st.floats(0.001, 1000)
NAME = st.from_regex(r"x[a-z]{1,4}(-[a-z]{1,3})?", fullmatch=True)


@pytest.mark.parametrize("name", ENGINES)
@given(
    flags=st.dictionaries(
        NAME, WORD | NUMBER | st.just(True) | st.lists(WORD | NUMBER, min_size=2, max_size=3), max_size=5
    ),
    env=st.dictionaries(st.from_regex(r"X_[A-F]{1,5}", fullmatch=True), WORD, max_size=3),
    cwd=st.sampled_from(["", "/srv/a b", "~/work"]),
)
@example(flags={}, env={"X_A": "$WORD"}, cwd="")
def test_a_profile_goes_to_a_command_line_and_back_unchanged(name, flags, env, cwd):
    model = {ENGINES[name].flags.model_flags["model"][0]: "/models/it's here"}
    profile = Profile(engine=name, command=list(ENGINES[name].program.command), flags=model | flags, env=env, cwd=cwd)
    (spec,) = server_specs(profile, None, {})
    assert from_text(command_line(cwd, spec.variables(), spec.argv())).profile == profile


ROLE_SETTINGS = [{}, {"node_rank": 1, "headless": True}, {"disaggregation_mode": "decode"}, {"sleep_idle_seconds": 5}]


def over_the_link(value):
    return decode(type(value), json.loads(json.dumps(encode(value))))


@pytest.mark.parametrize("settings", ROLE_SETTINGS)
@pytest.mark.parametrize("any_engine", [*ENGINES.values(), OTHER], ids=lambda engine: engine.name)
def test_what_it_tells_the_agent_arrives_whole_and_can_show_readiness(any_engine, settings):
    api = any_engine.api
    checks = [api.ready_check(settings), api.watch_check(settings)]
    for value in [any_engine.traits, *checks, api.metering(settings)]:
        assert over_the_link(value) == value
    is_follower = any_engine.topology.role_of(settings) == "follower"
    for check in checks:
        assert bool(check.requests) != is_follower
        assert bool(check.markers) == is_follower
    assert not (is_follower and api.metering(settings).engine)


def test_a_plain_launch_has_no_problem_and_one_rank(engine):
    assert engine.checks.check({}, {}, {"model": ModelFacts(config=None, weight_bytes=None)}) == []
    assert engine.topology.parallelism({}).tensor_parallel == 1


def test_a_memory_setting_below_zero_is_refused(engine):
    (problem,) = engine.checks.check({engine.flags.key_flags[0]: -1}, {}, {})
    assert (problem.severity, problem.cause) == ("error", "bad_flag")


def test_a_secret_flag_becomes_a_reference(engine):
    words = engine.flags.syntax.words({"api-key": {"file": "~/key"}})
    assert words == ["--api-key", SecretReference("api-key", file="~/key")]


def test_behind_a_wrapper_every_flag_is_read(engine):
    model = {engine.flags.model_flags["model"][0]: "/models/one"}
    wrapper = ["bash", "-e", "/srv/serve"]
    (spec,) = server_specs(Profile(engine=engine.name, command=wrapper, flags=model | {"port": 1}), None, {})
    assert "/models/one" in engine.requested(spec.argv(), wrapper=wrapper).values()
    short = engine.requested([*wrapper, "-m", "/models/one", "--port", "1"], wrapper=wrapper)
    assert list(short.values()) == ["/models/one", 1]
