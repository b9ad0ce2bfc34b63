"""Stores results on the node, beside its runs, and says which of them can be compared."""

import hashlib
from dataclasses import replace
from typing import TypeVar

from servedeck.backends.nodes.node import Node
from servedeck.backends.protocol.operations.measuring import FindBenchmarks, FindComparisons, SaveResult
from servedeck.backends.protocol.operations.runs import RunsOf, trial_server_name
from servedeck.backends.protocol.probe_results import ProbeResult
from servedeck.backends.protocol.results import AbResult, BenchResult
from servedeck.profiles.errors import ServedeckError

Result = TypeVar("Result", BenchResult, AbResult, ProbeResult)


def hardware_id(node: Node) -> str:
    """Identifies the machine and its GPUs."""
    machine = [node.spec.url or node.hello.hostname, *(gpu.uuid for gpu in node.state.gpus)]
    return hashlib.sha256(repr(machine).encode()).hexdigest()[:12]


def with_note(result: Result, note: str) -> Result:
    return replace(result, notes=(*(result.notes or ()), note))


async def store(node: Node, result: Result, activity: str = "") -> Result:
    """Returns the result to show. One that cannot be stored gains a note that says so."""
    try:
        await node.ask(SaveResult(result, activity))
    except ServedeckError as error:
        return with_note(result, f"This result could not be stored: {error.problem}")
    return result


def finished_at(result: BenchResult | AbResult) -> float:
    """A comparison's `time` is its start, before all the benchmarks of its launches."""
    updated = result.updated if isinstance(result, AbResult) else None
    return updated or result.time


def stored_order(result: BenchResult | AbResult) -> tuple[int, float]:
    """A sort key: the result's number, or its time if it was stored before results had numbers."""
    return result.sequence or 0, finished_at(result)


async def last_comparison(node: Node, of: RunsOf) -> AbResult | None:
    """The server's newest comparison, finished or not, including those that ran beside it."""
    if node.spec.url:
        return None
    beside = RunsOf(trial_server_name(of.name, of.port), of.role, None)
    found = [one for server in (of, beside) for one in await node.ask(FindComparisons(limit=1, of=server))]
    return max(found, key=stored_order, default=None)


async def newest_benchmark(node: Node, of: RunsOf | None) -> BenchResult | None:
    """It includes each request's timings. A URL's results are stored among this machine's own."""
    wanted = FindBenchmarks(limit=1, with_timings=True)
    wanted = replace(wanted, node=node.name) if node.spec.url else replace(wanted, of=of)
    return next(iter(await node.ask(wanted)), None)


def why_not_comparable(a: BenchResult | AbResult, b: BenchResult | AbResult) -> str | None:
    if a.workload.id != b.workload.id:
        return "another workload"
    if a.hardware != b.hardware:
        return "other hardware"
    return None
