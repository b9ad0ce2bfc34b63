"""On each real engine, harmless flags never change the answers, and a RoPE base ten times too small always does."""

import json

import pytest

from tests.support import rigs

pytestmark = pytest.mark.timeout(3600)
ROUNDS = 10
SMALL_BASE = 10_000


def llamacpp(box):
    program, model = rigs.llama()
    box.profile(flags={"m": model, "host": "127.0.0.1", "c": 4096, "t": 1}, engine="llamacpp", command=[program])
    harmless = ["metrics=true", "parallel=1", "ubatch-size=64", "ctx-size=2048", "parallel=2"]
    return harmless, f"rope-freq-base={SMALL_BASE}"


def sglang(box):
    box.sglang_profile()
    harmless = ["enable-metrics=true", "max-running-requests=1", "chunked-prefill-size=128", "disable-radix-cache=true"]
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": SMALL_BASE}}
    return harmless, f"json-model-override-args='{json.dumps(rope)}'"


def vllm(box):
    box.profile(engine="vllm", command=[rigs.vllm()], env={"PYTHONPATH": "", "VLLM_RPC_BASE_PATH": "/tmp"})
    harmless = ["max-num-seqs=1", "enable-prefix-caching=false", "max-num-batched-tokens=256", "max-num-seqs=4"]
    return harmless, f"hf-overrides='{json.dumps({'rope_theta': SMALL_BASE})}'"


@pytest.mark.parametrize("engine", [llamacpp, sglang, vllm])
def test_ten_harmless_comparisons_and_ten_with_a_fault(box, engine):
    """Each of ten launches is compared with the one before it, and then the faulty launch with all ten."""
    harmless, fault = engine(box)
    box.up()
    box.run("answers")
    edits_of_each = [[], *([edit] for edit in harmless)]
    sound = []
    for number in range(ROUNDS):
        box.up(*edits_of_each[number % len(edits_of_each)])
        sound.append(box.json("answers"))
    box.up(fault)
    faulty = [box.json("answers", f"--against={one['run']}", status=1) for one in sound]
    for name, comparisons in (("harmless", sound), ("faulty", faulty)):
        print(engine.__name__, name, [(round(one["kl"], 4), round(one["floor_kl"], 4)) for one in comparisons])
    assert [one["verdict"] for one in sound] == ["same"] * ROUNDS
    assert [one["verdict"] for one in faulty] == ["changed"] * ROUNDS
