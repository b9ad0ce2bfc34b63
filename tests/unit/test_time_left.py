"""The time left in a launch."""

import re
from dataclasses import replace

import pytest

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.protocol.report import Progress
from servedeck.backends.runs.lookup import list_runs
from servedeck.backends.runs.time_left import TimeLeft, time_left
from tests.support.memory.runs import Fails, Launch
from tests.support.rigs import FIXTURES

SLOW_FIRST_GRAPH = FIXTURES / "recordings" / "sglang-0.5.15-h200" / "launch-and-traffic.log"
USUAL = {"init": 10, "weights": 60, "graph_capture": 30, "warmup": 5}


def prefill_estimates(from_the_start):
    """After each of the 58 graphs. A reader that is not there from the start comes at that very moment."""
    log = SLOW_FIRST_GRAPH.read_bytes().decode()
    reader = ENGINES["sglang"].reader()
    position = 0
    estimates = {}
    for frame in re.finditer(r"(\d+)/58 \[[^\]]*\]", log):
        if not from_the_start:
            if frame[1] not in ("1", "9", "25"):
                continue
            reader = ENGINES["sglang"].reader()
            position = 0
        reader.feed(log[position : frame.end()])
        position = frame.end()
        estimates[int(frame[1])] = reader.report().capture.left_s
    return estimates


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_first_graph_that_compiles_for_half_a_minute_does_not_spoil_the_estimate(from_the_start):
    """The bar itself says 27 minutes, and the rest takes 8 s."""
    estimates = prefill_estimates(from_the_start)
    assert estimates[1] is None and estimates[9] and estimates[25]
    assert max(filter(None, estimates.values())) < 30


@pytest.fixture
async def launch(cluster):
    """A server that is starting, and its earlier runs. Only 1, 4 and 5 came up with its model."""
    cluster.local.add_past_run("llm")
    cluster.local.add_past_run("llm", launch=Fails())
    cluster.local.add_past_run("llm").record.argv[4] = "/models/large"
    cluster.local.add_past_run("llm")
    cluster.local.add_past_run("llm")
    cluster.local.start_by_hand(launch=Launch.HANGS)
    node = await cluster.fleet.connect("local")
    weights = {1: 50, 2: 1, 3: 900, 4: 80, 5: 60, 6: 0}
    runs = [
        replace(run, summary=replace(run.summary, phase_s={**USUAL, "weights": weights[run.number]}))
        for run in (await list_runs(node)).runs
    ]
    return node.state.servers[0], runs


def after(server, phase, seconds, **more):
    return replace(server, report=replace(server.report, phase=phase, **more), phase_s={"init": 9, phase: seconds})


def test_it_is_judged_from_the_runs_that_came_up_with_the_same_model(launch):
    server, runs = launch
    assert time_left(after(server, "weights", 20), runs) == TimeLeft(40, 75, "3 earlier runs")
    assert time_left(after(server, "weights", 20), runs[3:]) == TimeLeft(30, 65, "run 1")
    assert time_left(after(server, "weights", 20), runs[3:5]) is None
    assert time_left(after(server, "serving", 20, state="ready"), runs) is None


def test_a_phase_is_overdue_only_when_it_is_clearly_slower_than_the_slowest(launch):
    server, runs = launch
    assert time_left(after(server, "weights", 119), runs) == TimeLeft(0, 35, "3 earlier runs")
    assert time_left(after(server, "weights", 121), runs) == TimeLeft(None, None, "3 earlier runs", is_overdue=True)
    assert not time_left(after(server, "warmup", 14), runs).is_overdue


def test_a_capture_is_judged_by_its_own_pace_only_where_there_is_no_earlier_run(launch):
    server, runs = launch
    capturing = after(server, "graph_capture", 10, captures=(Progress("decode", 9, 58, left_s=12),))
    assert time_left(capturing, []) == TimeLeft(12, None, "its pace so far")
    assert time_left(capturing, runs).phase_s == 20
    assert time_left(after(server, "graph_capture", 30, captures=(Progress("decode", 1, 58),)), []) is None
