"""A day and a night of a demo server's history, as its keeper would have recorded them.

At three in the morning a batch job takes every slot for an hour, and users wait many seconds for a first token.
"""

import math
import random
import time

from servedeck.backends.agent.monitoring.health import broken_limits
from servedeck.backends.agent.store.events import EventLog
from servedeck.backends.agent.store.period_files import PeriodWriter
from servedeck.backends.agent.store.records import Records
from servedeck.backends.demo.simulated_metrics import histogram_of
from servedeck.backends.demo.simulated_nvml import SimulatedNode
from servedeck.backends.protocol.alerts import EventKind, Limits, ServerEvent
from servedeck.backends.protocol.counts import Counts, Histogram
from servedeck.backends.protocol.records import RunRecord
from servedeck.backends.protocol.traffic import GpuSample, Period

HOUR = 3600
NIGHT_RUN_S = 27 * HOUR
"""Long enough to hold a whole slow hour, at whatever time the demo opens."""
STEP_S = 300
SLOW_HOUR = 3
BENCHMARK_HOUR = 18
BENCHMARK_STREAMS = 32
SLOTS = 64
PROMPT_TOKENS = 1800
ANSWER_TOKENS = 400


def _spread(chance: random.Random, mean_s: float, samples: int) -> Histogram:
    """A histogram with most samples near the mean, and a few far above it."""
    histogram = Histogram()
    for share, factor in ((0.3, 0.55), (0.5, 1.0), (0.16, 1.5), (0.04, 2.4)):
        histogram += histogram_of(mean_s * factor * chance.uniform(0.9, 1.1), round(samples * share))
    return histogram


def _period(chance: random.Random, start: float, is_slow: bool, hardware: SimulatedNode) -> Period:
    clock = time.localtime(start)
    hour = clock.tm_hour + clock.tm_min / 60
    is_benchmark = (clock.tm_hour, clock.tm_min) == (BENCHMARK_HOUR, 0)
    running = (15 + 11 * math.cos((hour - 14) / 24 * math.tau)) * chance.uniform(0.85, 1.15)
    if is_benchmark:
        running += BENCHMARK_STREAMS
    queued = 0.0
    if is_slow:
        running = SLOTS
        queued = chance.uniform(70, 110)
    gap_s = 0.012 * (1 + 0.012 * running)
    tokens = round(running / gap_s * STEP_S)
    requests = tokens // ANSWER_TOKENS
    wait_s = queued * STEP_S / requests + 0.002
    cached = round(requests * PROMPT_TOKENS * (0.12 if is_slow else chance.uniform(0.55, 0.65)))
    gave_up = round(requests * chance.uniform(0.01, 0.03)) if is_slow else 0
    counts = Counts(
        requests=requests,
        errors=gave_up + (chance.random() < 0.1),
        aborted=gave_up,
        prefill_tokens=requests * PROMPT_TOKENS - cached,
        cached_tokens=cached,
        decode_tokens=tokens,
        preemptions=0,
        ttft=_spread(chance, wait_s + 0.11 + 0.004 * running, requests),
        itl=_spread(chance, gap_s, tokens),
        queue=_spread(chance, wait_s, requests),
        e2e=_spread(chance, wait_s + gap_s * ANSWER_TOKENS, requests),
    )
    load = min(0.97, 0.45 + running / 110)
    watts = round(48 + 390 * load)
    used_mib = round(0.92 * hardware.gpu_mib)
    gpus = [
        GpuSample(gpu, round(100 * load), used_mib, watts, round(34 + 33 * load)) for gpu in range(hardware.gpu_count)
    ]
    return Period(
        start,
        start + STEP_S,
        STEP_S,
        counts,
        running=round(running, 1),
        queued=round(queued, 1),
        kv_usage=round(running / 140, 3),
        joules=watts * len(gpus) * STEP_S,
        gpus=tuple(gpus),
        health="degraded" if is_slow else "ok",
        benchmark=is_benchmark or None,
    )


def write_night(records: Records, record: RunRecord, hardware: SimulatedNode, limits: Limits) -> list[Period]:
    assert record.run
    status = records.status(record.run)
    assert status.ready_at and status.ended
    chance = random.Random(record.run)
    writer = PeriodWriter(records, record.run)
    events = EventLog(records)
    starts = range(math.ceil(status.ready_at / STEP_S) * STEP_S, int(status.ended) - STEP_S + 1, STEP_S)
    at_three = [start for start in starts[: -HOUR // STEP_S - 1] if time.localtime(start)[3:5] == (SLOW_HOUR, 0)]
    slow_from = at_three[-1] if at_three else starts[len(starts) // 2]  # a change of the clocks can leave 03:00 out

    def note(moment: float, kind: EventKind, message: str, recovered_from: EventKind | None = None) -> None:
        events.add(ServerEvent(moment, kind, message, record.run, record.port, record.name, recovered_from))

    periods = []
    for start in starts:
        period = _period(chance, start, slow_from <= start < slow_from + HOUR, hardware)
        periods.append(period)
        writer.add(period)
        if start == slow_from:
            note(start + 90, "limit_broken", " ".join(broken_limits(period.counts, limits, was_broken=False)))
        elif start == slow_from + HOUR:
            note(start + 90, "recovered", "It is within its limits again.", "limit_broken")
        elif period.benchmark:
            note(start, "benchmark", "ops began a benchmark.")
    writer.close()
    return periods
