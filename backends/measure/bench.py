"""Runs a benchmark, level by level. The node generates and times the load."""

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from servedeck.backends.measure import storing
from servedeck.backends.measure.answer_prompts import AnswerPrompts
from servedeck.backends.measure.answers import stored_fingerprint, take_fingerprint
from servedeck.backends.measure.bench_figures import is_buffered, reduce_level
from servedeck.backends.measure.progress import BenchProgress, marked_as_benchmark
from servedeck.backends.measure.workload import Workload, count_requests, without_own_length
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import POWER_CAP
from servedeck.backends.operations.outcomes import Outcome
from servedeck.backends.operations.planning import deployment_of
from servedeck.backends.protocol.counts import Counts
from servedeck.backends.protocol.operations.measuring import (
    LoadProgress,
    LoadResult,
    ReadCounts,
    RunLoad,
)
from servedeck.backends.protocol.operations.watching import Refresh
from servedeck.backends.protocol.results import BenchResult, Level
from servedeck.backends.serving.using import require_no_harmful_sleep, server_to_use
from servedeck.profiles.errors import ServedeckError, UnreachableError

STALL_S = 120
QUIET_S = 15
WARM_UP_TOKENS = 16
JUST_READY_S = 30
"""For so long, an engine's counters and gauges can still show its own warm-up and our test of its readiness."""
STARTUP_REQUESTS = 2
CLIENT_LIMIT = 0.6
"""The share of a core above which the load generator may be what limits the speed."""


BUFFERED_NOTE = (
    "Each answer arrived all at once, as through a proxy that buffers it. "
    "So there is no rate for a stream, and the time to the first token is that of the whole answer."
)


class TakenOverError(ServedeckError):
    """Somebody else has stopped, restarted or held the server, so it is no longer ours to measure or restore."""


async def _counters(node: Node, server: Server) -> Counts | None:
    with contextlib.suppress(ServedeckError):
        return await node.ask(ReadCounts(node.target_of(server), server.engine.api.metering(server.settings)))
    return None


def _requests_between(before: Counts, after: Counts) -> int:
    """By their end-to-end times where there are any, since an engine can count a stream's response seconds late."""
    grown = after - before
    return grown.e2e.samples if grown.e2e and grown.e2e.samples else grown.requests or 0


