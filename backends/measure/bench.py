"""The benchmark: the node generates and times the load, and this reduces it to figures."""

import collections
import contextlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from servedeck.backends.engines.api import Counters
from servedeck.backends.measure import results
from servedeck.backends.measure.stats import percentile
from servedeck.backends.measure.workload import Workload
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.state import POWER_CAP, Server
from servedeck.backends.nodes.traffic import accept_length
from servedeck.backends.operations.deploy import Outcome
from servedeck.backends.operations.plans import deployment_of
from servedeck.backends.protocol.codec import encode
from servedeck.profiles.errors import RefusedError, ServedeckError

Json = dict[str, Any]
STALL_S, WARM_UP_TOKENS = 120, 16
QUIET_S = 15
P99_SAMPLES = 100
CLIENT_LIMIT = 0.6


@dataclass(frozen=True)
class BenchProgress:
    text: str
    done: int = 0
    total: int = 0
    levels: tuple[Json, ...] = ()


def decode_rate(request: Json) -> float | None:
    """Tokens after the first chunk over the time after it. Undefined where all came in one chunk."""
    tokens, chunks = request["tokens"] or request["chunks"], request["chunks"]
    if chunks < 2 or not request["decode_s"]:
        return None
    first = request["first_tokens"] or (tokens // chunks if tokens % chunks == 0 else 1)
    return float((tokens - first) / request["decode_s"]) if tokens > first else None


def _spread(values: list[float]) -> Json:
    return {"p50": percentile(values, 0.5), "p99": percentile(values, 0.99), "samples": len(values)}


def reduce_level(concurrency: int, load: Json) -> Json:
    good = [request for request in load["requests"] if not request["error"]]
    rates = [rate for request in good if (rate := decode_rate(request))]
    tokens = sum(request["chunks"] if request["tokens"] is None else request["tokens"] for request in good)
    cached = [request["cached_tokens"] for request in good if request["cached_tokens"] is not None]
    suspects = [request["suspect"] for request in good if request["suspect"]]
    rate = statistics.median(rates) if rates else None
    return {
        "concurrency": concurrency,
        "requests": len(load["requests"]),
        "errors": len(load["requests"]) - len(good),
        "suspect": len(suspects),
        "output_tokens": tokens,
        "total_tok_s": tokens / load["seconds"] if good else None,
        "decode_tok_s": rate,
        "tpot_ms": 1000 / rate if rate else None,
        "ttft_ms": _spread([request["ttft_s"] * 1000 for request in good if request["ttft_s"] is not None]),
        "chunk_gap_ms": _spread(load["gaps_ms"]),
        "prompt_tokens": sum(request["prompt_tokens"] or 0 for request in good) or None,
        "cached_tokens": sum(cached) if cached else None,
        "tokens_estimated": any(request["tokens"] is None for request in good),
        "seconds": load["seconds"],
        "client_cpu": load["client_cpu"],
        "error_messages": dict(collections.Counter(r["error"] for r in load["requests"] if r["error"]).most_common(3)),
        "excerpts": [{"reason": reason, "text": text} for reason, text in suspects[:3]],
        "sample": load["sample"],
    }


async def _counters(node: Node, server: Server) -> Counters | None:
    routes = server.engine.api.routes(server.settings, has_log=True)
    with contextlib.suppress(ServedeckError, AttributeError, TypeError, LookupError):
        sample = await node.call("poll", target=node.target(server), routes=encode(routes, compact=True))
        return server.engine.api.read_poll(sample["path"], sample["data"]) if sample and "data" in sample else None
    return None


class _Benchmark:
    def __init__(
        self, fleet: Fleet, members: list[Server], workload: Workload, progress: Callable[[BenchProgress], None]
    ) -> None:
        self.server = Outcome(members).lead
        self.decoder = next((member for member in members if member.role == "decode"), self.server)
        self.node, self.decode_node = fleet.node(self.server.node), fleet.node(self.decoder.node)
        self.workload, self.progress = workload, progress
        self.levels: list[Json] = []
        self.notes: dict[str, None] = {}
        self.accepted: list[float] = []
        self.has_stalled = False

    async def _load(self, concurrency: int, conversations: int, warm_up: bool) -> Json:
        workload = self.workload
        prompts = [
            {key: value for key, value in p.items() if key != "turns" or not warm_up}
            for p in workload.prompts[:conversations]
        ]
        total = sum(1 + len(prompts[n % len(prompts)].get("turns", ())) for n in range(conversations))
        text = f"{'warming up' if warm_up else 'measuring'} at concurrency {concurrency}"

        def on_progress(update: Json) -> None:
            self._observe()
            parts = [text]
            if update["errors"]:
                parts.append(f"{update['errors']} errors")
            if quiet := int(update["quiet_s"] // QUIET_S) * QUIET_S:
                parts.append(f"no token for {quiet} s of the {STALL_S} s allowed")
            self.progress(BenchProgress(", ".join(parts), update["done"], total, tuple(self.levels)))

        on_progress({"done": 0, "errors": 0, "quiet_s": 0})
        body = {
            "max_tokens": min(workload.max_tokens, WARM_UP_TOKENS) if warm_up else workload.max_tokens,
            "temperature": workload.temperature,
            **({"ignore_eos": True} if workload.ignore_eos else {}),
            **self.server.engine.api.request_fields,
        }
        load = await self.node.call(
            "load",
            on_progress,
            target=self.node.target(self.server),
            prompts=prompts,
            body=body,
            concurrency=concurrency,
            conversations=conversations,
            stall_s=STALL_S,
            asleep=encode(self.server.engine.api.harmful_sleep, compact=True),
        )
        self.has_stalled = load["stalled"] == len(load["requests"])
        return dict(load)

    def _observe(self) -> None:
        state = self.decode_node.state
        for gpu in state.gpus_of(self.decoder):
            if gpu.throttled or (gpu.throttle or 0) & POWER_CAP:
                self.notes[f"A GPU was throttled during the run: {gpu.throttled or 'power cap'}."] = None
        traffic = next((server.report.traffic for server in state.servers if server.id == self.decoder.id), None)
        if traffic and traffic.accept_length and traffic.total_tok_s:
            self.accepted.append(traffic.accept_length)

    async def _level(self, concurrency: int) -> Json:
        conversations = self.workload.conversations(concurrency)
        if conversations < concurrency:
            self.notes[f"There were too few requests to reach concurrency {concurrency}."] = None
        warm_up = await self._load(concurrency, min(concurrency, conversations), warm_up=True)
        if self.has_stalled:
            return {**reduce_level(concurrency, warm_up), "accept_length": None}
        before, self.accepted = await _counters(self.decode_node, self.decoder), []
        load = await self._load(concurrency, conversations, warm_up=False)
        after, level = await _counters(self.decode_node, self.decoder), reduce_level(concurrency, load)
        counted = accept_length(before, after) if before and after else None
        level["accept_length"] = counted or (statistics.fmean(self.accepted) if self.accepted else None)
        if before and after and (after.finished or 0) - (before.finished or 0) > level["requests"]:
            self.notes["The server had other traffic during the run."] = None
        if load["client_cpu"] > CLIENT_LIMIT:
            self.notes[
                f"At concurrency {concurrency} the client was the limit ({load['client_cpu']:.0%} of a core)."
            ] = None
        if level["tokens_estimated"]:
            self.notes["The server sent no usage, so tokens are estimated from chunks."] = None
        return level

    async def run(self) -> Json:
        traffic = self.decoder.report.traffic
        if traffic and traffic.running and traffic.total_tok_s and traffic.source != "log":
            self.notes["The server had other traffic when the run began."] = None
        for concurrency in self.workload.concurrency:
            self.levels.append(await self._level(concurrency))
            if self.has_stalled:
                self.notes["Every request stalled, so the benchmark was ended."] = None
                break
        return {
            "levels": self.levels,
            "workload": self.workload.document(),
            "engine": self.server.engine.name,
            "notes": list(self.notes),
            **results.stamp(self.node, self.server.run),
        }


async def benchmark(
    fleet: Fleet, server: Server, workload: Workload, progress: Callable[[BenchProgress], None]
) -> Json:
    """Measure a server, or its deployment through the member that takes requests. Cancelling ends the load."""
    run = _Benchmark(fleet, await deployment_of(fleet, [server]), workload, progress)
    if run.server.state != "ready":
        raise ServedeckError(f"{run.server.label} is {run.server.state}, not ready.", run.server.note or "Wait for it.")
    if run.server.role in ("prefill", "decode", "follower"):
        raise RefusedError(
            f"{run.server.label} takes no requests of its own.", "Benchmark its router, or its first node."
        )
    result = await run.run()
    await results.store(run.node, "bench", result, f'ran bench "{workload.preset}" on run {run.server.run or "-"}')
    return result


def against(result: Json, baseline: Json | None) -> str | None:
    """One sentence on a result beside the baseline run's."""
    if baseline is None or baseline["time"] == result["time"]:
        return None
    if reason := results.comparable(result, baseline):
        return f"Not comparable with baseline run {baseline['run']}: {reason}."
    earlier = {level["concurrency"]: level["total_tok_s"] for level in baseline["levels"]}
    parts = [
        f"{level['total_tok_s'] / earlier[level['concurrency']] - 1:+.1%} at {level['concurrency']}"
        for level in result["levels"]
        if level["total_tok_s"] and earlier.get(level["concurrency"])
    ]
    return (
        f"Total tok/s against baseline run {baseline['run']} (one launch each): "
        f"{', '.join(parts) or 'no level in common'}."
    )


def baseline_result(benchmarks: tuple[Json, ...], baseline: int | None, result: Json) -> Json | None:
    own = [other for other in benchmarks if baseline and other.get("run") == baseline]
    return next((other for other in own if not results.comparable(other, result)), own[0] if own else None)
