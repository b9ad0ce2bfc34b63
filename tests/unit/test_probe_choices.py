"""The GPUs, variables and values that a probe chooses, and what it quotes of a failure."""

import os
from dataclasses import replace

import pytest

from servedeck.backends.agent.probe import failures
from servedeck.backends.agent.probe.rank import sums_to_check
from servedeck.backends.agent.store.folder import StateFolder
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.measure.probe_plan import widen_gpus
from servedeck.backends.measure.probe_report import slowest_memory_gb_s
from servedeck.backends.measure.probe_server import assigned_gpus, gpus_by_rank
from servedeck.backends.measure.probe_variants import risks, why_no_effect
from servedeck.backends.nodes.state import Gpu, Holder
from servedeck.backends.protocol.probe_results import Topology

SGLANG = ENGINES["sglang"]
VLLM = ENGINES["vllm"]
GPUS = [Gpu(index, f"GPU-{index}abc", total_mib=81_920) for index in range(8)]
WITH_DISPLAY_CARD = [replace(GPUS[0], total_mib=4096), *GPUS[1:3]]


def indexes(gpus):
    return [gpu.index for gpu in gpus]


@pytest.mark.parametrize(
    ("ranks", "order"),
    [
        (["DP1 TP0", "DP1 TP1", "DP0 TP1", "DP0 TP0"], [3, 2, 0, 1]),
        (["PP0 TP0", "PP1 TP0", "PP0 TP1", "PP1 TP1"], [0, 2, 1, 3]),
        (["DP0 PP0 TP0", "DP0 PP1 TP0", "DP1 PP0 TP1", "DP1 PP1 TP1"], [0, 2, 1, 3]),  # DP attention
        (["TP10", "TP9", "", "TP8"], [3, 1, 0]),
    ],
)
def test_the_gpus_of_one_tensor_parallel_group_come_first(ranks, order):
    gpus = [Gpu(index, holders=(Holder(index, 70_000, server="s", rank=rank),)) for index, rank in enumerate(ranks)]
    assert indexes(gpus_by_rank(gpus, "s")) == order


def test_a_stray_context_is_not_a_ranks_gpu():
    first = Holder(1, 70_000, server="s", rank="TP0")
    second = Holder(2, 70_000, server="s", rank="TP1")
    gpus = [Gpu(0, holders=(replace(second, mib=500),)), Gpu(1, holders=(first,)), Gpu(2, holders=(second,))]
    assert indexes(gpus_by_rank(gpus, "s")) == [1, 2]


@pytest.mark.parametrize(
    ("engine", "settings", "env", "expected"),
    [
        (SGLANG, {"tp_size": 2, "base_gpu_id": 2, "gpu_id_step": 2}, {}, [2, 4]),
        (SGLANG, {"tp_size": 2, "base_gpu_id": 1}, {"CUDA_VISIBLE_DEVICES": "7,GPU-5a,3"}, [5, 3]),
        (SGLANG, {"tp_size": 2, "device": "cpu"}, {}, []),
        (VLLM, {"tensor_parallel_size": 2}, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [4, 5]),
    ],
)
def test_a_server_that_holds_no_gpu_has_those_of_its_flags(engine, settings, env, expected):
    assert indexes(assigned_gpus(GPUS, engine, settings, env)) == expected


def test_a_display_card_neither_takes_part_nor_sets_the_memory_floor():
    assert indexes(assigned_gpus(WITH_DISPLAY_CARD, SGLANG, {"tp_size": 2}, {})) == [1, 2]
    assert indexes(widen_gpus([], WITH_DISPLAY_CARD, 2)) == [1, 2]
    assert indexes(widen_gpus([GPUS[2]], WITH_DISPLAY_CARD, 3)) == [2, 1, 0]
    topology = Topology(links=(), widths=(), memory_gb_s=(80, 3350, 3300), iommu=())
    assert slowest_memory_gb_s(topology, [1, 2]) == 3300


