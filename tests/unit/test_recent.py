"""The last minutes of traffic and GPU use: grown from samples, and filled in from history."""

from dataclasses import replace

import pytest

from servedeck.backends.agent.monitoring.serving import LaunchTotals
from servedeck.backends.nodes.recent import RecentGpuUse, RecentTraffic, TrafficPoint
from servedeck.backends.protocol.counts import Counts, Histogram
from servedeck.backends.protocol.operations.watching import Refresh
from servedeck.backends.protocol.readings import GpuReading
from servedeck.backends.protocol.traffic import GpuSample, Period
from servedeck.backends.serving.backfill import fill_recent
from tests.support.paper_server import EPOCH, PaperServer


async def advance(cluster, seconds):
    cluster.local.advance(seconds)
    await cluster.fleet.node("local").ask(Refresh())


def recent(node):
    return node.state.servers[0].recent


def watch(server, traffic, seconds, each_second=lambda: None):
    """As a console does, which gets a poll every other second."""
    for second in range(seconds):
        server.run(1, each_second)
        if second % 2 == 0:
            server.monitor.look(is_wanted=True)
        traffic.move_to(EPOCH + server.now)
        traffic.add(EPOCH + server.now, server.serving.throughput, server.serving)


async def test_a_point_is_added_when_a_step_ends_and_not_before(cluster):
    cluster.local.add_gpus(1)
    cluster.local.gpu_util = 40
    run = cluster.local.start_by_hand()
    run.serve(requests=2, tok_s=80)
    node = await cluster.fleet.connect("local")
    await advance(cluster, 20)
    before = recent(node)
    assert before[-1] == TrafficPoint(cluster.local.now, decode_tok_s=80, prefill_tok_s=0, running=2)
    await advance(cluster, 4)
    cluster.local.gpu_util = 60
    await advance(cluster, 5)
    assert recent(node) is before and node.state.gpus[0].recent_util == (40, 40)
    await advance(cluster, 1)
    assert len(recent(node)) == len(before) + 1 and node.state.gpus[0].recent_util == (40, 40, 50)


async def test_steps_during_a_lost_link_are_missing(cluster):
    cluster.local.add_gpus(1)
    cluster.local.gpu_util = 40
    cluster.local.start_by_hand()
    node = await cluster.fleet.connect("local")
    start = cluster.local.now
    await advance(cluster, 15)
    await cluster.drop_link()
    cluster.local.advance(30)
    cluster.restore_link()
    await node.until(lambda state: state.error is None)
    await advance(cluster, 5)
    assert [point.time - start for point in recent(node)] == [10, 20, 50]
    assert node.state.gpus[0].recent_util == (40, 40, None, None, 40)


def test_the_series_are_bounded_and_a_silent_gpu_is_unknown():
    traffic = RecentTraffic()
    gpus = RecentGpuUse()
    serving = PaperServer().serving
    for now in range(0, 2000, 10):
        traffic.move_to(now)
        traffic.add(now, None, serving)
        gpus.add(now, (GpuReading(0, util=7), GpuReading(1, util=99, age_s=30)))
    assert len(traffic.points) == 90
    assert gpus.by_gpu == {0: (7,) * 30, 1: (None,) * 30}


def test_an_idle_step_has_no_rate_and_no_latencies_although_the_last_minute_had():
    server = PaperServer()
    traffic = RecentTraffic()
    watch(server, traffic, 30, server.answer)
    assert traffic.points[-1].ttft_mean_ms == 50
    watch(server, traffic, 30)
    point = traffic.points[-1]
    assert (point.decode_tok_s, point.prefill_tok_s, point.ttft_mean_ms) == (0, 0, None)


def test_the_totals_of_a_server_that_was_found_are_not_taken_for_its_last_minute():
    server = PaperServer()
    server.answer(1000, ttft_s=5)
    server.begin_streams(2)
    server.watch(launch=LaunchTotals(86400, Counts()))
    traffic = RecentTraffic()
    watch(server, traffic, 80, server.answer)
    assert traffic.points[1].decode_tok_s == pytest.approx(110, rel=0.1)
    assert {point.ttft_mean_ms for point in traffic.points} == {None, 50}


async def test_points_from_history_agree_with_those_that_were_seen_live(cluster):
    server = PaperServer()
    live = RecentTraffic()
    server.begin_streams(4)
    watch(server, live, 70, server.answer)
    server.begin_streams(4)
    watch(server, live, 70, lambda: server.answer(ttft_s=0.5))
    cluster.local.now = EPOCH + server.now
    cluster.local.periods = server.periods
    cluster.local.start_by_hand()
    node = await cluster.fleet.connect("local")
    await fill_recent(node, node.state.servers[0])
    assert [point.time for point in recent(node)] == [point.time for point in live.points]
    for filled, seen in zip(recent(node)[1:], live.points[1:], strict=True):
        assert filled.decode_tok_s == pytest.approx(seen.decode_tok_s, rel=0.2)
        assert filled.ttft_mean_ms == pytest.approx(seen.ttft_mean_ms, abs=25)


async def test_history_fills_only_what_was_recorded_and_not_seen(cluster):
    cluster.local.add_gpus(1)
    cluster.local.gpu_util = 40
    cluster.local.start_by_hand().serve(requests=2, tok_s=80)
    node = await cluster.fleet.connect("local")
    start = cluster.local.now
    await advance(cluster, 20)
    seen = recent(node)
    await fill_recent(node, node.state.servers[0])
    assert recent(node) is seen

    counts = Counts(decode_tokens=3000, ttft=Histogram.of(0.2))
    busy = Period(start - 10, start + 20, 30, counts, running=3, kv_usage=0.5, gpus=(GpuSample(0, util=90),))
    idle = replace(busy, start=start - 50, end=start - 30, counts=Counts(), running=0, gpus=(GpuSample(0, util=0),))
    cluster.local.periods = [idle, busy]
    await fill_recent(node, node.state.servers[0])
    assert recent(node) == (
        TrafficPoint(start - 40, 0, 0, running=0),
        TrafficPoint(start - 30, 0, 0, running=0),
        TrafficPoint(start, 100, running=3, ttft_mean_ms=200, ttft_p95_ms=200),
        *seen,
    )
    assert node.state.gpus[0].recent_util == (0, 0, None, None, 90, 40, 40)
