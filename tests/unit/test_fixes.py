"""The edits that a failure offers."""

from dataclasses import replace

import pytest

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.engines.remedies import refused_flag
from servedeck.profiles.edits import parse_edit
from tests.support.loglines import (
    AT,
    LLAMA,
    NO_ROOM,
    OOM,
    STAGES,
    V_INFO,
    VLLM,
    crash,
    launch,
    logged,
    read,
    traceback,
)


def refused(words):
    return read(f"usage: launch_server.py [-h]\nlaunch_server.py: error: {words}\n")


def edits(report):
    return [edit for fix in report.fixes for edit in fix.edits]


def sglang(flags, error):
    return read(logged(AT, f"server_args=ServerArgs(model_path='/m', {flags})") + crash(error))


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [
        ("--max-loaded-loras 8", ("max-loaded-loras=", "max-host-loras=8")),
        ("--cuda-graph-bs 1 2 4", ("cuda-graph-bs=", "cuda-graph-bs-decode=[1, 2, 4]")),
        ("--stream-output", ("stream-output=", "incremental-streaming-output=true")),
        ("--enable-ep-moe", ("enable-ep-moe=",)),
    ],
)
def test_a_renamed_flag_keeps_its_value_and_a_number_is_never_true(typed, wanted):
    assert refused(f"unrecognized arguments: {typed}").fixes[0].edits == wanted


def test_a_value_that_the_message_leaves_out_comes_from_the_command_line():
    report = refused("ambiguous option: --cuda-graph-max-bs could match --cuda-graph-max-bs-decode, --other")
    assert edits(report) == ["cuda-graph-max-bs="]
    known = ENGINES["sglang"].advisor.advise(replace(report, given={"cuda_graph_max_bs": 32}))
    assert edits(known) == ["cuda-graph-max-bs=", "cuda-graph-max-bs-decode=32"]


@pytest.mark.parametrize("fraction", [0.5, 0.9, 0.96])
def test_too_small_a_pool_never_gets_a_lower_fraction(fraction):
    report = sglang(f"mem_fraction_static={fraction}", "RuntimeError: Not enough memory. Please try to increase it.")
    values = [float(edit.partition("=")[2]) for edit in edits(report) if edit.startswith("mem-fraction-static=")]
    assert report.cause == "kv_budget_too_small" and report.fixes
    assert all(fraction < value < 1 for value in values) and bool(values) == (fraction < 0.95)


def test_a_smaller_tensor_parallel_size_leaves_gpus_for_the_pipeline():
    given = f"{V_INFO}non-default args: {{'tensor_parallel_size': 8, 'pipeline_parallel_size': 2}}\n"
    error = "ValueError: World size (16) is larger than the number of available GPUs (8) in this node."
    assert edits(read(given + traceback(error)))[0] == "tensor-parallel-size=4"


@pytest.mark.parametrize("eager", [False, True])
def test_a_fix_that_is_already_in_force_is_not_offered(eager):
    log = logged(V_INFO, f"non-default args: {{'enforce_eager': {eager}}}", "Capturing cudagraphs for decoding")
    report = read(log + traceback(OOM))
    assert report.cause == "oom_graph_capture" and ("enforce-eager=true" in edits(report)) != eager


@pytest.mark.parametrize("flag", ["old-name", "new_name"])
@pytest.mark.parametrize("value", ["3.10", "1e5", "007", "[1]"])
def test_a_value_carried_to_another_spelling_stays_as_it_was_typed(flag, value):
    (fix,) = refused_flag(f"error: unrecognized arguments: --{flag} {value}", {"old-name": "new-name"}, {})
    edit = parse_edit(fix.edits[-1])
    assert (edit.name, edit.value) == ("new-name", value)


def test_a_chunk_size_is_halved_as_it_was_typed_under_dp_attention():
    dump = "server_args=ServerArgs(chunked_prefill_size=2048, enable_dp_attention=True, dp_size=8)"
    assert "chunked-prefill-size=8192" in edits(read(logged(AT, dump, *STAGES["serving"]) + crash(OOM)))


def test_a_llama_context_that_does_not_fit_is_halved_from_the_one_it_tried():
    lines = "llama_context: n_ctx_seq (8192) < n_ctx_train (131072)\n"
    error = "llama_init_from_model: failed to initialize the context: failed to allocate buffer for kv cache\n"
    assert "ctx-size=4096" in edits(read(LLAMA + lines + NO_ROOM + error))


def test_a_launch_that_was_only_slow_gets_more_time():
    timed_out = "requests.exceptions.ReadTimeout: HTTPConnectionPool(port=1): Read timed out. (read timeout=600)"
    warm_up = logged(
        AT, "INFO:     Uvicorn running", "Initialization failed. warmup error: Traceback (most recent call last):"
    )
    assert "env.SGLANG_WARMUP_TIMEOUT=1800" in edits(read(launch("capture") + warm_up + timed_out + "\nKilled\n"))
    waited = traceback("TimeoutError: Timed out waiting for engine core processes to start.", function="<module>")
    assert "env.VLLM_ENGINE_READY_TIMEOUT_S=1800" in edits(read(VLLM + waited))


def test_a_host_cache_that_is_too_large_is_not_called_a_kill():
    report = sglang("enable_hierarchical_cache=True", "ValueError: Not enough host memory available. Requesting 900 GB")
    assert "Nothing was killed" in report.failure.details[0] and "enable-hierarchical-cache=" in edits(report)