@pytest.mark.parametrize(
    ("settings", "own", "cumem", "nvls"),
    [
        ({}, None, "0", "0"),
        ({}, "1", "1", "1"),
        ({"enable_nccl_nvls": True}, None, "0", "1"),
        ({"enable_nccl_nvls": True}, "0", "0", "1"),
        ({"enable_symm_mem": True}, "0", "1", "1"),
        ({"moe_a2a_backend": "deepep_v2"}, None, "1", "0"),
    ],
)
def test_sglangs_flags_outrank_the_operators_variables_and_those_its_defaults(settings, own, cumem, nvls):
    env = {"NCCL_CUMEM_ENABLE": own, "NCCL_NVLS_ENABLE": own} if own else {}
    found = SGLANG.topology.collective_env(settings, env, "1.0.1")
    assert (found["NCCL_CUMEM_ENABLE"], found["NCCL_NVLS_ENABLE"]) == (cumem, nvls)


def test_the_deterministic_modes_pin_the_algorithm():
    settings = {"enable_deterministic_inference": True}
    old = SGLANG.topology.collective_env(settings, {}, "0.5.15")
    assert (old["NCCL_ALGO"], old.get("NCCL_MAX_NCHANNELS")) == ("allreduce:tree", None)
    assert SGLANG.topology.collective_env(settings, {}, "1.0.1")["NCCL_MAX_NCHANNELS"] == "8"
    assert VLLM.topology.collective_env({}, {"NCCL_PROTO": "LL"}, None) == {"NCCL_PROTO": "LL"}
    env = {"VLLM_BATCH_INVARIANT": "1"}
    variant = {"NCCL_PROTO": "LL"}
    before = VLLM.topology.collective_env({}, env, None)
    after = VLLM.topology.collective_env({}, env | variant, None)
    assert why_no_effect(variant, before, after) == "the engine sets NCCL_PROTO itself"


def test_a_variant_may_turn_p2p_back_on_after_a_warning():
    env = {"NCCL_P2P_DISABLE": "1"}
    variant = {"NCCL_P2P_LEVEL": "PHB", "NCCL_P2P_DISABLE": "0"}
    assert why_no_effect(variant, env, env | variant) is None
    assert "hangs" in risks((variant,))[0]


@pytest.mark.parametrize("world", [2, 3, 16, 17, 176, 177, 1000])
def test_every_rank_is_checked_with_new_sums_that_bf16_holds_exactly(world):
    for check in range(1, 30):
        sums = sums_to_check(world, check)
        assert all(min(values) >= 0 and sum(values) <= 256 for values in sums)
        assert all(any(own) for own in zip(*sums, strict=True))
        assert all(sum(now) != sum(then) for now, then in zip(sums, sums_to_check(world, check - 1), strict=True))


@pytest.mark.parametrize(
    ("following", "added"),
    [
        (["Cuda failure 2 'out of memory'"], " Last error: Cuda failure 2 'out of memory'"),
        (["[rank1]: Duplicate GPU detected", "frame #0: c10::Error"], " Last error: Duplicate GPU detected"),
        (["Exception raised from checkForNCCLErrors"], ""),
        (["[rank1]:[W101 ProcessGroupNCCL.cpp:1] Warning: destroy_process_group() was not called"], ""),
        ([], ""),
    ],
)
def test_the_line_after_last_error_is_quoted(following, added):
    error = "ncclUnhandledCudaError: Call to CUDA function failed."
    output = ["torch.distributed.DistBackendError: NCCL error", f"[rank1]: {error}", "[rank1]: Last error:", *following]
    assert failures.error_in(output) == error + added


def test_only_the_newest_logs_are_kept_and_their_secrets_are_masked(tmp_path):
    state = StateFolder(str(tmp_path))
    for day in range(10, 30):
        os.close(state.open_file(state.path("probe-logs", f"202001{day}T000000.000.log"), os.O_WRONLY))
    path = failures.keep_log(state, {"Output of rank 0": "failed with HF_TOKEN=hf_abcdefghijklmnopqrstuvwx"})
    names = sorted(os.listdir(os.path.dirname(path)))
    assert (len(names), names[0]) == (failures.KEPT_LOGS, "20200121T000000.000.log")
    with open(path) as file:
        text = file.read()
    assert "failed with HF_TOKEN" in text and "abcdefgh" not in text
