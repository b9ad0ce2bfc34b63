"""A benchmark's levels under the keys of `vllm bench serve --save-result`."""

import json
import time
from typing import Any

from servedeck.backends.protocol.results import BenchResult, Level
from servedeck.backends.protocol.timings import Distribution


def _latency_keys(name: str, times: Distribution | None) -> dict[str, float | None]:
    times = times or Distribution(None, None, 0)
    figures = {"mean": times.mean, "median": times.p50, "std": times.std, "p95": times.p95, "p99": times.p99}
    return {f"{figure}_{name}_ms": value for figure, value in figures.items()}


def _document(result: BenchResult, level: Level) -> dict[str, Any]:
    completed = level.requests - level.errors
    output_tok_s = level.total_tok_s or 0
    document = {
        "date": time.strftime("%Y%m%d-%H%M%S", time.localtime(result.time)),
        "endpoint_type": "openai-chat",
        "backend": "openai-chat",
        "label": "SIMULATED" if result.simulated else None,
        "model_id": result.model,
        "tokenizer_id": None,
        "num_prompts": level.requests,
        "request_rate": level.rate or "inf",
        "burstiness": 1.0,
        "max_concurrency": level.concurrency,
        "duration": level.seconds,
        "completed": completed,
        "failed": level.errors,
        "total_input_tokens": level.prompt_tokens,
        "total_output_tokens": level.output_tokens,
        "request_throughput": completed / level.seconds,
        "request_goodput": level.goodput_rps,
        "output_throughput": output_tok_s,
        "total_token_throughput": level.prompt_tokens and output_tok_s + level.prompt_tokens / level.seconds,
    }
    latencies = {"ttft": level.ttft_ms, "tpot": level.request_tpot_ms, "itl": level.chunk_gap_ms, "e2el": level.e2e_ms}
    for name, times in latencies.items():
        document |= _latency_keys(name, times)
    return document


def vllm_json(result: BenchResult) -> str:
    """One level a line, as vLLM's `--append-result` writes several runs."""
    return "".join(json.dumps(_document(result, level)) + "\n" for level in result.levels)
