import pytest

from servedeck.backends.agent.probe.supervisor import transports
from servedeck.backends.engines.topology import Parallelism
from servedeck.backends.measure import probe_report
from servedeck.backends.measure.probe_plan import parse_size
from servedeck.backends.measure.probe_variants import parse_variant
from servedeck.backends.protocol.facts import ModelFacts
from servedeck.backends.protocol.operations.measuring import RankMessage
from servedeck.backends.protocol.probe_results import PairSpeed, SizeTiming
from servedeck.profiles.errors import InputError

MODEL = ModelFacts({"hidden_size": 7168, "num_hidden_layers": 61}, weight_bytes=64 * 10**9)


def row(size, latency):
    return SizeTiming(size, latency, algbw_gb_s=1, busbw_gb_s=1, correct=True, range_us=(latency, latency))


def test_each_repeat_counts_at_its_slowest_rank():
    messages = [RankMessage(rank, size=8000, eager_us=times) for rank, times in enumerate([(1, 9, 2), (4, 1, 3)])]
    (found,) = probe_report.reduce_sizes(messages, 2, {8000: "", 16000: ""})
    assert (found.latency_us, found.range_us, found.busbw_gb_s) == (4, (3, 9), 2)


def test_the_models_own_sizes_lead():
    step = probe_report.DecodeStep.of(MODEL, Parallelism(draft_tokens=4, batch=8, prefill_chunk=2048), None)
    assert step.sizes() == {14336: "one request", 57344: "verify pass", 458752: "full batch", 29360128: "prefill chunk"}


@pytest.mark.parametrize(
    ("latency", "step_ms", "bound"),
    [(246, 50, "communication"), (10, 25, "memory bandwidth"), (10, 90, None), (246, None, None)],
)
def test_what_bounds_a_step(latency, step_ms, bound):
    step = probe_report.DecodeStep.of(MODEL, Parallelism(tensor_parallel=2), step_ms)
    found = probe_report.interpret("nccl", [row(14336, latency)], step, 1600, world=2, group_size=2)
    assert (found.bound, found.allreduce_ms, found.memory_floor_ms) == (bound, 122 * latency / 1000, 20)
    assert probe_report.interpret("gloo", [row(14336, latency)], step, 1600, world=2, group_size=2).bound is None


def test_the_one_slow_gpu_is_found():
    pairs = [PairSpeed((a, b), 9 if 2 in (a, b) else 20) for a in range(4) for b in range(a + 1, 4)]
    assert probe_report.slow_pairs(pairs, None).startswith("GPU 2 is slow with 3 partners")


def test_the_transports_are_read_from_nccls_log():
    log = "h:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read\n"
    log += "NCCL INFO Channel 01 : 1[1] -> 2[2] via SHM/direct/direct"
    assert transports(log) == ((0, 1, "P2P/CUMEM"), (1, 2, "SHM"))


def test_sizes_and_variants_as_typed():
    assert list(map(parse_size, ["14KiB", "1 MiB", "2kB", "16k", "64"])) == [14336, 1 << 20, 2000, 16384, 64]
    assert parse_variant("NCCL_ALGO=Ring,Tree env.NCCL_PROTO=LL") == {"NCCL_ALGO": "Ring,Tree", "NCCL_PROTO": "LL"}
    for text in ("", "3", "9GiB", "-2"):
        with pytest.raises(InputError):
            parse_size(text)
