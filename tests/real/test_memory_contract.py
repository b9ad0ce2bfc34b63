"""The node in memory must not drift from the real one, so one scenario has to go the same way on both."""

import pytest

from servedeck.backends.operations import execution
from servedeck.backends.protocol.records import Restart, RunId
from servedeck.backends.runs.lookup import list_runs
from servedeck.profiles.errors import RefusedError
from tests.support.memory.runs import Fails, Launch
from tests.support.restarting import down, plan, up


async def scenario(fleet, failing_edits):
    """A launch, a restart that fails and is rolled back, an outdated plan, and a stop."""
    node = await fleet.connect("local")
    first = (await up(fleet, "max-running-requests=7")).launch.lead
    assert (first.run, first.state, first.report.phase, first.owner.kind) == (1, "ready", "serving", "servedeck")
    assert first.reading.has_keeper
    outdated = await plan(fleet)
    assert (outdated.errors, outdated.outlives_console) == ([], True)

    result = await up(fleet, *failing_edits)
    await node.until(lambda state: state.server("run-2").restart.stage == "done")
    await node.until(lambda state: [server.run for server in state.servers] == [3])
    failed = node.state.server("run-2")
    assert (failed.state, failed.report.cause, failed.alive) == ("failed", "oom_weights", False)
    assert failed.reading.replaced
    assert [fallback.run for fallback in failed.record.falls_back_to] == [1]
    steps = failed.restart.rollback_steps
    assert failed.restart == Restart("done", [2], rolls_back=True, restored=[[3]], rollback_steps=steps)
    restored = result.restored[0].lead
    assert (steps[0], steps[-1]) == ("rolling back to run 1", f"started run 3, process {restored.pid}")
    assert (restored.state, restored.record.rollback_of, restored.restart) == ("ready", RunId("local", 2), None)
    assert restored.record.argv == first.record.argv

    with pytest.raises(RefusedError, match="The server changed after the plan was made"):
        await execution.execute(fleet, outdated, print)

    stopped = (await down(fleet)).lead
    assert (stopped.run, stopped.state, stopped.note, stopped.stop.was) == (3, "stopped", "stopped by ops", "ready")
    runs = (await list_runs(node)).runs
    assert [(run.number, run.summary.state, run.is_good) for run in runs] == [
        (3, "stopped", True),
        (2, "failed", False),
        (1, "stopped", True),
    ]
    verbs = [entry.text.split()[0] for entry in node.state.activity]
    assert verbs == ["started", "restarted", "rolled", "stopped"]


async def test_on_the_real_agent(box, open_fleet):
    box.profile()
    await scenario(open_fleet(), ["faults=crash"])


async def test_in_memory(cluster):
    cluster.local.next_launches(Launch.READY, Fails())
    await scenario(cluster.fleet, [])
