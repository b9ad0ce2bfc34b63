"""What limits a server, from its figures and its flags."""

import io

import pytest

from servedeck.backends.engines.bottlenecks import Launched, find_bottleneck
from servedeck.backends.engines.registry import ENGINES, read_log
from servedeck.backends.protocol.report import Report
from servedeck.backends.protocol.traffic import Latencies, Traffic
from servedeck.profiles.edits import parse_edit
from tests.support.rigs import FIXTURES

FOUR_SLOTS = {"sglang": {"max_running_requests": 4}, "vllm": {"max_num_seqs": 4}, "llamacpp": {"parallel": 4}}
LONG_PROMPTS = {
    "prefill_tok_s": 9000,
    "decode_tok_s": 40,
    "ttft_ms": Latencies(9, 5000),
    "queue_ms": Latencies(9, 1),
}


def limit(engine="sglang", settings=None, report=None, **figures):
    report = report or Report(engine)
    server = Launched({**report.effective, **(FOUR_SLOTS[engine] if settings is None else settings)}, report)
    return find_bottleneck(Traffic(**{"window_s": 60, **figures}), server, ENGINES[engine].advisor.relief)


def launched(name):
    return read_log(io.BytesIO((FIXTURES / "recordings" / name).read_bytes()), name)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("figures", "kind"),
    [
        ({"running": 0, "queued": 0, "preemptions": 3}, None),
        ({"running": 4, "queued": 0, "kv_used_pct": 95}, None),
        ({"running": 4, "queued": 6, "kv_used_pct": 10}, "slots"),
        ({"running": 3, "queued": 6, "kv_used_pct": 10, **LONG_PROMPTS}, "slots"),
        ({"running": 4, "queued": 6, "kv_used_pct": 93}, "kv"),
        ({"running": 2, "queued": 6, "kv_used_pct": 70}, "kv"),
        ({"running": 2, "queued": 0, "kv_used_pct": 99, "preemptions": 3}, "preemption"),
        ({"running": 2, "queued": 0, "kv_used_pct": 9, "preemptions": 3, "window_s": 90000}, None),
        ({"running": 1, "queued": 0, "kv_used_pct": 20, **LONG_PROMPTS}, "prefill"),
        ({"running": 0, "queued": 2, "requests": 5, "prefill_tok_s": 2, "decode_tok_s": 1}, None),
        ({"running": 1, "queued": 1, "kv_used_pct": 5, "queue_ms": Latencies(9, 2)}, None),
    ],
)
def test_the_figures_name_the_limit(engine, figures, kind):
    found = limit(engine, **figures)
    assert (found and found.kind) == kind
    if found:
        assert found.evidence and found.fix.why and all(map(parse_edit, found.fix.edits))


def test_more_slots_are_offered_only_as_far_as_the_cache_would_hold_them():
    assert limit(running=4, queued=6, kv_used_pct=10).fix.edits == ("max-running-requests=10",)
    assert limit(running=4, queued=6, kv_used_pct=60).fix.edits == ("max-running-requests=6",)


def test_a_cap_is_each_replicas_own():
    settings = {"max_num_seqs": 4, "data_parallel_size": 2}
    assert limit("vllm", settings, running=4, queued=1, kv_used_pct=5) is None
    assert limit("vllm", settings, running=8, queued=4, kv_used_pct=5).fix.edits == ("max-num-seqs=6",)
    assert limit("vllm", {}, running=256, queued=4, kv_used_pct=5).kind == "slots"


def test_llamas_further_slots_keep_each_requests_context():
    report = Report("llamacpp", kv_tokens=2048, derived={"slot_context": 1024})
    assert limit("llamacpp", {"parallel": 2}, report, running=2, queued=4).fix.edits == ("parallel=6", "ctx-size=6144")


def test_a_full_cache_gets_the_memory_that_the_launch_left_free():
    found = limit("sglang", {}, launched("sglang-0.5.15-h200/fraction-0.5.log"), running=9, queued=5, kv_used_pct=97)
    name, _, value = found.fix.edits[0].partition("=")
    assert name == "mem-fraction-static" and 0.8 < float(value) < 0.97 and "tokens" in found.fix.why
    capped = limit("sglang", {}, launched("sglang-1.0.1/launch.log"), running=2, queued=1, kv_used_pct=97)
    assert capped.fix.edits == ("max-total-tokens=8192",)
