"""A simulated vLLM: the lines of 0.16, and its memory arithmetic."""

import argparse
import time
from collections.abc import Iterator

from servedeck.backends.demo.simulated_launch import (
    CONTEXT_GIB,
    Counters,
    Flag,
    Launch,
    Step,
    add_flags,
    out_of_memory,
    progress_bar,
    traceback,
)
from servedeck.backends.demo.simulated_metrics import histogram_series

FLAGS = [
    Flag("model", "The model's folder or hub name."),
    Flag("host", "The address to listen on."),
    Flag("port", "The port to listen on.", int, default=8000),
    Flag("api-key", "The key that requests must carry."),
    Flag("tensor-parallel-size", "GPUs that each layer is split over.", int, default=1),
    Flag("data-parallel-size", "Replicas, each on GPUs of its own.", int, default=1),
    Flag(
        "gpu-memory-utilization", "The share of GPU memory for weights, activations and KV cache.", float, default=0.9
    ),
    Flag("max-model-len", "The longest request, in tokens.", int),
    Flag("max-num-seqs", "Requests decoded at once.", int),
    Flag("max-num-batched-tokens", "Tokens in one step.", int),
    Flag("kv-cache-dtype", "The KV cache's number format.", default="auto", choices=["auto", "fp8"]),
    Flag("speculative-config", "Speculative decoding, as JSON."),
]
ACTIVATIONS_GIB = 3.1
GRAPHS_GIB = 1.4
SHARDS = 12


