"""The last minutes of a server's traffic and of a node's GPUs, in steps of ten seconds on the node's clock."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from servedeck.backends.protocol.readings import GpuReading
from servedeck.backends.protocol.report import Throughput
from servedeck.backends.protocol.traffic import Serving, Traffic

STEP_S = 10
TRAFFIC_S = 900
GPU_STEPS = 30
LATENCY_S = 60
"""A point's latencies are of about this long before its time, since a step alone has too few requests."""


@dataclass(frozen=True, slots=True)
class TrafficPoint:
    """One step. Its rates and gauges are means over it. An idle step has 0 tok/s and no latencies."""

    time: float
    """The end of the step."""
    decode_tok_s: float | None = None
    prefill_tok_s: float | None = None
    running: float | None = None
    queued: float | None = None
    ttft_mean_ms: float | None = None
    ttft_p95_ms: float | None = None


class WeightedRates(NamedTuple):
    """A server's rates and gauges over a part of a step, which counts by its weight."""

    weight: float
    decode_tok_s: float | None
    prefill_tok_s: float | None
    running: float | None
    queued: float | None


def end_of_step(moment: float) -> int:
    return (int(moment // STEP_S) + 1) * STEP_S


def weighted_mean(weighted: Iterable[tuple[float, float | None]]) -> float | None:
    """The mean of (weight, value) pairs. Unknown values are left out."""
    total = 0.0
    weights = 0.0
    for weight, value in weighted:
        if value is not None:
            total += weight * value
            weights += weight
    return round(total / weights, 2) if weights else None


def point_of(time: float, loads: list[WeightedRates], last_minute: Traffic | None) -> TrafficPoint:
    """Makes a step's point. Live samples and recorded history both use it, so that they agree."""
    point = TrafficPoint(
        time,
        decode_tok_s=weighted_mean((load.weight, load.decode_tok_s) for load in loads),
        prefill_tok_s=weighted_mean((load.weight, load.prefill_tok_s) for load in loads),
        running=weighted_mean((load.weight, load.running) for load in loads),
        queued=weighted_mean((load.weight, load.queued) for load in loads),
    )
    has_worked = point.decode_tok_s or point.prefill_tok_s or point.running or point.queued
    if point.running == 0 and not has_worked:  # an engine may have no counter until its first token
        return replace(point, decode_tok_s=0.0, prefill_tok_s=0.0)
    if last_minute is None or last_minute.ttft_ms is None:
        return point
    return replace(point, ttft_mean_ms=last_minute.ttft_ms.mean, ttft_p95_ms=last_minute.ttft_ms.p95)


def _last_minute(serving: Serving) -> Traffic | None:
    """None where the figures are totals since a launch long ago, as in a found server's first minute."""
    traffic = serving.traffic
    if traffic and traffic.basis == "since_launch" and not 0 < (traffic.window_s or 0) <= 2 * LATENCY_S:
        return None
    return traffic


def _first_known(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)


def _load_of(throughput: Throughput | None, serving: Serving) -> WeightedRates:
    """The rates of the last seconds, or those of the last minute where they are not known."""
    now = throughput or Throughput()
    gauges = serving.traffic or Traffic()
    minute = _last_minute(serving) or Traffic()
    return WeightedRates(
        weight=1,
        decode_tok_s=_first_known(now.total_tok_s, minute.decode_tok_s),
        prefill_tok_s=_first_known(serving.prefill_tok_s, minute.prefill_tok_s),
        running=_first_known(gauges.running, now.running),
        queued=_first_known(gauges.queued, now.queued),
    )


class RecentTraffic:
    """A server's finished steps. `points` stays the same tuple until a step ends."""

    def __init__(self) -> None:
        self.points: tuple[TrafficPoint, ...] = ()
        self._step_end = 0
        self._seen: dict[int, tuple[Throughput | None, Serving]] = {}
        """By the second, since samples can come in bursts."""

    def move_to(self, now: float) -> None:
        """Call it for every sample, whether the server is ready or not."""
        step_end = end_of_step(now)
        if step_end == self._step_end:
            return
        finished = []
        if self._seen:
            loads = [_load_of(throughput, serving) for throughput, serving in self._seen.values()]
            _, last = self._seen[max(self._seen)]
            finished.append(point_of(self._step_end, loads, _last_minute(last)))
        self._seen = {}
        self._step_end = step_end
        self.fill(finished)

    def add(self, now: float, throughput: Throughput | None, serving: Serving) -> None:
        """Adds a ready server's sample to the step that `move_to` has begun."""
        self._seen[int(now)] = (throughput, serving)

    def fill(self, points: Iterable[TrafficPoint]) -> None:
        """Adds points for finished steps that have none yet."""
        by_time = {point.time: point for point in (*points, *self.points)}
        oldest = self._step_end - TRAFFIC_S
        kept = tuple(by_time[time] for time in sorted(by_time) if oldest <= time < self._step_end)
        if kept != self.points:
            self.points = kept


class RecentGpuUse:
    """The mean utilisation of a node's GPUs in each finished step."""

    def __init__(self) -> None:
        self.by_gpu: dict[int, tuple[float | None, ...]] = {}
        """By the GPU's index, oldest first."""
        self._step_end = 0
        self._seen: dict[int, tuple[GpuReading, ...]] = {}
        self._steps: dict[int, dict[int, float | None]] = {}

    def add(self, now: float, gpus: tuple[GpuReading, ...]) -> None:
        step_end = end_of_step(now)
        if step_end != self._step_end:
            finished = {self._step_end: self._means()} if self._seen else {}
            self._seen = {}
            self._step_end = step_end
            self.fill(finished)
        self._seen[int(now)] = gpus

    def _means(self) -> dict[int, float | None]:
        utils: dict[int, list[tuple[float, float | None]]] = {}
        for gpus in self._seen.values():
            for gpu in gpus:
                utils.setdefault(gpu.index, []).append((1, None if gpu.age_s else gpu.util))
        return {index: weighted_mean(values) for index, values in utils.items()}

    def fill(self, steps: dict[int, dict[int, float | None]]) -> None:
        """Adds finished steps that were not seen live. `steps` has each GPU's mean, by the step's end."""
        oldest = self._step_end - GPU_STEPS * STEP_S
        self._steps = {end: means for end, means in (steps | self._steps).items() if oldest <= end < self._step_end}
        ends = range(min(self._steps, default=self._step_end), self._step_end, STEP_S)
        in_order = [self._steps.get(end, {}) for end in ends]
        indexes = {index for means in in_order for index in means}
        self.by_gpu = {index: tuple(means.get(index) for means in in_order) for index in indexes}
