"""A benchmark takes none of its own requests for somebody else's."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from servedeck.backends.demo.simulated_api import Api, Request
from servedeck.backends.measure.bench import benchmark
from servedeck.backends.measure.workload import WorkloadOptions, make_workload
from servedeck.backends.protocol.counts import Counts
from servedeck.backends.protocol.operations import loading, measuring
from servedeck.backends.protocol.timings import distribution_of
from tests.support.memory.handlers import HANDLERS, do_nothing

ANSWERED = loading.TimedRequest(chunks=8, ttft_s=0.1, decode_s=1, tokens=8, first_tokens=1)


@pytest.mark.parametrize(("others", "notes"), [(0, ()), (3, ("The server had other traffic during the run.",))])
async def test_an_engine_that_counts_requests_late(cluster, monkeypatch, others, notes):
    """When it is asked just after a warm-up, it has not yet counted two of those requests."""
    engine = SimpleNamespace(ended=500, loads=0)

    async def run_load(agent, request, send_progress):
        engine.ended += request.conversations + others
        engine.loads += 1
        return loading.LoadResult(1, 0, (ANSWERED,) * request.conversations, distribution_of([10]), 0.1, "text")

    async def read_counts(agent, request, send_progress):
        is_after_warm_up = engine.loads % 2 == 1
        return Counts(requests=engine.ended - (2 if is_after_warm_up else 0))

    monkeypatch.setitem(HANDLERS, loading.RunLoad, run_load)
    monkeypatch.setitem(HANDLERS, measuring.ReadCounts, read_counts)
    monkeypatch.setitem(HANDLERS, measuring.MarkBenchmark, do_nothing)
    monkeypatch.setitem(HANDLERS, measuring.SaveResult, do_nothing)
    cluster.local.start_by_hand()
    (server,) = (await cluster.fleet.connect("local")).state.servers
    workload = make_workload(WorkloadOptions(concurrency=(2, 4), requests=8))
    result = await benchmark(cluster.fleet, server, workload, lambda step: None)
    assert result.notes == notes


async def test_a_simulated_server_without_users_counts_only_the_requests_that_it_got():
    launch = SimpleNamespace(
        engine="sglang",
        batch_limit=500,
        accept_length=1,
        step_seconds=lambda running: 0,
        prefill_line=str,
        rate_line=lambda counters, tok_s: "",
    )
    api = Api(launch, log=lambda text: None, users=0, pace=1)
    client = SimpleNamespace(write=lambda data: None, is_closing=lambda: False)
    request = Request("POST /v1/chat/completions HTTP/1.1", {}, json.dumps({"max_tokens": 2}).encode())
    decoding = asyncio.create_task(api.decode())
    await asyncio.gather(*(api._generate(request, client) for _ in range(500)))
    decoding.cancel()
    assert api.counters.e2e.samples == 500
