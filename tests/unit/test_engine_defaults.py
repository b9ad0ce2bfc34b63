"""What a plan calls the engine's default is what the flag would have to say, and is the engine's own choice."""

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes.reports import engine_defaults
from servedeck.backends.protocol.report import Report
from tests.support.loglines import read
from tests.support.rigs import FIXTURES


def test_shares_of_dp_attention_are_added_up():
    report = read((FIXTURES / "cases" / "sglang_serving_dp_attention.log").read_text())
    defaults = engine_defaults(ENGINES["sglang"], ["python", "-m", "sglang.launch_server"], {}, report)
    assert (defaults["chunked_prefill_size"], defaults["max_running_requests"]) == (4 * 2048, 4 * 4097)
    assert "schedule_conservativeness" not in defaults


def test_a_value_that_a_variable_may_have_given_is_no_default():
    report = Report("llamacpp", flags={"ctx_size": 8192})
    assert engine_defaults(ENGINES["llamacpp"], ["llama-server"], {}, report) == {"ctx_size": 8192}
    assert engine_defaults(ENGINES["llamacpp"], ["llama-server"], {"LLAMA_ARG_CTX_SIZE": "8192"}, report) == {}
