"""`bench` beside `vllm bench serve`, in turns on the same server, compared through `--export-vllm`."""

import json
import os
import subprocess

from servedeck.backends.measure import stats
from tests.benchmarks.measuring import Figure
from tests.support import rigs

ROUNDS = int(os.environ.get("SERVEDECK_ROUNDS", "8"))
FIGURES = {"mean_ttft_ms": "TTFT", "mean_tpot_ms": "TPOT", "output_throughput": "tok/s"}


def _ours(box, load, seed):
    mode = f"--rate={load['rate']}" if "rate" in load else f"--concurrency={load['streams']}"
    lengths = [f"--input-tokens={load['counted']}", f"--output-tokens={load['output']}"]
    box.run(
        "bench", mode, *lengths, f"--requests={load['requests']}", f"--seed={seed}", "--export-vllm=ours.json", "-y"
    )
    return json.loads((box.root / "ours.json").read_text())


def _theirs(box, load, seed, model):
    """It warms up as ours does. Its length leaves out the chat template."""
    mode = f"--request-rate {load['rate']}" if "rate" in load else f"--max-concurrency {load['streams']}"
    words = (
        f"bench serve --backend openai-chat --endpoint /v1/chat/completions --host 127.0.0.1 --port {box.port} "
        f"--model {model} --tokenizer {rigs.MODEL} --dataset-name random --random-input-len {load['input']} "
        f"--random-output-len {load['output']} --num-prompts {load['requests']} {mode} --seed {seed} --ignore-eos "
        f"--temperature 0 --num-warmups {load.get('streams', 4)} --disable-tqdm "
        "--save-result --result-filename theirs.json"
    )
    program = rigs.rig("vllm-0.16.0/bin/vllm")
    assert box.spawn([program, *words.split()], rigs.SGLANG_ENV, stdout=subprocess.DEVNULL).wait() == 0
    return json.loads((box.root / "theirs.json").read_text())


def _compared(box, name, load):
    model = box.json("connect")["model"]
    ours, theirs = [], []
    for turn, side in enumerate(stats.abba(ROUNDS)):
        if side:
            ours.append(_ours(box, load, turn))
        else:
            theirs.append(_theirs(box, load, turn, model))
    assert not any(run["failed"] for run in (*ours, *theirs))
    assert ours[0]["total_output_tokens"] == theirs[0]["total_output_tokens"]
    for key, label in FIGURES.items():
        change = stats.compare([run[key] for run in theirs], [run[key] for run in ours])
        low, high = change.interval
        what = f"{name}: {label} {ours[-1][key]:.1f}, {change.percent:+.1f}% ({low:+.1f} to {high:+.1f})"
        yield Figure(what, abs(change.percent), "%", 5)


def paced(box):
    box.profile(flags={"step-ms": 15, "stream-ms": 0.2, "prefill-ms": 150})
    box.up()
    lengths = {"input": 200, "counted": 200, "output": 64}
    yield from _compared(box, "Paced, 16 streams", {**lengths, "streams": 16, "requests": 96})
    yield from _compared(box, "Paced, 10/s", {**lengths, "rate": 10, "requests": 150})


def real(box):
    """The chat template of this model adds 30 tokens."""
    program, model = rigs.llama()
    box.profile(flags={"m": model, "c": 4096, "parallel": 4, "t": 1}, engine="llamacpp", command=[program])
    box.up()
    lengths = {"input": 128, "counted": 158, "output": 32}
    yield from _compared(box, "llama-server, 1 stream", {**lengths, "streams": 1, "requests": 8})
    yield from _compared(box, "llama-server, 4 streams", {**lengths, "streams": 4, "requests": 16})
