"""Answers the operations for benchmarks, probes and their results.

The load generator and the probe are imported on first use, so that reading results stays light.
"""

from __future__ import annotations

import os
import time

from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.context import Context
from servedeck.backends.agent.handlers.table import handles
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store import activity, fingerprints
from servedeck.backends.agent.store.results import results_of
from servedeck.backends.engines.reading.registry import meter_for
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.alerts import ServerEvent
from servedeck.backends.protocol.answers import Fingerprint
from servedeck.backends.protocol.codec import decode, encode
from servedeck.backends.protocol.counts import Counts
from servedeck.backends.protocol.operations.loading import LoadProgress, LoadResult, RunLoad
from servedeck.backends.protocol.operations.measuring import (
    FindBenchmarks,
    FindComparisons,
    FindFreePort,
    FindProbes,
    FindTorch,
    HasNccl,
    MarkBenchmark,
    NcclSettings,
    RankPhase,
    RanksOutcome,
    RanksStarted,
    ReadCounts,
    ReadFingerprint,
    ReadNcclSettings,
    ReadTopology,
    RunRanks,
    SaveResult,
    TakeFingerprint,
    TorchSearch,
)
from servedeck.backends.protocol.probe_results import ProbeResult, Topology
from servedeck.backends.protocol.results import AbResult, BenchResult

RANK_MODULE = "servedeck.backends.agent.probe.rank"


@handles(RunLoad)
def run_load(context: Context, request: RunLoad, call: Call[LoadProgress]) -> LoadResult:
    from servedeck.backends.agent.load import generator

    result = generator.run(call, context.endpoint(request.target), request)
    return decode(LoadResult, masking.mask_json(encode(result), context.masks(request.target)))


@handles(TakeFingerprint)
def take_fingerprint(context: Context, request: TakeFingerprint, call: Call[LoadProgress]) -> Fingerprint:
    from servedeck.backends.agent.load import fingerprinting

    taken = fingerprinting.take(call, context.endpoint(request.target), request, context.masks(request.target))
    run = context.servers.get(request.target.server).run
    if run:
        fingerprints.keep_first(context.records, run, taken)
    return taken


@handles(ReadFingerprint)
def read_fingerprint(context: Context, request: ReadFingerprint, call: Call[None]) -> Fingerprint | None:
    return fingerprints.read(context.records, request.run, request.prompts_id)


@handles(ReadCounts)
def read_counts(context: Context, request: ReadCounts, call: Call[None]) -> Counts:
    from servedeck.backends.agent.monitoring.instruments import getter_of

    meter = meter_for(request.metering)
    meter.update(getter_of(context.endpoint(request.target)))
    return meter.counts


@handles(MarkBenchmark)
def mark_benchmark(context: Context, request: MarkBenchmark, call: Call[None]) -> None:
    watch = context.watches.get(request.server)
    if watch and watch.is_serving:
        watch.look("benchmark_begins" if request.is_running else "benchmark_ends")
    server = context.servers.current.get(request.server)
    if server and server.run and request.is_running:
        message = f"{context.user} began a benchmark."
        context.events.add(ServerEvent(time.time(), "benchmark", message, server.run, server.port))


@handles(FindTorch)
def find_torch(context: Context, request: FindTorch, call: Call[None]) -> TorchSearch:
    from servedeck.backends.agent.probe import interpreters

    return interpreters.find_torch(context.records, request)


@handles(HasNccl)
def has_nccl(context: Context, request: HasNccl, call: Call[None]) -> bool:
    from servedeck.backends.agent.probe import interpreters

    return interpreters.has_nccl(context.records, request)


@handles(ReadNcclSettings)
def read_nccl_settings(context: Context, request: ReadNcclSettings, call: Call[None]) -> NcclSettings:
    from servedeck.backends.agent.probe import nccl_settings

    return nccl_settings.read(request.server_env)


@handles(ReadTopology)
def read_topology(context: Context, request: ReadTopology, call: Call[None]) -> Topology:
    from servedeck.backends.agent.gpus import topology

    return topology.read(context.gpus)


@handles(FindFreePort)
def find_free_port(context: Context, request: FindFreePort, call: Call[None]) -> int:
    taken = {listener.port for listener in procs.listeners()}
    first = 20000 + int.from_bytes(os.urandom(2), "big") % 9000  # below the kernel's own range
    return next(port for port in range(first, 32768) if port not in taken)


@handles(RunRanks)
def run_ranks(context: Context, request: RunRanks, call: Call[RanksStarted | RankPhase]) -> RanksOutcome:
    from servedeck.backends.agent.probe import supervisor

    with context.delaying_exit():
        return supervisor.run(call, context.records, context.gpus, context.bundle.source_of(RANK_MODULE), request)


@handles(SaveResult)
def save_result(context: Context, request: SaveResult, call: Call[None]) -> None:
    results_of(context.records).save(request.result)
    if request.activity:
        activity.log(context.records, context.user, request.activity)


@handles(FindBenchmarks)
def find_benchmarks(context: Context, request: FindBenchmarks, call: Call[None]) -> tuple[BenchResult, ...]:
    return results_of(context.records).benchmarks(request)


@handles(FindComparisons)
def find_comparisons(context: Context, request: FindComparisons, call: Call[None]) -> tuple[AbResult, ...]:
    return results_of(context.records).comparisons(request)


@handles(FindProbes)
def find_probes(context: Context, request: FindProbes, call: Call[None]) -> tuple[ProbeResult, ...]:
    return results_of(context.records).probes(request)
