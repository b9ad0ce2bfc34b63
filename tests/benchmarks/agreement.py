"""`bench` beside `vllm bench serve`, in turns on the same server, compared through `--export-vllm`."""

import json
import math
import os
import re
import statistics
import subprocess
from dataclasses import dataclass, replace

import httpx

from servedeck.backends.measure import stats
from tests.benchmarks.measuring import Figure
from tests.support import rigs

FIGURES = {"mean_ttft_ms": "TTFT", "mean_tpot_ms": "TPOT", "output_throughput": "tok/s"}
# The machine's speed drifts, so turns must be short, and vLLM's tool takes many seconds to import.
VLLM_IN_A_LOOP = """
import argparse, sys
from vllm.benchmarks import serve
parser = argparse.ArgumentParser()
serve.add_cli_args(parser)
for line in sys.stdin:
    serve.main(parser.parse_args(line.split()))
    print("END OF RUN", flush=True)
"""


@dataclass(frozen=True)
class Load:
    requests: int
    streams: int | None = None
    rate: float | None = None
    output_tokens: int = 32
    their_input_tokens: int = 128
    our_input_tokens: int = 128
    """Theirs leave out the chat template."""


class Tools:
    def __init__(self, box):
        self.box = box
        self.model = box.json("connect")["model"]
        self.runs = 0
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        self.vllm = box.spawn([rigs.rig("vllm-0.16.0/bin/python"), "-c", VLLM_IN_A_LOOP], rigs.SGLANG_ENV, **pipes)

    def _result(self, name):
        self.runs += 1
        result = json.loads((self.box.root / name).read_text())
        assert not result["failed"], name
        return result

    def ours(self, load):
        mode = f"--rate={load.rate}" if load.rate else f"--concurrency={load.streams}"
        lengths = [f"--input-tokens={load.our_input_tokens}", f"--output-tokens={load.output_tokens}"]
        further = [f"--requests={load.requests}", f"--seed={self.runs}", "--export-vllm=ours.json", "--yes"]
        self.box.run("bench", mode, *lengths, *further)
        return self._result("ours.json")

    def theirs(self, load):
        """Its warm-up would put its first prompt into the prefix cache. llama-server closes what it offers to keep."""
        mode = f"--request-rate {load.rate}" if load.rate else f"--max-concurrency {load.streams}"
        words = (
            f"--backend openai-chat --endpoint /v1/chat/completions --host 127.0.0.1 --port {self.box.port} "
            f"--model {self.model} --tokenizer {rigs.MODEL} --dataset-name random --seed {self.runs} {mode} "
            f"--random-input-len {load.their_input_tokens} --random-output-len {load.output_tokens} --ignore-eos "
            f"--num-prompts {load.requests} --temperature 0 --num-warmups 0 --ready-check-timeout-sec 0 "
            "--header Connection=close --disable-tqdm --save-result --result-filename theirs.json"
        )
        print(words, file=self.vllm.stdin, flush=True)
        assert any("END OF RUN" in line for line in self.vllm.stdout)
        return self._result("theirs.json")

    def compared(self, name, load, pairs):
        """Each of our runs against the one of theirs beside it, with a 95% interval."""
        ours, theirs = [], []
        for side in stats.abba(int(os.environ.get("SERVEDECK_PAIRS") or pairs)):
            if side:
                ours.append(self.ours(load))
            else:
                theirs.append(self.theirs(load))
        assert ours[0]["total_output_tokens"] == theirs[0]["total_output_tokens"]
        for key, label in FIGURES.items():
            changes = [100 * math.log(our[key] / their[key]) for our, their in zip(ours, theirs, strict=True)]
            change = statistics.fmean(changes)
            margin = stats.t_quantile(len(changes) - 1) * statistics.stdev(changes) / math.sqrt(len(changes))
            yield Figure(f"{name}: {label} {change:+.1f}% ±{margin:.1f}", abs(change), "%", 5)


def paced(box):
    box.profile(flags={"step-ms": 15, "stream-ms": 0.2, "prefill-ms": 150})
    box.up()
    tools = Tools(box)
    yield from tools.compared("Paced, 16 streams", Load(96, streams=16, output_tokens=64), pairs=6)
    yield from tools.compared("Paced, 10 a second", Load(100, rate=10, output_tokens=64), pairs=6)


def _computed_tokens(box):
    page = httpx.get(f"http://127.0.0.1:{box.port}/metrics", trust_env=False).text
    return float(re.search(r"(?m)^llamacpp:prompt_tokens_total (\S+)", page)[1])


def _with_equal_prompts(tools, load):
    """Our length is set so that the server computes as many prompt tokens as for theirs."""
    box = tools.box
    tools.theirs(load)
    before = _computed_tokens(box)
    tools.theirs(replace(load, requests=10))
    computed = (_computed_tokens(box) - before) / 10
    (level,) = box.json("bench", "--input-tokens=128", "--output-tokens=1")["levels"]
    return replace(load, our_input_tokens=round(computed + level["cached_tokens"] / level["requests"]))


def _on_llama_server(box):
    program, model = rigs.llama()
    flags = {"m": model, "c": 4096, "parallel": 4, "t": 1, "metrics": True, "cache-ram": 0}
    box.profile(flags=flags, engine="llamacpp", command=[program])
    box.up()
    return Tools(box)


def llama(box):
    tools = _on_llama_server(box)
    load = _with_equal_prompts(tools, Load(3, streams=1))
    yield from tools.compared("llama-server, 1 stream", load, pairs=50)


def llama_4_streams(box):
    tools = _on_llama_server(box)
    load = _with_equal_prompts(tools, Load(8, streams=4))
    yield from tools.compared("llama-server, 4 streams", load, pairs=50)


def llama_short_prompts(box):
    tools = _on_llama_server(box)
    load = _with_equal_prompts(tools, Load(8, streams=4, their_input_tokens=32, output_tokens=48))
    yield from tools.compared("The same, short prompts", load, pairs=18)


def llama_own_clock(box):
    """Each tool's TPOT over the one that the server logs for the same requests, so that drift cancels."""
    tools = _on_llama_server(box)
    load = _with_equal_prompts(tools, Load(8, streams=4))
    errors = {tools.ours: [], tools.theirs: []}
    for tool in [tools.ours, tools.theirs] * 5:
        measured_ms = tool(load)["mean_tpot_ms"]
        box.run("status")  # by now the last request's line is written
        logged = re.findall(
            r"(?<!prompt) eval time = +([\d.]+) ms / +(\d+) tokens", (box.record(1) / "log").read_text()
        )
        own_ms = statistics.fmean(float(ms) / (int(tokens) - 1) for ms, tokens in logged[-load.requests :])
        errors[tool].append(100 * (measured_ms / own_ms - 1))
    for name, found in zip(("ours", "vLLM's"), errors.values(), strict=True):
        what = f"4 streams: {name} TPOT to the server's, {min(found):+.1f} to {max(found):+.1f}%"
        yield Figure(what, abs(statistics.fmean(found)), "%", 5)