def make_arg_parser(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """What the flag catalog asks of an install."""
    parser.add_argument("model_tag", nargs="?")
    for switch in ("--enforce-eager", "--enable-prefix-caching"):
        parser.add_argument(switch, action=argparse.BooleanOptionalAction)
    return add_flags(parser, FLAGS)


def parse_flags(words: list[str]) -> argparse.Namespace:
    return make_arg_parser(argparse.ArgumentParser(prog="vllm serve")).parse_args(words)


class VllmLaunch(Launch):
    """A launch of the simulated vLLM."""

    engine = "vllm"
    rank_title = "VLLM::Worker"
    shutdown_text = "Shutting down FastAPI HTTP server."

    @property
    def weights_gib(self) -> float:
        return self.costs.weights_gib / self.ranks

    @property
    def allowed_gib(self) -> float:
        return self.card_gib * float(self.flags["gpu_memory_utilization"])

    def line(self, text: str, level: str = "INFO") -> str:
        header = "(APIServer pid=1) "
        if not text.startswith("INFO:"):  # uvicorn's lines have their own
            stamp = time.strftime("%m-%d %H:%M:%S", time.localtime(self.clock()))
            header += f"{level} {stamp} [simulated.py:1] "
        return "".join(f"{header}{row}\n" for row in text.splitlines())

    def _crash(self, error: str) -> Step:
        self.failed = True
        return Step(0.3, self.line("EngineCore failed to start.\n" + traceback(error), "ERROR"))

    def steps(self) -> Iterator[Step]:
        flags = self.flags
        flags["model"] = flags.pop("model_tag") or flags["model"]
        defaults = vars(parse_flags([]))
        given = {name: value for name, value in flags.items() if value != defaults[name]}
        yield Step(1.5, self.line("vLLM API server version 0.16.0"))
        yield Step(0, self.line(f"non-default args: {given}"))
        model = self.read_model(flags["model"])
        if model is None:
            yield self._crash("OSError: Repo id must be in the form 'repo_name' or 'namespace/repo_name'")
            return
        self.costs = model.costs
        self.ranks = flags["tensor_parallel_size"]
        self.replicas = flags["data_parallel_size"]
        self.batch_limit = (flags["max_num_seqs"] or 256) * self.replicas
        self.draft_steps = 2 if flags["speculative_config"] else 0
        context = flags["max_model_len"] or model.positions
        for phase in (self._init(context), self._weights(), self._cache(context), self._graphs(), self._listen()):
            yield from phase
            if self.failed:
                return

    def _init(self, context: int) -> Iterator[Step]:
        yield Step(0.8, self.line(f"Using max model len {context}"))
        model = self.flags["model"]
        config = f"model='{model}', dtype=torch.bfloat16, max_seq_len={context}, tensor_parallel_size={self.ranks}"
        yield Step(0.5, self.line(f"Initializing a V1 LLM engine (v0.16.0) with config: {config}"), CONTEXT_GIB)

    def _weights(self) -> Iterator[Step]:
        yield Step(0.5, self.line(f"Starting to load model {self.flags['model']}..."))
        if self.weights_gib > self.card_gib - CONTEXT_GIB:
            yield self._crash(out_of_memory(0, self.card_gib))
            return
        for shard in range(SHARDS + 1):
            bar = progress_bar("Loading safetensors checkpoint shards", shard, SHARDS, 0.4)
            yield Step(0.4, bar, CONTEXT_GIB + self.weights_gib * shard / SHARDS)
        yield Step(0.2, self.line(f"Model loading took {self.weights_gib:.2f} GiB memory and 5.2 seconds"))
        if not self.flags["enforce_eager"]:
            yield Step(0.3, self.line("Using cache directory: simulated for vLLM's torch.compile"))
            yield Step(4, self.line("torch.compile takes 4.00 s in total"))

    def _cache(self, context: int) -> Iterator[Step]:
        budget = self.allowed_gib - self.weights_gib - ACTIVATIONS_GIB
        self.kv_tokens = self.tokens_in(budget)
        yield Step(0.5, self.line(f"Available KV cache memory: {budget:.2f} GiB"))
        if budget <= 0:
            yield self._crash("ValueError: No available memory for the cache blocks.")
        elif self.kv_tokens < context:
            yield self._crash(
                f"ValueError: To serve at least one request with the models's max seq len ({context}), "
                "more KV cache is needed, which is larger than the available KV cache memory. "
                f"The estimated maximum model length is {self.kv_tokens}."
            )
        else:
            yield Step(0.3, self.line(f"GPU KV cache size: {self.kv_tokens:,} tokens"), self.allowed_gib)

    def _graphs(self) -> Iterator[Step]:
        if self.flags["enforce_eager"]:
            yield Step(0.2, self.line("Graph capturing finished in 5 secs, took 0.0 GiB"))
            return
        self.largest_graph = 256
        held_gib = self.allowed_gib
        for kind in ("mixed prefill-decode, PIECEWISE", "decode, FULL"):
            for done in range(20):
                held_gib += GRAPHS_GIB / 40
                if held_gib + CONTEXT_GIB > self.card_gib:
                    yield Step(0, "\n")
                    yield self._crash(out_of_memory(0, self.card_gib))
                    return
                yield Step(0.13, progress_bar(f"Capturing CUDA graphs ({kind})", done, 19, 0.13), held_gib)
        yield Step(0.2, self.line(f"Graph capturing finished in 5 secs, took {GRAPHS_GIB} GiB"))

    def _listen(self) -> Iterator[Step]:
        yield Step(0.2, self.line("init engine (profile, create kv cache, warmup model) took 10.00 seconds"))
        yield Step(0.8, self.line("INFO:     Application startup complete."))

    def rate_line(self, counters: Counters, tok_s: float) -> str:
        rates = f"Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {tok_s:.1f} tokens/s"
        return self.line(
            f"Engine 000: {rates}, Running: {counters.running} reqs, Waiting: {counters.queued} reqs, "
            f"GPU KV cache usage: {self.kv_usage(counters):.1%}"
        )

    def metrics(self, counters: Counters) -> dict[str, float]:
        metrics = {
            "vllm:num_requests_running": counters.running,
            "vllm:num_requests_waiting": counters.queued,
            "vllm:kv_cache_usage_perc": self.kv_usage(counters),
            "vllm:generation_tokens_total": counters.tokens,
            "vllm:request_success_total": counters.finished,
            "vllm:prompt_tokens_total": counters.prompt_tokens,
            **histogram_series("vllm:time_to_first_token_seconds", counters.ttft),
            **histogram_series("vllm:inter_token_latency_seconds", counters.itl),
            **histogram_series("vllm:request_queue_time_seconds", counters.queue),
            **histogram_series("vllm:e2e_request_latency_seconds", counters.e2e),
        }
        if self.draft_steps:
            metrics["vllm:spec_decode_num_drafts_total"] = counters.steps
            metrics["vllm:spec_decode_num_accepted_tokens_total"] = counters.tokens - counters.steps
        return metrics
