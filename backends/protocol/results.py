"""The results of benchmarks and comparisons, as they are stored, printed as JSON and exported.

The order of a row's fields is the order of an export's columns.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Union

from servedeck.backends.protocol.answers import AnswersComparison
from servedeck.backends.protocol.codec import only_with, unknown_keys
from servedeck.backends.protocol.probe_results import ProbeResult
from servedeck.backends.protocol.states import BottleneckKind
from servedeck.backends.protocol.timings import Distribution, LatencyLimits, LimitName, RequestTiming

Metric = Literal["decode_tok_s", "total_tok_s", "ttft_ms"]
METRIC_NAMES: dict[Metric, str] = {
    "decode_tok_s": "tok/s per stream",
    "total_tok_s": "total tok/s",
    "ttft_ms": "time to first token",
}
Verdict = Literal["faster", "slower", "equivalent", "inconclusive", "provisional", "invalid"]


@dataclass(frozen=True)
class WorkloadSummary:
    """What a benchmark sent. Its `id` covers all that changes the speed at a given concurrency."""

    id: str
    preset: str
    prompts: str
    max_tokens: int
    ignore_eos: bool
    temperature: float
    prompts_available: int | None = only_with("prompts_available")
    """How many the file has, where a sample of them is sent."""
    input_tokens: int | None = only_with("input_tokens")
    spread_pct: float | None = only_with("input_tokens")
    shared_prefix: int | Literal["system"] | None = only_with("shared_prefix")
    unknown: dict[str, Any] = unknown_keys()

    @property
    def prompts_text(self) -> str:
        if self.shared_prefix == "system":
            return f"{self.prompts}, system prompts shared"
        return f"{self.prompts}, {self.shared_prefix} shared" if self.shared_prefix else self.prompts


@dataclass(frozen=True)
class Excerpt:
    """Why a response is suspect, with the text that shows it."""

    reason: str
    text: str
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class Level:
    """A benchmark's figures at one number of streams, or at one rate of arrivals."""

    concurrency: int | None
    requests: int
    errors: int
    suspect: int
    output_tokens: int
    total_tok_s: float | None
    decode_tok_s: float | None
    tpot_ms: float | None
    ttft_ms: Distribution
    chunk_gap_ms: Distribution
    prompt_tokens: int | None
    cached_tokens: int | None
    tokens_estimated: bool
    seconds: float
    client_cpu: float
    error_messages: dict[str, int]
    """The commonest ones, each with its count."""
    excerpts: tuple[Excerpt, ...]
    sample: str
    accept_length: float | None = None
    loops: int | None = only_with("loops")
    """How many of the suspect responses only repeat themselves, which a healthy model can do too."""
    prompts_sent: int | None = only_with("prompts_sent")
    """The size of the sample, where the prompts are sampled."""
    rate: float | None = None
    """Requests a second, in an open loop."""
    e2e_ms: Distribution | None = None
    request_tpot_ms: Distribution | None = None
    late_ms: Distribution | None = None
    """How long after their scheduled times its requests were begun."""
    attainment_pct: float | None = None
    attainment_interval_pct: tuple[float, float] | None = None
    goodput_rps: float | None = None
    misses: dict[str, int] | None = None
    """How many requests missed each limit. One request can miss several."""
    timings: tuple[RequestTiming, ...] | None = only_with("timings")
    """The node keeps them in a file of their own, and sends them only when asked."""
    unknown: dict[str, Any] = unknown_keys()

    @property
    def label(self) -> str:
        if self.rate:
            return f"{self.rate:g} req/s"
        return "1 stream" if self.concurrency == 1 else f"{self.concurrency} streams"


@dataclass(frozen=True)
class Capacity:
    """The highest load at which enough requests meet the limits."""

    concurrency: int | None
    """0 where one stream is too many. None where the search was given up."""
    rate: float | None
    total_tok_s: float | None
    attainment_pct: float | None
    """This and `total_tok_s` come from the level at `concurrency`."""
    limited_by: LimitName | None
    fails_at: int | None
    """The fewest streams that missed the limits."""
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class BenchResult:
    """One benchmark of one server."""

    file_prefix: ClassVar[str] = "bench"

    levels: tuple[Level, ...]
    workload: WorkloadSummary
    engine: str
    notes: tuple[str, ...]
    time: float
    node: str
    run: int | None
    hardware: str
    simulated: bool
    memory_mib: int | None = only_with("memory_mib")
    """What the server held of its GPUs at the end."""
    answers_s: float | None = only_with("answers_s")
    """How long it then took to record its answers."""
    model: str | None = only_with("model")
    """The model's name, as the server gives it."""
    seconds: float | None = only_with("seconds")
    """How long the benchmark took, including its warm-ups."""
    slo: LatencyLimits | None = only_with("slo")
    capacity: Capacity | None = only_with("capacity")
    bottleneck: BottleneckKind | None = only_with("bottleneck")
    """What most often held the server's requests back, by its own figures."""
    sequence: int | None = only_with("sequence")
    unknown: dict[str, Any] = unknown_keys()

    def without_timings(self) -> BenchResult:
        return replace(self, levels=tuple(replace(level, timings=None) for level in self.levels))

    @property
    def level_at_capacity(self) -> Level | None:
        streams = self.capacity.concurrency if self.capacity else None
        return next((level for level in self.levels if streams and level.concurrency == streams), None)


