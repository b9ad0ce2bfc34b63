"""A run's measured speeds. They compare only within one workload, at one number of streams, on the same hardware."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from servedeck.profiles.errors import InputError
from servedeck.profiles.values import counted

if TYPE_CHECKING:
    from servedeck.backends.protocol.results import BenchResult, Level, Metric, WorkloadSummary
    from servedeck.backends.protocol.timings import LatencyLimits


def usual_metric(concurrency: int | None) -> "Metric":
    return "decode_tok_s" if concurrency == 1 else "total_tok_s"


@dataclass(frozen=True)
class Load:
    """One workload on one machine: at one number of streams, or at each launch's capacity within `slo`."""

    workload_id: str
    concurrency: int | None
    hardware: str
    workload: "WorkloadSummary" = field(compare=False)
    slo: "LatencyLimits | None" = None

    @classmethod
    def of(
        cls, workload: "WorkloadSummary", concurrency: int | None, hardware: str, slo: "LatencyLimits | None" = None
    ) -> "Load":
        return cls(workload.id, concurrency, hardware, workload, slo)

    @property
    def usual_metric(self) -> "Metric":
        return usual_metric(self.concurrency)

    def is_measured_by(self, result: "BenchResult") -> bool:
        return self in loads_of([result])

    def level_of(self, result: "BenchResult") -> "Level | None":
        if not self.is_measured_by(result):
            return None
        if self.slo:
            return result.level_at_capacity
        return next(level for level in result.levels if level.concurrency == self.concurrency)

    def __str__(self) -> str:
        streams = counted(self.concurrency or 0, "stream")
        if self.slo:
            streams = f"{self.slo.target_pct:g}% within {self.slo}"
        text = f"{self.workload.prompts_text}, {streams}, {self.workload.max_tokens} tokens"
        return f"{text}, ignoring EOS" if self.workload.ignore_eos and not self.workload.input_tokens else text


def loads_of(results: Sequence["BenchResult"]) -> list[Load]:
    """The results' loads, in their order and with the most streams first.

    Open loops are left out, since their tok/s only reflect their arrival rate.
    """
    loads = []
    for result in results:
        if result.capacity:
            loads.append(Load.of(result.workload, None, result.hardware, result.slo))
        else:
            streams = sorted((level.concurrency for level in result.levels if level.concurrency), reverse=True)
            loads += [Load.of(result.workload, concurrency, result.hardware) for concurrency in streams]
    return list(dict.fromkeys(loads))


@dataclass(frozen=True)
class LoadChoice:
    """Which of a server's loads is wanted: the newest that meets every condition."""

    concurrency: int | None = None
    prompts: str | None = None
    max_tokens: int | None = None
    workload_id: str | None = None
    metric: "Metric | None" = None
    slo: "LatencyLimits | None" = None

    def _accepts(self, load: Load) -> bool:
        return (
            self.concurrency in (None, load.concurrency)
            and self.prompts in (None, load.workload.prompts, load.workload.prompts.split()[0])
            and self.max_tokens in (None, load.workload.max_tokens)
            and self.workload_id in (None, load.workload_id)
            and (self.slo is None or (load.slo is not None and self.slo.given == load.slo.given))
        )

    def among(self, loads: Sequence[Load]) -> Load | None:
        chosen = next(filter(self._accepts, loads), None)
        if chosen is None and loads:
            raise InputError(
                "That workload, or those limits, were not measured here.", f"It has: {'; '.join(map(str, loads))}."
            )
        return chosen


def value_of(level: "Level", metric: "Metric") -> float | None:
    match metric:
        case "decode_tok_s":
            return level.decode_tok_s
        case "total_tok_s":
            return level.total_tok_s
        case "ttft_ms":
            return level.ttft_ms.p50


def speed_under(load: Load, results: Sequence["BenchResult"]) -> float | None:
    """The tok/s in the first of the results that has this load."""
    level = next(filter(None, map(load.level_of, results)), None)
    return value_of(level, load.usual_metric) if level else None


@dataclass(frozen=True)
class Speeds:
    """Two runs' tok/s under one load. None is not measured."""

    load: Load
    a: float | None
    b: float | None


def speeds_side_by_side(a: Sequence["BenchResult"], b: Sequence["BenchResult"]) -> tuple[Speeds, ...]:
    return tuple(Speeds(load, speed_under(load, a), speed_under(load, b)) for load in loads_of([*b, *a]))
