"""Checks that take several launches of real SGLang. `-s` shows the figures."""

import json
import statistics
import subprocess
from pathlib import Path

import pytest

from tests.real.test_sglang import start_by_hand
from tests.support import rigs
from tests.support.box import free_port
from tests.support.sshd import Sshd

pytestmark = pytest.mark.timeout(1800)


def test_an_a_b_finds_a_real_difference(box):
    box.sglang_profile()
    sides = ["--a=max-running-requests=1", "--b=max-running-requests=4"]
    result = box.json("ab", "llm", *sides, "--concurrency=4", "--requests=8", "--max-tokens=32", "--yes")
    print(result["sentence"])
    assert result["verdict"] == "faster" and len(result["launches"]) == 8


def test_total_tok_s_agrees_with_sglangs_own_benchmark(box):
    box.sglang_profile()
    box.up()
    ours, theirs = [], []
    for seed in range(5):
        (level,) = box.json("bench", "--concurrency=4", "--requests=16", "--max-tokens=64", "--ignore-eos")["levels"]
        ours.append(level["total_tok_s"])
        words = (
            f"-m sglang.benchmark.server_traffic --backend sglang --host 127.0.0.1 --port {box.port} "
            f"--model {rigs.MODEL} "
            f"--dataset-name random-ids --tokenize-prompt --random-input-len {level['prompt_tokens'] // 16} "
            f"--random-output-len 64 --random-range-ratio 1 --num-prompts 16 --max-concurrency 4 --seed {seed} "
            "--output-file own.jsonl"
        )
        env = {**rigs.SGLANG_ENV, "SGLANG_USE_CPU_ENGINE": "1"}
        assert box.spawn([rigs.torch_python(), *words.split()], env, stdout=subprocess.DEVNULL).wait() == 0
        theirs.append(json.loads((box.root / "own.jsonl").read_text().splitlines()[-1])["output_throughput"])
    print("ours", ours, "theirs", theirs)
    assert statistics.median(ours) == pytest.approx(statistics.median(theirs), rel=0.05)


def test_a_second_launch_has_the_kv_tokens_that_the_first_predicts(box):
    box.sglang_profile(flags={"max-total-tokens": 100_000_000, "mem-fraction-static": 0.06})
    box.up()
    box.run("down", "--yes")
    predicted = box.json("explain", box.record(1) / "log", "--set=mem-fraction-static=0.12")["prediction"]["kv_tokens"]
    (planned,) = box.json("check", "llm", "--set=mem-fraction-static=0.12")["memory"]
    real = box.up("mem-fraction-static=0.12")["kv_tokens"]
    print("predicted", predicted, "real", real)
    assert predicted == pytest.approx(real, rel=0.05)
    assert (planned["corrected_from_run"], sum(planned["kv_tokens"]) / 2) == (1, pytest.approx(real, rel=0.1))


def test_an_edited_file_of_the_install_is_the_only_difference(box):
    box.sglang_profile()
    box.configure(ignore_env=["SGLANG_DISTRIBUTED_INIT_*"])
    (file,) = Path(rigs.sglang()).parents[1].glob("lib/*/site-packages/sglang/launch_server.py")
    original = file.read_bytes()
    box.up()
    try:
        file.write_bytes(original + b"# edited\n")
        box.up()
    finally:
        file.write_bytes(original)
    assert [d["name"] for d in box.json("diff", "1", "2")["differences"]] == ["edited sglang/launch_server.py"]


@pytest.mark.parametrize("log_level", ["info", "warning"])
def test_tensor_parallel_across_two_nodes(box, log_level):
    """Two sshd processes on loopback are the nodes. A CPU install needs its ranks to meet in a file."""
    nodes = [Sshd(box, name) for name in ("box1", "box2")]
    store = f"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=file://{box.root}/store #"
    script = Path(rigs.sglang()).read_text().replace("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=", store)
    script = script.replace('$(dirname "$0")', str(Path(rigs.sglang()).parent)).replace('"$@"', '"$@" $(cat ~/extra)')
    box.write("serve", script).chmod(0o755)
    box.write("box1/extra", "")
    box.write("box2/extra", f"--port {free_port()}")
    env = {**rigs.SGLANG_ENV, "SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    keys = {"nodes": ["box1", "box2"], "addresses": {"box1": "127.0.0.1"}, "python": rigs.torch_python()}
    flags = {"tp-size": 2, "sleep-on-idle": True, "log-level": log_level}
    box.profile(flags=flags, command=[str(box.root / "serve")], env=env, **keys)
    assert [member["state"] for member in box.up(options=[nodes[0].option])["members"]] == ["ready", "ready"]
    (level,) = box.json("bench", "box1", nodes[0].option, "--requests=1", "--max-tokens=8")["levels"]
    assert (level["errors"], level["output_tokens"]) == (0, 8)
    box.run("down", "--profile=llm", "--yes", nodes[0].option)
    box.wait_until_empty(but=[node.process.pid for node in nodes])


def test_imported_and_restarted_it_differs_only_by_the_edit(box):
    start_by_hand(box)
    box.run("profile", "import", "llm", "--from=local")
    box.configure(ignore_env=["SGLANG_DISTRIBUTED_INIT_*"])
    store = f"env.SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=file://{box.root}/second-store"
    assert box.up(store, "env.NCCL_DEBUG=WARN", options=["--replace"])["state"] == "ready"
    diff = box.json("diff", "1", "2")
    assert [(d["section"], d["name"], d["a"], d["b"]) for d in diff["differences"]] == [
        ("env", "NCCL_DEBUG", None, "WARN")
    ]
    assert (diff["same"], diff["unknown"]) == (["flags", "code", "model", "hardware"], [])
    assert "random_seed" in diff["folded"]
