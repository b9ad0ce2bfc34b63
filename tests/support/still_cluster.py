"""Nodes in memory with a fixed past and a fixed clock: one serves, one starts, and one has failed."""

import json
import math
from dataclasses import replace

from servedeck.backends.protocol.alerts import ServerEvent
from servedeck.backends.protocol.codec import decode
from servedeck.backends.protocol.counts import Counts, Histogram
from servedeck.backends.protocol.probe_results import ProbeResult
from servedeck.backends.protocol.readings import HostReading
from servedeck.backends.protocol.results import BenchResult
from servedeck.backends.protocol.traffic import GpuSample, Period
from tests.support.memory.node import PORT
from tests.support.memory.runs import Launch
from tests.support.restarting import up
from tests.support.rigs import FIXTURES

DAY_S = 86400
RESULTS = FIXTURES / "stored-789ebb9" / "nodes" / "local" / "results"


def _log(name):
    return (FIXTURES / "cases" / f"sglang_{name}.log").read_bytes().decode()


def _period(start, seconds, run):
    running = round(14 + 8 * math.sin(start / 9000) + 3 * math.sin(start / 70))
    ttft = Histogram.of(0.1 + running / 200, 9 * seconds) + Histogram.of(0.2 + running / 60, seconds)
    counts = Counts(requests=10 * seconds, errors=0, decode_tokens=70 * running * seconds, ttft=ttft)
    gpus = tuple(GpuSample(index, util=40 + 2 * running) for index in range(8))
    return Period(start, start + seconds, seconds, counts, running, 0, running / 60, gpus=gpus, run=run)


def _record_history(node, run):
    recent = node.now - 1200
    node.periods = [_period(start, 600, run) for start in range(recent - DAY_S, recent, 600)]
    node.periods += [_period(start, 10, run) for start in range(recent, node.now, 10)]
    node.events = [
        ServerEvent(node.now - 30_000, "limit_broken", "First tokens took over 500 ms.", run),
        ServerEvent(node.now - 27_000, "recovered", "It is within its limits again.", run),
    ]


async def set_up(cluster):
    """Returns the run that serves."""
    for node in cluster.nodes.values():
        node.add_gpus(8)
        node.gpu_util = 61
        node.host = HostReading(cpu_pct=12, cpu_count=64, ram_used_mib=90_112, ram_total_mib=524_288)
    local = cluster.local
    cluster.profile(flags={"tp-size": 8, "mem-fraction-static": 0.88})
    cluster.profile("small", flags={"port": PORT + 1}, description="For trying things")
    local.now -= DAY_S
    local.add_past_run("llm", "--tp-size", "8", "--mem-fraction-static", "0.8")
    local.now += DAY_S
    await up(cluster.fleet)
    serving = local.runs[2]
    serving.log = _log("serving_eagle3") + "[2026-02-25 06:13:20 TP0] WARNING: a request was too long, and was cut\n"
    serving.serve(requests=20, tok_s=1400, ttft_s=0.15)
    cluster.nodes["a"].start_by_hand(launch=Launch.HANGS).log = _log("starting_mid_capture_deepgemm")
    failed = cluster.nodes["b"].start_by_hand(launch=Launch.HANGS)
    failed.log = ""
    failed.fail(_log("oom_graph_capture"))
    for node in cluster.nodes.values():
        node.now += 600
    _record_history(local, serving.number)
    benchmark = decode(BenchResult, json.loads((RESULTS / "bench-20261229T222705.193.json").read_text()))
    probe = decode(ProbeResult, json.loads((FIXTURES / "results" / "probe-nccl.json").read_text()))
    local.results = [replace(benchmark, run=2), replace(benchmark, run=1, time=benchmark.time - 60, sequence=0), probe]
    await cluster.fleet.close()
    return serving
