"""SGLang's own serving benchmark, as the reference for `servedeck bench`."""

import json
from dataclasses import dataclass
from pathlib import Path

# About the length of servedeck's prose prompts before the chat template, so that both tools cause the same prefill.
PROMPT_TOKENS = 48
# Finds the package without importing it, which would take many seconds.
FIND_SGLANG = "import importlib.util; print(importlib.util.find_spec('sglang').submodule_search_locations[0])"
PRINT_VERSION = "import importlib.metadata; print(importlib.metadata.version('sglang'))"


@dataclass(frozen=True)
class Rates:
    """What a benchmark found at one concurrency."""

    decode_tok_s: float
    total_tok_s: float
    output_tokens: int


def engine_version(commands, python):
    return commands.start("sglang-version", [python, "-c", PRINT_VERSION]).output().splitlines()[-1]


def _module(commands, python):
    package = Path(commands.start("find-sglang", [python, "-c", FIND_SGLANG]).output().splitlines()[-1])
    if (package / "benchmark" / "server_traffic.py").exists():
        return "sglang.benchmark.server_traffic"
    return "sglang.bench_serving"  # its name before 1.0


def run_engine_benchmark(commands, settings, streams, requests):
    # Not in the report's folder: this file holds the server's flags, unmasked.
    result_file = commands.box.root / f"engine-benchmark-{streams}.jsonl"
    options = {
        "backend": "sglang-oai-chat",
        "host": "127.0.0.1",
        "port": commands.box.port,
        "model": settings.model,
        "dataset-name": "random-ids",  # needs no download
        "random-input-len": PROMPT_TOKENS,
        "random-output-len": settings.tokens,
        "random-range-ratio": 1,
        "num-prompts": requests,
        "max-concurrency": streams,
        "seed": streams,
        "output-file": result_file,
    }
    argv = [settings.python, "-m", _module(commands, settings.python)]
    argv += [f"--{name}={value}" for name, value in options.items()]
    commands.start("engine-benchmark", argv).output()
    result = json.loads(result_file.read_text().splitlines()[-1])
    return Rates(1000 / result["median_tpot_ms"], result["output_throughput"], result["total_output_tokens"])
