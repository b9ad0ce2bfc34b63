"""Sends loads to one server, level by level, and notes what could have spoiled their figures."""

import collections
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from servedeck.backends.measure import arrivals, storing
from servedeck.backends.measure.attainment import with_attainment
from servedeck.backends.measure.bench_figures import is_buffered, reduce_level, steady_level
from servedeck.backends.measure.other_traffic import read_counts, requests_between
from servedeck.backends.measure.progress import BenchProgress
from servedeck.backends.measure.workload import Workload, count_requests, without_own_length
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import POWER_CAP
from servedeck.backends.operations.outcomes import Outcome
from servedeck.backends.protocol.counts import Counts
from servedeck.backends.protocol.operations.loading import Filler, GiveUp, LoadProgress, LoadResult, Prompt, RunLoad
from servedeck.backends.protocol.results import BenchResult, Level
from servedeck.backends.protocol.states import BottleneckKind
from servedeck.backends.protocol.timings import LatencyLimits
from servedeck.profiles.values import counted

STALL_S = 120
QUIET_S = 15
WARM_UP_TOKENS = 16
SAMPLE_WORDS = 200
JUST_READY_S = 30
"""For this long after it is ready, an engine's counters can still show its warm-up and our readiness test."""
STARTUP_REQUESTS = 2
CLIENT_LIMIT = 0.6
"""The share of a core above which the load generator may be what limits the speed."""
LATE_MS = 5
BUFFERED_NOTE = (
    "Each answer arrived all at once, as through a proxy that buffers it. "
    "So there is no rate for a stream, and the time to the first token is that of the whole answer."
)


@dataclass(frozen=True)
class LevelPlan:
    """How many conversations a level has, and when they start."""

    conversations: int
    starts_s: tuple[float, ...]
    rate: float | None = None
    """Only in an open loop."""
    edge: int = 0
    """This many conversations at each end are not measured. They only ramp the load up and keep it there."""

    @property
    def streams(self) -> int | None:
        return None if self.rate else len(self.starts_s)

    @property
    def measured(self) -> range:
        return range(self.edge, self.conversations - self.edge)

    @property
    def ramp_s(self) -> float:
        """The time until all its streams have started."""
        return 0 if self.rate else self.starts_s[-1]

    def __str__(self) -> str:
        return f"{self.rate:g} req/s" if self.rate else f"concurrency {self.streams}"


