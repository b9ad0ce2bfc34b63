"""A simulated SGLang: the lines of 0.5.11, and its memory arithmetic."""

import argparse
import random
import time
from collections.abc import Iterator

from servedeck.backends.demo.simulated_launch import (
    CONTEXT_GIB,
    Counters,
    Flag,
    Launch,
    Model,
    Step,
    add_flags,
    out_of_memory,
    progress_bar,
    traceback,
)
from servedeck.backends.demo.simulated_metrics import histogram_series

FLAGS = [
    Flag("model-path model", "The model's folder or hub name."),
    Flag("host", "The address to listen on.", default="127.0.0.1"),
    Flag("port", "The port to listen on.", int, default=30000),
    Flag("api-key", "The key that requests must carry."),
    Flag("tp-size tensor-parallel-size", "GPUs that each layer is split over.", int, default=1),
    Flag("dp-size data-parallel-size", "Replicas, each on GPUs of its own.", int, default=1),
    Flag("mem-fraction-static", "The share of GPU memory for weights and KV pool.", float),
    Flag("max-running-requests", "Requests decoded at once.", int),
    Flag("context-length", "The longest request, in tokens.", int),
    Flag("chunked-prefill-size", "Tokens in one prefill step.", int),
    Flag("cuda-graph-max-bs", "The largest batch that gets a decode graph.", int),
    Flag("kv-cache-dtype", "The KV pool's number format.", default="auto", choices=["auto", "fp8_e4m3", "bfloat16"]),
    Flag("attention-backend", "The attention kernels.", choices=["flashinfer", "fa3", "triton"]),
    Flag("speculative-algorithm", "Turns on speculative decoding.", choices=["EAGLE", "EAGLE3", "NEXTN"]),
    Flag("speculative-draft-model-path", "The draft model."),
    Flag("speculative-num-steps", "Draft steps before each verify pass.", int),
    Flag("speculative-eagle-topk", "Branches in each draft step.", int),
    Flag("speculative-num-draft-tokens", "Tokens in each verify pass.", int),
    Flag(
        "disaggregation-mode",
        "The role in a prefill/decode pair.",
        default="null",
        choices=["null", "prefill", "decode"],
    ),
    Flag("disaggregation-transfer-backend", "How KV blocks travel.", default="mooncake", choices=["mooncake", "nixl"]),
    Flag("nnodes", "Nodes in all.", int, default=1),
    Flag("node-rank", "This node's rank.", int, default=0),
    Flag("dist-init-addr", "Where the ranks meet."),
    Flag("random-seed", "The sampling seed.", int),
    Flag("enable-metrics", "Serve /metrics.", bool),
    Flag("enable-mixed-chunk", "Decode in the same steps as prefill.", bool),
    Flag("enable-hierarchical-cache", "Keep evicted KV blocks in host memory.", bool),
    Flag("disable-cuda-graph", "Decode without graphs.", bool),
    Flag("disable-radix-cache", "Reuse no prefixes.", bool),
    Flag("disable-piecewise-cuda-graph", "Prefill without graphs.", bool),
    Flag("enforce-piecewise-cuda-graph", "Prefill graphs even where they are off by default.", bool),
]
GRAPH_SIZES = [1, 2, 4, 8, 12, *range(16, 257, 8), *range(272, 513, 16)]
SHARDS = 16
NO_CONFIG = "OSError: Can't load the configuration."


