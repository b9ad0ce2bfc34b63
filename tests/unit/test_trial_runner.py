"""An experiment whose server changes between its plan and its start."""

import pytest

from servedeck.backends.measure.bench import TakenOverError
from servedeck.backends.measure.experiment import Experiment
from servedeck.backends.measure.schedule import schedule
from servedeck.backends.measure.trial_runner import TrialRunner
from servedeck.backends.measure.workload import make_workload
from servedeck.backends.operations.draft import Draft
from servedeck.backends.protocol.operations import measuring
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