def _progress_text(activity: str, update: LoadProgress) -> str:
    parts = [activity]
    if update.errors:
        parts.append(f"{update.errors} errors")
    quiet_s = int(update.quiet_s // QUIET_S) * QUIET_S
    if quiet_s:
        parts.append(f"no token for {quiet_s} s of the {STALL_S} s allowed")
    return ", ".join(parts)


class Loader:
    """One benchmark in progress. In a deployment, one server takes the requests and another may decode them."""

    def __init__(
        self,
        fleet: Fleet,
        servers: list[Server],
        workload: Workload,
        limits: LatencyLimits | None,
        progress: Callable[[BenchProgress], None],
        seed: str | None,
    ) -> None:
        self.server = Outcome(servers).lead
        self.node = fleet.node(self.server.node)
        self.decoder = next((server for server in servers if server.role == "decode"), self.server)
        self.decode_node = fleet.node(self.decoder.node)
        self.workload = workload
        self.limits = limits
        self.progress = progress
        self.levels: tuple[Level, ...] = ()
        self.has_stalled = False
        self._notes: list[str] = []
        self._accept_lengths: list[float] = []
        self._bottlenecks: collections.Counter[BottleneckKind] = collections.Counter()
        self._counts_at_start: Counts | None = None
        self._filler = Filler()
        self._model: str | None = None
        self._seed = seed
        self._loads_sent = 0
        self._began = time.monotonic()
        self._is_just_ready = self.decode_node.now() - (self.decoder.status.ready_at or 0) < JUST_READY_S
        self._own_requests = STARTUP_REQUESTS if self._is_just_ready else 0

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def _request_body(self, max_tokens: int) -> dict[str, Any]:
        body = {"max_tokens": max_tokens, "temperature": self.workload.temperature}
        if self.workload.ignore_eos:
            body["ignore_eos"] = True
        return {**body, **self.server.engine.api.request_fields}

    def _shared_tokens(self) -> int:
        """The shared prefix's length, cut so that the chat template and the question still fit into the prompt."""
        shared = self.workload.shared_tokens
        if self.workload.input_tokens:
            return max(0, min(shared, self.workload.input_tokens - round(self._filler.overhead_tokens)))
        return shared

    def _request(self, prompts: tuple[Prompt, ...], plan: LevelPlan, max_tokens: int) -> RunLoad:
        return RunLoad(
            target=self.node.target_of(self.server),
            prompts=prompts,
            body=self._request_body(max_tokens),
            conversations=plan.conversations,
            starts_s=plan.starts_s,
            stall_s=STALL_S,
            harmful_sleep=tuple(self.server.engine.api.harmful_sleep),
            is_open_loop=plan.rate is not None,
            seed=f"{self._seed} {self._loads_sent}" if self._seed else None,
            filler=self._filler,
            shared_tokens=self._shared_tokens(),
            shares_system_prompt=self.workload.shared_prefix == "system",
        )

    async def _send(self, request: RunLoad, activity: str) -> LoadResult:
        total = count_requests(request.prompts, request.conversations)

        def on_progress(update: LoadProgress) -> None:
            self._observe()
            self.progress(BenchProgress(_progress_text(activity, update), update.done, total, self.levels))

        on_progress(LoadProgress())
        load = await self.node.ask(request, on_progress)
        self._own_requests += len(load.requests)
        self._loads_sent += 1
        self._model = load.model
        self.has_stalled = load.stalled == len(load.requests)
        return load

    def _observe(self) -> None:
        state = self.decode_node.state
        for gpu in state.gpus_of(self.decoder):
            if gpu.throttled or (gpu.throttle or 0) & POWER_CAP:
                self.note(f"A GPU was throttled during the run: {gpu.throttled or 'power cap'}.")
        server = state.server(self.decoder.id)
        traffic = server.report.throughput if server else None
        if traffic and traffic.accept_length and traffic.total_tok_s:
            self._accept_lengths.append(traffic.accept_length)
        if server and server.bottleneck:
            self._bottlenecks[server.bottleneck.kind] += 1

    async def begin(self) -> None:
        traffic = self.decoder.report.throughput
        if traffic and traffic.running and traffic.total_tok_s and traffic.source != "log" and not self._is_just_ready:
            self.note("The server had other traffic when the run began.")
        self._counts_at_start = await read_counts(self.decode_node, self.decoder)
        if self.workload.filler_tokens:
            await self._count_filler()

    async def _count_filler(self) -> None:
        """Finds the tokens per word of filler. We have no tokenizer, so the server counts a prompt with and without."""
        bare = replace(without_own_length(self.workload.prompts[0]), turns=(), input_tokens=0)
        words = min(SAMPLE_WORDS, self.workload.filler_tokens)
        request = self._request((bare, replace(bare, input_tokens=words)), LevelPlan(2, (0,)), max_tokens=1)
        load = await self._send(replace(request, shared_tokens=0), "counting the prompts' tokens")
        counts = [one.prompt_tokens for one in load.requests if one.prompt_tokens]
        if len(counts) == 2 and counts[1] - counts[0] >= words / 2:
            self._filler = Filler(max(1, (counts[1] - counts[0]) / words), counts[0])
            if counts[0] > (self.workload.input_tokens or counts[0]):
                self.note(
                    f"The prompts are longer than was asked for: with no filler at all, one has {counts[0]} tokens."
                )
        else:
            self.note("The server did not count the prompts' tokens, so each word of filler is taken for one.")

    async def warm_up(self, streams: int) -> Level:
        prompts = tuple(replace(without_own_length(one), turns=()) for one in self.workload.prompts_for(streams))
        plan = LevelPlan(streams, arrivals.at_once(streams))
        request = self._request(prompts, plan, min(self.workload.max_tokens, WARM_UP_TOKENS))
        return reduce_level(streams, await self._send(request, f"warming up at {plan}"))

    async def time_one_conversation(self) -> Level:
        request = self._request(self.workload.prompts_for(1), LevelPlan(1, (0,)), self.workload.max_tokens)
        return reduce_level(1, await self._send(request, "timing one request"))

    def _give_up(self, plan: LevelPlan, prompts: tuple[Prompt, ...]) -> GiveUp | None:
        """When to end a search's level early because it cannot reach the target. Other levels run to their end."""
        if not (plan.edge and self.limits):
            return None
        measured = plan.measured
        most_misses = math.floor(count_requests(prompts, len(measured)) * (100 - self.limits.target_pct) / 100)
        return GiveUp(self.limits, measured[0], measured[-1], most_misses)

    async def measure(self, plan: LevelPlan) -> Level:
        prompts = self.workload.prompts_for(plan.conversations)
        request = self._request(prompts, plan, self.workload.max_tokens)
        before = await read_counts(self.decode_node, self.decoder)
        self._accept_lengths = []
        load = await self._send(replace(request, give_up=self._give_up(plan, prompts)), f"measuring at {plan}")
        after = await read_counts(self.decode_node, self.decoder)
        if plan.edge:
            level = steady_level(plan.streams, load, plan.rate, plan.measured, plan.ramp_s)
        else:
            level = reduce_level(plan.streams, load, plan.rate)
        level = replace(level, accept_length=self._accept_length(before, after))
        if self.workload.is_sampled:
            level = replace(level, prompts_sent=len(prompts))
        if self._had_other_traffic(after):
            self.note("The server had other traffic during the run.")
        self._note_flaws(plan, load, level, prompts)
        return with_attainment(self.limits, level)

    def _accept_length(self, before: Counts | None, after: Counts | None) -> float | None:
        """From the engine's counters where it has them, or else the mean of what it reported meanwhile."""
        if before and after and (length := (after - before).accept_length):
            return length
        return statistics.fmean(self._accept_lengths) if self._accept_lengths else None

    def _had_other_traffic(self, now: Counts | None) -> bool:
        """Compares totals since the start, not by level, since an engine counts a request some time after its end."""
        if self._counts_at_start is None or now is None:
            return False
        return requests_between(self._counts_at_start, now) > self._own_requests

    def _cut_short(self, load: LoadResult, prompts: tuple[Prompt, ...]) -> int:
        lengths = [prompt.fields.get("max_tokens", self.workload.max_tokens) for prompt in prompts]
        answered = [request for request in load.requests if request.tokens and not request.error]
        return sum(request.output_tokens < 0.9 * lengths[request.conversation % len(lengths)] for request in answered)

    def _note_flaws(self, plan: LevelPlan, load: LoadResult, level: Level, prompts: tuple[Prompt, ...]) -> None:
        if is_buffered(load):
            self.note(BUFFERED_NOTE)
        if level.client_cpu > CLIENT_LIMIT:
            self.note(f"At {plan} the client was the limit ({level.client_cpu:.0%} of a core).")
        late = sum((request.late_s or 0) * 1000 > LATE_MS for request in load.requests)
        if late > max(1, len(load.requests) / 100):
            self.note(
                f"At {plan} the client was late: {late / len(load.requests):.0%} of its requests left over "
                f"{LATE_MS} ms after their time. That wait is part of their latency."
            )
        if level.tokens_estimated:
            self.note("The server sent no usage, so tokens are estimated from chunks.")
        if self.workload.ignore_eos and (short := self._cut_short(load, prompts)):
            self.note(
                f"At {plan}, {counted(short, 'answer')} ended short of the length that was asked for. "
                "The context may be too small for them, or the server may not know ignore_eos."
            )
        if level.accept_length and self.workload.ignore_eos:
            self.note("Text of a forced length says little about speculation. Your own prompts would.")

    def _memory_mib(self) -> int | None:
        holders = [holder for gpu in self.decode_node.state.gpus for holder in gpu.holders]
        return sum(holder.mib or 0 for holder in holders if holder.server == self.decoder.id) or None

    def result(self) -> BenchResult:
        return BenchResult(
            levels=self.levels,
            workload=self.workload.summary(),
            engine=self.server.engine.name,
            notes=tuple(self._notes),
            time=self.node.now(),
            node=self.node.name,
            run=self.server.run,
            hardware=storing.hardware_id(self.node),
            simulated=self.node.spec.simulated,
            memory_mib=self._memory_mib(),
            model=self._model,
            seconds=time.monotonic() - self._began,
            slo=self.limits,
            bottleneck=next((kind for kind, _ in self._bottlenecks.most_common(1)), None),
        )