@dataclass(frozen=True)
class StoredTimings:
    """The timings of every request of a benchmark, by level."""

    levels: tuple[tuple[RequestTiming, ...], ...]


@dataclass(frozen=True)
class MeasuredLaunch:
    """A launch of one side of a comparison, with the value of its metric."""

    side: int
    run: int | None
    value: float | None
    accept_length: float | None
    errors: int
    suspect: int
    requests: int | None = only_with("requests")
    loops: int | None = only_with("requests")
    pooled_values: tuple[float, ...] | None = only_with("pooled_values")
    """The values of earlier launches that are used in place of a new one. `value` is their geometric mean."""
    capacity: Capacity | None = only_with("capacity")
    bottleneck: BottleneckKind | None = only_with("bottleneck")
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class FailedLaunch:
    """A trial that gave no usable measurement."""

    side: int
    run: int | None
    value: None
    errors: Literal[0]
    suspect: Literal[0]
    problem: str | None = only_with("problem")
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class SkippedTrial:
    """A set-up that `tune` considered and did not launch."""

    label: str
    why: str
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class AbResult:
    """A comparison of set-ups. It is stored after each launch, and has a verdict once it is finished."""

    file_prefix: ClassVar[str] = "ab"

    time: float
    node: str
    run: int | None
    hardware: str
    simulated: bool
    key: str
    metric: Metric
    concurrency: int | None
    """None where each launch is measured at its own capacity within `slo`."""
    workload: WorkloadSummary
    sides: tuple[str, ...]
    order: tuple[int, ...]
    launches: tuple[FailedLaunch | MeasuredLaunch, ...] = ()
    finished: bool = False
    noise_pct: float | None = None
    notes: tuple[str, ...] | None = only_with("notes")
    failure: str | None = only_with("failure")
    verdict: Verdict | None = only_with("verdict")
    change_pct: float | None = only_with("verdict")
    interval_pct: tuple[float, float] | None = only_with("verdict")
    best: int | None = only_with("verdict")
    sentence: str | None = only_with("verdict")
    updated: float | None = only_with("updated")
    sweep: AbResult | None = only_with("sweep")
    """The trials, of one launch each, that chose side B."""
    side_edits: tuple[tuple[str, ...], ...] | None = only_with("side_edits")
    """Each side's edits, relative to A."""
    side_answers: tuple[AnswersComparison | None, ...] | None = only_with("side_edits")
    """How each side's answers compare with A's."""
    allows_changed_answers: bool | None = only_with("side_edits")
    edits: tuple[str, ...] | None = only_with("edits")
    """B's edits, if B came out ahead and is allowed to win."""
    answers: AnswersComparison | None = only_with("answers")
    """How B's answers compare with A's."""
    slo: LatencyLimits | None = only_with("slo")
    skipped: tuple[SkippedTrial, ...] | None = only_with("skipped")
    """None unless servedeck chose the trials."""
    running_side: int | None = only_with("left_running")
    left_running: str | None = only_with("left_running")
    sequence: int | None = only_with("sequence")
    unknown: dict[str, Any] = unknown_keys()

    @property
    def is_tuning(self) -> bool:
        return self.skipped is not None

    @property
    def metric_text(self) -> str:
        load = f"capacity within {self.slo}" if self.slo else f"concurrency {self.concurrency}"
        return f"{METRIC_NAMES[self.metric]} at {load}"

    @property
    def remaining(self) -> tuple[int, ...]:
        """The sides that are still to be measured."""
        return self.order[len(self.launches) :]

    def side_in_experiment(self, side: int) -> int:
        """After several trials, side B is the best of them."""
        return self.sweep.best if side and self.sweep and self.sweep.best else side

    def values_by_side(self) -> list[list[float]]:
        return [
            [launch.value for launch in self.launches if launch.side == side and launch.value]
            for side in range(len(self.sides))
        ]


StoredResult = Union[BenchResult, AbResult, ProbeResult]
