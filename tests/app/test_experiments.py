"""The queue of trials and the table's keys, on a simulated node."""

import asyncio

from servedeck.backends.measure.trial_server import TrialServer
from tests.support.waiting import until


async def measured_profile(operator):
    await operator.see("run 2 READY")
    await operator.press("b")
    await operator.see("sample:", "(the profile)")


async def test_staged_edits_become_separate_trials_and_a_cancelled_queue_resumes(console, monkeypatch):
    may_go_on = asyncio.Event()
    launch = TrialServer.launch

    async def launch_second_trial_later(server, side):
        if side == 2:
            server.say("waiting")
            await may_go_on.wait()
        return await launch(server, side)

    monkeypatch.setattr(TrialServer, "launch", launch_second_trial_later)
    async with console("upgrade", size=(160, 47)) as operator:
        await measured_profile(operator)
        await operator.press(
            "2", "a", *"kv-cache-dtype=fp8_e4m3", "enter", "a", *"disable-cuda-graph=true", "enter", "B"
        )
        await operator.confirm("1 launch", "s")
        await operator.confirm("10 launches", "c")
        await operator.confirm("3 launches")
        await operator.see("trial 2 of 2")
        await operator.press("escape")
        await operator.see("The trial under way is lost")
        await operator.press("escape")
        assert operator.app.jobs.current
        await operator.press("escape")
        await operator.confirm("The trial under way is lost")
        await until(lambda: operator.app.jobs.current is None)
        await operator.see("disable-cuda-graph queued", "kv-cache-dtype fp8_e4m3 1", absent="fp8_e4m3 queued")
        await operator.app.session.node.until(lambda state: state.servers[0].state == "ready")
        may_go_on.set()
        await operator.press("B")
        await operator.confirm("resuming after 1 trial", "c")
        await operator.confirm("2 launches")
        await operator.see("Rolled back to what ran before", "its answers changed", absent="queued")


async def test_a_trial_leaves_the_queue_and_the_table_changes_workload_and_is_exported(console):
    async with console("upgrade", size=(160, 47)) as operator:
        await measured_profile(operator)
        await operator.press("x")
        await operator.see("1 hidden (v)", absent="provisional")
        await operator.press("v")
        await operator.see("(hidden) env.PYTHONPATH")
        await operator.press("2", "a", *"max-running-requests=8", "enter", "Q", "5")
        await operator.see("max-running-requests 8 queued", absent="staged edit")
        await operator.press("end", "x")
        await operator.see("Took max-running-requests 8 off the queue")
        await until(lambda: not operator.app.session.server.report.throughput.running)
        await operator.press("e", "2", "enter")
        await operator.see("2 streams", "not measured with this workload")
        await operator.press("n")
        await operator.see("1 stream, 256 tokens · tok/s per stream", "provisional")
        await operator.press("M")
        await operator.see("Saved")
        (report,) = (operator.app.session.fleet.config_dir.parent / "reports").glob("*.md")
        assert "(SIMULATED)" in report.read_text() and "left out: 1 set-up" in report.read_text()
