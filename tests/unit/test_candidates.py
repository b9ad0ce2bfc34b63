"""The set-ups that each engine offers for tuning."""

from dataclasses import replace

import pytest

from servedeck.backends.engines.bottlenecks import Launched
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.engines.tuning import Situation
from servedeck.backends.protocol.report import Report


def offered(engine, settings, derived=None, **situation):
    server = Launched({**settings, **(derived or {})}, Report(engine, derived=derived or {}))
    usual = Situation(server, None, 2000, 200, shares_prefix=False, has_real_text=True, has_gpus=True, cpus=16)
    return [" ".join(one.edits) for one in ENGINES[engine].advisor.tuning.candidates(replace(usual, **situation))]


def test_sglangs_are_centred_on_its_effective_values():
    settings = {"tp_size": 8, "chunked_prefill_size": 8192, "attention_backend": "fa3", "kv_cache_dtype": "auto"}
    assert offered("sglang", settings, {"max_running_requests": 48, "cuda_graph_max_bs_decode": 160}) == [
        "max-running-requests=96",
        "max-running-requests=192",
        "kv-cache-dtype=fp8_e4m3",
        "cuda-graph-max-bs-decode=320",
        "chunked-prefill-size=16384",
        "chunked-prefill-size=32768",
        "chunked-prefill-size=2048",
        "enable-mixed-chunk=true",
        "attention-backend=flashinfer",
        "tp-size=4 dp-size=2",
    ]


@pytest.mark.parametrize(
    ("engine", "settings", "pointless_with", "edit"),
    [
        ("sglang", {"disable_cuda_graph": True}, {"has_gpus": False}, "disable-cuda-graph="),
        ("sglang", {"speculative_algorithm": "EAGLE", "speculative_num_steps": 3}, {"has_real_text": False}, "steps=4"),
        ("vllm", {"enforce_eager": True}, {"has_gpus": False}, "enforce-eager="),
        ("vllm", {"max_num_batched_tokens": "8K"}, {"input_tokens": 50}, "max-num-batched-tokens=2048"),
        ("vllm", {"max_num_seqs": 8}, {"streams": 8}, "max-num-seqs=32"),
        ("llamacpp", {"gpu_layers": 10}, {"has_gpus": False}, "gpu-layers="),
    ],
)
def test_one_is_offered_only_where_it_can_help(engine, settings, pointless_with, edit):
    assert edit in " ".join(offered(engine, settings))
    assert edit not in " ".join(offered(engine, settings, **pointless_with))


@pytest.mark.parametrize(
    ("gpu_names", "is_offered"),
    [
        (("NVIDIA H100 80GB HBM3", "NVIDIA H200"), True),
        (("NVIDIA GH200 480GB",), True),
        (("NVIDIA B200",), False),
        (("NVIDIA GeForce RTX 5090",), False),
        (("NVIDIA H100 PCIe", "NVIDIA L40S"), False),
        ((), False),
    ],
)
def test_fa3_is_offered_only_on_hopper(gpu_names, is_offered):
    edits = offered("sglang", {"attention_backend": "flashinfer"}, gpu_names=gpu_names)
    assert ("attention-backend=fa3" in edits) is is_offered


def test_llama_servers_slots_keep_their_context_and_stop_at_the_streams():
    assert offered("llamacpp", {"parallel": 1, "threads": 4}, {"slot_context": 1024}, streams=6, has_gpus=False) == [
        "parallel=4 ctx-size=4096",
        "parallel=6 ctx-size=6144",
        "threads=8",
        "threads=16",
    ]
