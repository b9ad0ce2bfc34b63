"""What one launch says about the next."""

import pytest

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.engines.vllm.memory import share_of
from servedeck.backends.protocol.report import Report
from tests.support.loglines import (
    AT,
    OOM,
    STAGES,
    V_INFO,
    crash,
    launch,
    logged,
    read,
    traceback,
)
from tests.support.rigs import FIXTURES


def test_a_fraction_that_is_too_low_gives_the_sum_and_a_value_that_fits():
    loaded = launch("weights", 0.55) + AT + STAGES["capture"][0] + "\n"
    report = read(loaded + crash("RuntimeError: Not enough memory. Please try to increase --mem-fraction-static."))
    assert "-20.6 GiB. Raise the fraction above 0.77" in report.failure.details[0]
    value = float(report.fixes[0].edits[0].removeprefix("mem-fraction-static="))
    assert ENGINES["sglang"].predict(report, {"mem_fraction_static": value}).verdict == "fits"
    assert ENGINES["sglang"].predict(report, {"mem_fraction_static": 0.76}).verdict == "kv_budget_too_small"


GOOD = launch("weights") + "".join(
    f"{AT}{text}\n"
    for text in (
        "Load weight end. avail mem=33.17 GB, mem usage=60.83 GB.",
        "KV Cache is allocated. #tokens: 425664, KV size: 24.37 GB",
        "Capture cuda graph begin. avail mem=8.20 GB",
        "max_total_num_tokens=425664, available_gpu_mem=6.60 GB",
        "The server is fired up and ready to roll!",
    )
)


def test_a_good_run_predicts_that_a_higher_fraction_runs_out_in_capture():
    prediction = ENGINES["sglang"].predict(read(GOOD), {"mem_fraction_static": 0.95})
    assert prediction.verdict == "oom_graph_capture" and prediction.capture_free_gib == pytest.approx(0.9, abs=0.1)
    assert prediction.usable_range[0] < 0.88 < prediction.usable_range[1] < 0.95


@pytest.mark.parametrize("change", [{"model_path": "/other"}, {"tp_size": 4}, {"kv_cache_dtype": "fp8_e4m3"}])
def test_evidence_that_does_not_carry_over_gives_no_number(change):
    prediction = ENGINES["sglang"].predict(read(GOOD), {"mem_fraction_static": 0.9, **change})
    assert (prediction.verdict, prediction.kv_tokens, prediction.capture_free_gib) == ("unknown", None, None)


def recording(name):
    return read((FIXTURES / "recordings" / name).read_text())


def test_each_of_two_real_launches_predicts_the_other_and_a_binding_cap_predicts_nothing():
    low, high = (recording(f"sglang-1.0.1/fraction-{fraction}.log") for fraction in (0.06, 0.12))
    for earlier, later in ((low, high), (high, low)):
        change = {"mem_fraction_static": later.flags["mem_fraction_static"]}
        assert ENGINES["sglang"].predict(earlier, change).kv_tokens == pytest.approx(later.kv_tokens, rel=0.05)
    capped = ENGINES["sglang"].predict(recording("sglang-1.0.1/launch.log"), {"mem_fraction_static": 0.1})
    assert capped.kv_tokens is None and "max-total-tokens" in capped.why


def test_vllm_predicts_for_a_share_and_for_a_length():
    lines = (
        "vLLM API server version 0.16.0",
        "non-default args: {'model': '/m', 'max_model_len': 32768, 'gpu_memory_utilization': 0.9}",
        "Available KV cache memory: 16.00 GiB",
        "GPU KV cache size: 100,000 tokens",
        "Free memory on device (79.00/80.00 GiB) on startup. Desired GPU memory utilization is (0.9, 72 GiB).",
    )
    report, vllm = read("".join(f"INFO 03-01 10:00:00 [a.py:1] {line}\n" for line in lines)), ENGINES["vllm"]
    assert vllm.predict(report, {"gpu_memory_utilization": 0.8}).kv_tokens == pytest.approx(50_000, abs=1)
    assert vllm.predict(report, {"gpu_memory_utilization": 0.6}).verdict == "kv_budget_too_small"
    assert vllm.predict(report, {"max_model_len": "128K"}).verdict == "context_exceeds_kv"


def test_a_vllm_budget_far_below_zero_gets_more_than_a_small_step():
    lines = ["non-default args: {'gpu_memory_utilization': 0.1}", "Available KV cache memory: -12.00 GiB"]
    log = "".join(f"{V_INFO}{line}\n" for line in lines) + traceback(
        "ValueError: No available memory for the cache blocks"
    )
    assert read(log).fixes[0].edits == ("gpu-memory-utilization=0.9",)


def test_a_fraction_that_failed_is_not_said_to_fit():
    error = "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static."
    loaded = launch("weights") + logged(AT, "Load weight end. avail mem=33.17 GB, mem usage=60.83 GB.")
    for tried in (0.88, 0.85):
        assert ENGINES["sglang"].predict(read(loaded + crash(error)), {"mem_fraction_static": tried}).verdict != "fits"
    assert ENGINES["sglang"].predict(read(GOOD), {}).verdict == "fits"
    assert ENGINES["sglang"].predict(read(GOOD + crash(OOM)), {}).verdict == "unknown"


def sized_vllm(version, given, free=79):
    lines = (
        f"vLLM API server version {version}",
        f"non-default args: {given | {'model': '/m'}}",
        f"Using max model len {given.get('max_model_len', 32768)}",
        "Available KV cache memory: 16.00 GiB",
        "GPU KV cache size: 100,000 tokens",
        f"Free memory on device ({free:.2f}/80.00 GiB) on startup. Desired GPU memory utilization is (0.9, 72 GiB).",
    )
    return read(logged(V_INFO, *lines))


@pytest.mark.parametrize(
    ("report", "change", "verdict", "tokens"),
    [
        (sized_vllm("0.16.0", {}, free=74), {"gpu_memory_utilization": 0.95}, "gpu_occupied", None),
        (sized_vllm("0.35.0", {}), {"gpu_memory_utilization": 0.9}, "unknown", None),
        (sized_vllm("0.16.0", {"kv_cache_memory_bytes": 2**34}), {"gpu_memory_utilization": 0.8}, "fits", 100_000),
        (sized_vllm("0.16.0", {}), {"max_model_len": 65536}, "context_exceeds_model", 100_000),
        (sized_vllm("0.16.0", {"max_model_len": 4096}), {"max_model_len": 65536}, "fits", 100_000),
    ],
    ids=["more than was free", "a capped cache", "a fixed cache", "the model's limit", "a limit not known"],
)
def test_vllm_knows_the_limits_of_its_sum(report, change, verdict, tokens):
    prediction = ENGINES["vllm"].predict(report, change)
    assert (prediction.verdict, prediction.kv_tokens) == (verdict, tokens)


@pytest.mark.parametrize(
    ("version", "share"), [("0.19.1", 0.9), ("0.20.0", 0.92), ("0.33.0", 0.92), ("0.34.0", 1.0), (None, None)]
)
def test_an_unset_share_is_the_default_of_that_release_of_vllm(version, share):
    assert share_of(Report("vllm", version=version)) == share