def _progress_text(activity: str, update: LoadProgress) -> str:
    parts = [activity]
    if update.errors:
        parts.append(f"{update.errors} errors")
    quiet_s = int(update.quiet_s // QUIET_S) * QUIET_S
    if quiet_s:
        parts.append(f"no token for {quiet_s} s of the {STALL_S} s allowed")
    return ", ".join(parts)


class _Benchmark:
    """One benchmark in progress. In a deployment, one server takes the requests and another may decode them."""

    def __init__(
        self,
        fleet: Fleet,
        servers: list[Server],
        workload: Workload,
        progress: Callable[[BenchProgress], None],
        seed: str | None,
    ) -> None:
        self.server = Outcome(servers).lead
        self.node = fleet.node(self.server.node)
        self.decoder = next((server for server in servers if server.role == "decode"), self.server)
        self.decode_node = fleet.node(self.decoder.node)
        self.workload = workload
        self.progress = progress
        self.levels: list[Level] = []
        self.notes: list[str] = []
        self.accept_lengths: list[float] = []
        self.has_stalled = False
        self._counts_at_start: Counts | None = None
        self._seed = seed
        self._is_just_ready = self.decode_node.now() - (self.decoder.status.ready_at or 0) < JUST_READY_S
        self._own_requests = STARTUP_REQUESTS if self._is_just_ready else 0

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _request_body(self, max_tokens: int) -> dict[str, Any]:
        body = {"max_tokens": max_tokens, "temperature": self.workload.temperature}
        if self.workload.ignore_eos:
            body["ignore_eos"] = True
        return {**body, **self.server.engine.api.request_fields}

    async def _load(self, concurrency: int, conversations: int, is_warm_up: bool) -> LoadResult:
        prompts = self.workload.prompts_for(conversations)
        max_tokens = self.workload.max_tokens
        activity = f"measuring at concurrency {concurrency}"
        if is_warm_up:
            prompts = tuple(replace(without_own_length(prompt), turns=()) for prompt in prompts)
            max_tokens = min(max_tokens, WARM_UP_TOKENS)
            activity = f"warming up at concurrency {concurrency}"
        total = count_requests(prompts, conversations)

        def on_progress(update: LoadProgress) -> None:
            self._observe()
            self.progress(BenchProgress(_progress_text(activity, update), update.done, total, tuple(self.levels)))

        on_progress(LoadProgress())
        request = RunLoad(
            target=self.node.target_of(self.server),
            prompts=prompts,
            body=self._request_body(max_tokens),
            concurrency=concurrency,
            conversations=conversations,
            stall_s=STALL_S,
            harmful_sleep=tuple(self.server.engine.api.harmful_sleep),
            seed=f"{self._seed} {activity}" if self._seed else None,
        )
        load = await self.node.ask(request, on_progress)
        self._own_requests += len(load.requests)
        self.has_stalled = load.stalled == len(load.requests)
        return load

    def _observe(self) -> None:
        state = self.decode_node.state
        for gpu in state.gpus_of(self.decoder):
            if gpu.throttled or (gpu.throttle or 0) & POWER_CAP:
                self._note(f"A GPU was throttled during the run: {gpu.throttled or 'power cap'}.")
        traffic = next((server.report.throughput for server in state.servers if server.id == self.decoder.id), None)
        if traffic and traffic.accept_length and traffic.total_tok_s:
            self.accept_lengths.append(traffic.accept_length)

    def _accept_length(self, before: Counts | None, after: Counts | None) -> float | None:
        """From the engine's counters where it has them, or else the mean of what it reported meanwhile."""
        if before and after and (counted := (after - before).accept_length):
            return counted
        return statistics.fmean(self.accept_lengths) if self.accept_lengths else None

    def _had_other_traffic(self, now: Counts | None) -> bool:
        """An engine counts a request some time after its end, so only the totals since the start can be compared."""
        if self._counts_at_start is None or now is None:
            return False
        return _requests_between(self._counts_at_start, now) > self._own_requests

    async def _level(self, concurrency: int) -> Level:
        conversations = self.workload.conversations(concurrency)
        if conversations < concurrency:
            self._note(f"There were too few requests to reach concurrency {concurrency}.")
        warm_up = await self._load(concurrency, min(concurrency, conversations), is_warm_up=True)
        if self.has_stalled:
            return reduce_level(concurrency, warm_up)
        before = await _counters(self.decode_node, self.decoder)
        self.accept_lengths = []
        load = await self._load(concurrency, conversations, is_warm_up=False)
        after = await _counters(self.decode_node, self.decoder)
        level = reduce_level(concurrency, load, self._accept_length(before, after))
        if self.workload.is_sampled:
            level = replace(level, prompts_sent=min(conversations, len(self.workload.prompts)))
        if is_buffered(load):
            self._note(BUFFERED_NOTE)
        if self._had_other_traffic(after):
            self._note("The server had other traffic during the run.")
        if level.client_cpu > CLIENT_LIMIT:
            self._note(f"At concurrency {concurrency} the client was the limit ({level.client_cpu:.0%} of a core).")
        if level.tokens_estimated:
            self._note("The server sent no usage, so tokens are estimated from chunks.")
        return level

    def _memory_mib(self) -> int | None:
        holders = [holder for gpu in self.decode_node.state.gpus for holder in gpu.holders]
        return sum(holder.mib or 0 for holder in holders if holder.server == self.decoder.id) or None

    async def run(self) -> BenchResult:
        traffic = self.decoder.report.throughput
        if traffic and traffic.running and traffic.total_tok_s and traffic.source != "log" and not self._is_just_ready:
            self._note("The server had other traffic when the run began.")
        self._counts_at_start = await _counters(self.decode_node, self.decoder)
        for concurrency in self.workload.concurrency:
            self.levels.append(await self._level(concurrency))
            if self.has_stalled:
                self._note("Every request stalled, so the benchmark was ended.")
                break
        return BenchResult(
            levels=tuple(self.levels),
            workload=self.workload.summary(),
            engine=self.server.engine.name,
            notes=tuple(self.notes),
            time=self.node.now(),
            node=self.node.name,
            run=self.server.run,
            hardware=storing.hardware_id(self.node),
            simulated=self.node.spec.simulated,
            memory_mib=self._memory_mib(),
        )


async def _require_not_stopped(node: Node, server: Server) -> None:
    """A crash under load is a result. Somebody's restart is not, and spoils what was measured."""
    if not server.run:
        return
    await node.follow_runs([server.run])
    await node.ask(Refresh())
    now = node.state.server(server.id)
    if now and now.stop and not now.stop.failed:
        raise TakenOverError(
            f"{now.stop.user} stopped or restarted the server while it was measured, so those figures are not kept.",
            "Run it again; a comparison resumes with that launch.",
        )


async def _with_answers_recorded(bench: _Benchmark, prompts: AnswerPrompts, result: BenchResult) -> BenchResult:
    server = bench.server
    if bench.has_stalled or not server.run or await stored_fingerprint(bench.node, server.run, prompts):
        return result
    began = time.monotonic()
    try:
        await take_fingerprint(
            bench.node, server, prompts, lambda step: bench.progress(replace(step, levels=tuple(bench.levels)))
        )
    except UnreachableError:
        raise
    except ServedeckError as error:
        note = f"The answers of run {server.run} could not be recorded: {error.problem.rstrip('.')}."
        return replace(result, notes=(*result.notes, note))
    return replace(result, answers_s=time.monotonic() - began)


async def benchmark(
    fleet: Fleet,
    server: Server,
    workload: Workload,
    progress: Callable[[BenchProgress], None],
    answer_prompts: AnswerPrompts | None = None,
    seed: str | None = None,
) -> BenchResult:
    """Measure a server, or its deployment through the server that takes requests. Cancelling ends the load.

    With `answer_prompts`, a run that has no fingerprint gets one after the timed part. With a `seed`, the prompts are
    the same each time, and so would hit the prefix cache of a server that has had them before.
    """
    lead = await server_to_use(fleet, server)
    require_no_harmful_sleep(lead)
    servers = await deployment_of(fleet, [server])
    bench = _Benchmark(fleet, servers, workload, progress, seed)
    async with marked_as_benchmark(fleet, servers):
        try:
            result = await bench.run()
        except UnreachableError:
            raise
        except ServedeckError:
            await _require_not_stopped(bench.node, lead)
            raise
        if answer_prompts:
            result = await _with_answers_recorded(bench, answer_prompts, result)
    await _require_not_stopped(bench.node, lead)
    return await storing.store(bench.node, result, f'ran bench "{workload.preset}" on run {lead.run or "-"}')