class ServerArgs:
    """What the flag catalog asks of an install."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> None:
        add_flags(parser, FLAGS)


def parse_flags(words: list[str]) -> argparse.Namespace:
    return add_flags(argparse.ArgumentParser(prog="launch_server.py"), FLAGS).parse_args(words)


def _batch_labels(sizes: list[int]) -> list[str]:
    return [f"Capturing batches (bs={size} avail_mem={{}} GB)" for size in reversed(sizes)]


class SGLangLaunch(Launch):
    """A launch of the simulated SGLang."""

    engine = "sglang"
    rank_title = "sglang::scheduler"
    shutdown_text = "SIGTERM received. Draining requests and shutting down..."
    free_gib = 0.0

    @property
    def usable_gib(self) -> float:
        return self.card_gib - CONTEXT_GIB

    @property
    def held_gib(self) -> float:
        return self.card_gib - self.free_gib

    def line(self, text: str, rank: int | None = None) -> str:
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.clock()))
        if rank is not None and self.ranks > 1:
            stamp += f" TP{rank}"
        return f"[{stamp}] {text}\n"

    def _from_each_rank(self, seconds: float, text: str, held_gib: float | None = None) -> Iterator[Step]:
        yield Step(seconds, "")
        yield Step(0, "".join(self.line(text, rank) for rank in range(self.ranks)), held_gib)

    def _crash(self, error: str, first_rank: int = 0) -> Iterator[Step]:
        self.failed = True
        others = [rank for rank in range(self.ranks) if rank != first_rank]
        for rank in [first_rank, *others]:
            yield Step(0.02, self.line("Scheduler hit an exception: " + traceback(error), rank))
        yield Step(0.2, self.line("Received sigquit from a child process. It usually means the child failed."))

    def _choose_unset_flags(self, model: Model) -> list[str]:
        """Returns what the engine says about its choices."""
        flags = self.flags
        notes = []
        chosen = {
            "mem_fraction_static": 0.806 if model.multimodal else 0.848,  # it keeps room for the vision tower
            "chunked_prefill_size": 8192,
            "random_seed": random.randrange(10**9),
            "cuda_graph_max_bs": 512 if flags["tp_size"] >= 4 else 256,
        }
        if flags["attention_backend"] is None:
            flags["attention_backend"] = "flashinfer"
            notes.append("Attention backend not specified. Use flashinfer backend by default.")
        if flags["speculative_algorithm"]:
            chosen |= {"speculative_num_steps": 3, "speculative_eagle_topk": 1, "max_running_requests": 48}
            self.draft_steps = flags["speculative_num_steps"] or 3
            flags["speculative_num_draft_tokens"] = self.draft_steps + 1
            if flags["max_running_requests"] is None:
                notes.append("Max running requests is reset to 48 for speculative decoding.")
        for name, value in chosen.items():
            if flags[name] is None:
                flags[name] = value
        if flags["enforce_piecewise_cuda_graph"]:
            flags["disable_piecewise_cuda_graph"] = False
        elif self._rules_out_prefill_graphs(model):
            flags["disable_piecewise_cuda_graph"] = True
        if flags["disaggregation_mode"] == "decode":
            flags["disable_radix_cache"] = True
        self.ranks = flags["tp_size"] // flags["nnodes"]
        self.replicas = flags["dp_size"]
        self.batch_limit = (flags["max_running_requests"] or 2048) * self.replicas
        return notes

    def _rules_out_prefill_graphs(self, model: Model) -> bool:
        if model.multimodal or model.architecture == "GlmMoeDsaForCausalLM":
            return True
        return bool(self.flags["enable_hierarchical_cache"]) or self.flags["disaggregation_mode"] != "null"

    def _context_error(self, whose: str, wanted: int, model: Model) -> str | None:
        if wanted <= model.positions or self.env.get("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN") == "1":
            return None
        return (
            f"ValueError: Warning: {whose} context_length ({wanted}) is greater "
            f"than the derived context_length ({model.positions})."
        )

    def _refuse(self, error: str) -> Step:
        self.failed = True
        return Step(1, traceback(error))

    def steps(self) -> Iterator[Step]:
        model = self.read_model(self.flags["model_path"])
        if model is None:
            yield self._refuse(NO_CONFIG)
            return
        context = self.flags["context_length"] or model.positions
        if error := self._context_error("User-specified", context, model):
            yield self._refuse(error)
            return
        self.costs = model.costs
        phases = (
            self._init(model),
            self._weights(),
            self._pool(),
            self._graphs(),
            self._draft(context),
            self._listen(context),
        )
        for phase in phases:
            yield from phase
            if self.failed:
                return

    def _init(self, model: Model) -> Iterator[Step]:
        notes = self._choose_unset_flags(model)
        yield Step(1.2, "".join(self.line(note) for note in notes))
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.flags.items())
        yield Step(0, self.line(f"server_args=ServerArgs({arguments})"))
        yield from self._from_each_rank(0.6, "Init torch distributed begin.")
        if self.ranks > 2:
            text = "Custom allreduce is disabled because it's not supported on more than two PCIe-only GPUs."
            yield from self._from_each_rank(0.3, text)
        text = "Init torch distributed ends. elapsed=1.20 s, mem usage=0.81 GB"
        yield from self._from_each_rank(0.6, text, CONTEXT_GIB)

    def _weights(self) -> Iterator[Step]:
        size = self.costs.weights_gib / self.flags["tp_size"]
        yield from self._from_each_rank(0.3, f"Load weight begin. avail mem={self.usable_gib:.2f} GB")
        for shard in range(SHARDS + 1):
            loaded = size * shard / SHARDS
            if loaded > self.usable_gib:
                yield from self._crash(out_of_memory(0, self.card_gib))
                return
            yield Step(0.4, progress_bar("Multi-thread loading shards", shard, SHARDS, 0.4), CONTEXT_GIB + loaded)
        self.free_gib = self.usable_gib - size
        memory = f"avail mem={self.free_gib:.2f} GB, mem usage={size:.2f} GB"
        yield from self._from_each_rank(0.3, f"Load weight end. elapsed=7.10 s, type=Simulated, {memory}.")

    def _pool(self) -> Iterator[Step]:
        fraction = self.flags["mem_fraction_static"]
        budget = self.free_gib - self.usable_gib * (1 - fraction)
        yield Step(0.2, self.line("Using KV cache dtype: torch.bfloat16", 0))
        if budget <= 0:
            yield from self._crash(
                "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static. "
                f"Current value: mem_fraction_static={fraction}"
            )
            return
        self.kv_tokens = self.tokens_in(budget)
        self.free_gib -= budget + 0.4
        if self.free_gib <= 0:
            yield from self._crash(out_of_memory(0, self.card_gib))
            return
        text = f"KV Cache is allocated. #tokens: {self.kv_tokens}, KV size: {budget:.2f} GB"
        yield from self._from_each_rank(0.7, text, self.held_gib)
        yield from self._from_each_rank(0.1, f"Memory pool end. avail mem={self.free_gib:.2f} GB")
        self.free_gib -= min(self.free_gib * 0.9, self.costs.workspace_gib)

    def _capture(self, title: str, labels: list[str], cost_gib: float, seconds: float) -> Iterator[Step]:
        """Each label has a {} for the free memory."""
        text = f"Capture {title} begin. This can take up to several minutes. avail mem={self.free_gib:.2f} GB"
        yield from self._from_each_rank(0.3, text)
        each = seconds / len(labels)
        for done, label in enumerate([*labels, labels[-1]]):
            if self.free_gib < 0.25:
                rank = self.ranks // 2
                yield Step(0.5, "\n")
                yield from self._crash(out_of_memory(rank, self.card_gib), first_rank=rank)
                return
            bar = progress_bar(label.format(f"{self.free_gib:.2f}"), done, len(labels), each)
            yield Step(each, bar, self.held_gib)
            if done < len(labels):
                self.free_gib -= cost_gib / len(labels)
        memory = f"mem usage={cost_gib:.2f} GB. avail mem={self.free_gib:.2f} GB"
        yield from self._from_each_rank(0.1, f"Capture {title} end. Time elapsed: {seconds:.2f} s. {memory}.")

    def _graphs(self) -> Iterator[Step]:
        if not self.flags["disable_cuda_graph"]:
            limit = min(self.flags["cuda_graph_max_bs"], self.batch_limit)
            sizes = [size for size in GRAPH_SIZES if size <= limit] or [1]
            self.largest_graph = sizes[-1]
            yield from self._capture("cuda graph", _batch_labels(sizes), 1.2 + len(sizes) / 30, 6)
        if not self.flags["disable_piecewise_cuda_graph"] and not self.failed:
            labels = [f"Capturing num tokens (num_tokens={2048 >> n} avail_mem={{}} GB)" for n in range(8)]
            yield from self._capture("piecewise CUDA graph", labels, 0.5, 1.5)

    def _draft(self, context: int) -> Iterator[Step]:
        if not self.draft_steps:
            return
        model = self.read_model(self.flags["speculative_draft_model_path"] or self.flags["model_path"])
        if model is None:
            yield from self._crash(NO_CONFIG)
        elif error := self._context_error("Target model's", context, model):
            yield from self._crash(error)
        else:
            yield from self._capture("draft cuda graph", _batch_labels([1, 2, 4, 8]), 0.3, 1.2)

    def _listen(self, context: int) -> Iterator[Step]:
        sizes = f"max_total_num_tokens={self.kv_tokens}, max_running_requests={self.batch_limit}, context_len={context}"
        yield Step(0.3, self.line(f"{sizes}, available_gpu_mem={self.free_gib:.2f} GB", 0), self.held_gib)
        address = f"{self.flags['host']}:{self.flags['port']}"
        if self.flags["node_rank"]:
            yield Step(0.2, self.line(f"Dummy health check server started in background thread at {address}"))
            return
        yield Step(0.2, self.line(f"INFO:     Uvicorn running on http://{address}"))
        yield Step(1.0, "")
        yield Step(0, self.line("The server is fired up and ready to roll!"))

    def prefill_line(self) -> str:
        return self.line("Prefill batch, #new-seq: 1, #new-token: 48, #running-req: 0, #queue-req: 0")

    def rate_line(self, counters: Counters, tok_s: float) -> str:
        parts = [
            "Decode batch",
            f"#running-req: {counters.running}",
            f"#token: {int(self.kv_usage(counters) * self.kv_tokens)}",
            f"token usage: {self.kv_usage(counters):.2f}",
        ]
        if self.draft_steps:
            parts.append(f"accept len: {self.accept_length:.2f}")
        parts += [
            f"cuda graph: {counters.running <= self.largest_graph}",
            f"gen throughput (token/s): {tok_s:.2f}",
            f"#queue-req: {counters.queued}",
        ]
        return self.line(", ".join(parts), 0)

    def metrics(self, counters: Counters) -> dict[str, float]:
        if not self.flags["enable_metrics"]:
            return {}
        metrics = {
            "sglang:num_running_reqs": counters.running,
            "sglang:num_queue_reqs": counters.queued,
            "sglang:token_usage": self.kv_usage(counters),
            'sglang:realtime_tokens_total{mode="decode"}': counters.tokens,
            "sglang:num_requests_total": counters.finished,
            'sglang:realtime_tokens_total{mode="prefill_compute"}': counters.prompt_tokens,
            **histogram_series("sglang:time_to_first_token_seconds", counters.ttft),
            **histogram_series("sglang:inter_token_latency_seconds", counters.itl),
            **histogram_series("sglang:queue_time_seconds", counters.queue),
            **histogram_series("sglang:e2e_request_latency_seconds", counters.e2e),
        }
        if self.draft_steps:
            metrics["sglang:spec_accept_length"] = self.accept_length
            metrics["sglang:spec_verify_calls_total"] = counters.steps
            metrics["sglang:generation_tokens_total"] = counters.tokens
        return metrics
