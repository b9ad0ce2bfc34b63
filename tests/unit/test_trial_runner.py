"""An experiment's plan and its start, on a node in memory."""

import pytest

from servedeck.backends.measure.bench import TakenOverError
from servedeck.backends.measure.experiment import Experiment
from servedeck.backends.measure.schedule import schedule
from servedeck.backends.measure.trial_runner import TrialRunner
from servedeck.backends.measure.workload import make_workload
from servedeck.backends.operations.draft import Draft
from servedeck.backends.protocol.operations import measuring, watching
from tests.support.memory.handlers import HANDLERS, do_nothing
from tests.support.restarting import down, up


async def test_a_server_that_was_stopped_while_the_plan_was_shown_stays_stopped(cluster, monkeypatch):
    monkeypatch.setitem(HANDLERS, measuring.SaveResult, do_nothing)
    fleet = cluster.fleet
    await up(fleet)
    file = fleet.profiles.load("llm")
    sides = [Draft.of_file(file), Draft.of_file(file, edits=["max-running-requests=2"])]
    planned = await schedule(fleet, Experiment(sides, make_workload(), None))
    assert planned.running
    await down(fleet)
    with pytest.raises(TakenOverError):
        await TrialRunner(fleet, planned, print).run()
    assert cluster.local.states() == {1: "stopped"}


async def test_the_requests_in_flight_are_asked_for_and_warned_of_once(cluster):
    await up(cluster.fleet)
    cluster.local.runs[1].serve(requests=3, tok_s=90)
    cluster.local.advance(2)
    file = cluster.fleet.profiles.load("llm")
    sides = [Draft.of_file(file, edits=[f"max-running-requests={slots}"]) for slots in (1, 2, 3)]
    cluster.local.asked.clear()
    planned = await schedule(cluster.fleet, Experiment(sides, make_workload(), None))
    assert sum(isinstance(operation, watching.LookAtServing) for operation in cluster.local.asked) == 1
    warnings = [problem.message for plan in (*planned.plans, planned.overall) for problem in plan.in_flight]
    assert len(warnings) == 1 and "3 requests in flight" in warnings[0]
