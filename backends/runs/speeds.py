"""A run's measured speeds. They compare only within one workload, at one number of streams, on the same hardware."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from servedeck.profiles.errors import InputError
from servedeck.profiles.values import counted

if TYPE_CHECKING:
    from servedeck.backends.protocol.results import BenchResult, Level, Metric, WorkloadSummary


def usual_metric(concurrency: int) -> "Metric":
    return "decode_tok_s" if concurrency == 1 else "total_tok_s"


@dataclass(frozen=True)
class Load:
    """One workload at one number of streams, on one machine."""

    workload_id: str
    concurrency: int
    hardware: str
    workload: "WorkloadSummary" = field(compare=False)

    @classmethod
    def of(cls, workload: "WorkloadSummary", concurrency: int, hardware: str) -> "Load":
        return cls(workload.id, concurrency, hardware, workload)

    @property
    def usual_metric(self) -> "Metric":
        return usual_metric(self.concurrency)

    def level_of(self, result: "BenchResult") -> "Level | None":
        if (result.workload.id, result.hardware) != (self.workload_id, self.hardware):
            return None
        return next((level for level in result.levels if level.concurrency == self.concurrency), None)

    def __str__(self) -> str:
        text = f"{self.workload.prompts}, {counted(self.concurrency, 'stream')}, {self.workload.max_tokens} tokens"
        return f"{text}, ignoring EOS" if self.workload.ignore_eos else text


def loads_of(results: Sequence["BenchResult"]) -> list[Load]:
    """In the order of the results, and within one the most streams first."""
    loads = [
        Load.of(result.workload, concurrency, result.hardware)
        for result in results
        for concurrency in sorted((level.concurrency for level in result.levels), reverse=True)
    ]
    return list(dict.fromkeys(loads))


@dataclass(frozen=True)
class LoadChoice:
    """Which of a server's loads is wanted: the newest that meets every condition."""

    concurrency: int | None = None
    prompts: str | None = None
    max_tokens: int | None = None
    workload_id: str | None = None
    metric: "Metric | None" = None

    def _accepts(self, load: Load) -> bool:
        return (
            self.concurrency in (None, load.concurrency)
            and self.prompts in (None, load.workload.prompts, load.workload.prompts.split()[0])
            and self.max_tokens in (None, load.workload.max_tokens)
            and self.workload_id in (None, load.workload_id)
        )

    def among(self, loads: Sequence[Load]) -> Load | None:
        chosen = next(filter(self._accepts, loads), None)
        if chosen is None and loads:
            raise InputError("That workload was not measured on this server.", f"It has: {'; '.join(map(str, loads))}.")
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
