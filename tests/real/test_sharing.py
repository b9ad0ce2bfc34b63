"""Holds, presence, activity and copied profiles, with the real agent and keeper."""

import json
import os
from pathlib import Path

import pytest

from servedeck.backends.agent.store import locks
from servedeck.backends.operations import execution
from servedeck.backends.operations.choosing import Selection, selected_server
from servedeck.backends.operations.draft import draft_for
from servedeck.backends.operations.holds import hold_server
from servedeck.backends.operations.planning import plan_stop
from servedeck.backends.operations.staging import save_as
from servedeck.backends.protocol.operations.sharing import ReleaseHold
from servedeck.backends.protocol.operations.watching import Refresh
from servedeck.profiles.errors import RefusedError
from tests.support import rigs
from tests.support.box import free_port, is_alive, kill_all
from tests.support.restarting import down, start, up
from tests.support.waiting import until

BOB = {"SERVEDECK_USER": "bob"}


async def activity_of(fleet):
    await fleet.node("local").ask(Refresh())
    return [f"{entry.user} {entry.text}" for entry in fleet.node("local").state.activity]


async def test_the_keeper_refuses_an_earlier_plan_and_the_hold_lasts_until_its_holders_stop(box, open_fleet):
    box.profile()
    ops = open_fleet()
    bob = open_fleet()
    bob.user = "bob"
    server = (await up(ops)).launch.lead
    earlier = await plan_stop(bob, [await selected_server(bob, Selection())])
    box.run("hold", "an eval", "--for=90m")
    with pytest.raises(RefusedError, match=r"held by ops until .* \(1h 30m left\): an eval"):
        await execution.execute(bob, earlier, print, force=True)
    assert is_alive(server.pid)

    moved = (await up(ops, f"port={free_port()}")).launch.lead
    assert moved.hold.reason == "an eval"
    assert "It is held by ops until" in box.run("status").stdout
    assert "held by ops" in box.run("up", "llm", "--yes", "--force", env=BOB, status=4).stderr
    await down(ops)
    assert Path(locks.shared_path("holds")).read_text() == ""


async def test_a_rollback_passes_a_hold_and_a_stop_is_logged_once_it_is_done(box, open_fleet):
    box.profile(flags={"exit-gate": str(box.write("may-exit", ""))})
    ops = open_fleet()
    bob = open_fleet()
    bob.user = "bob"
    await up(ops)
    await start(ops, "faults=crash", f"gate={box.root}/go")
    await hold_server(bob, await selected_server(bob, Selection()), "an eval", 60)
    box.write("go", "")
    await ops.node("local").until(lambda state: [(one.run, one.state) for one in state.servers] == [(3, "ready")], 60)
    assert "Released bob's hold" in box.run("hold", "--release").stdout

    (box.root / "may-exit").unlink()
    stop = box.start("down", "--yes")
    await ops.node("local").until(lambda state: state.servers[0].state == "stopping", 60)
    assert (await activity_of(ops))[-2:] == ["ops rolled back to llm", "ops released bob's hold on llm"]
    box.write("may-exit", "")
    await until(lambda: stop.poll() is not None)
    assert (await activity_of(ops))[-1] == "ops stopped llm"


async def test_another_unix_user_sees_a_hold_and_a_benchmark_and_can_release_the_hold(box, open_fleet):
    rigs.require(os.geteuid() == 0, "root, to act as a second user,")
    nobody = [rigs.program("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups"]
    box.configure(nodes={"theirs": {"command": nobody, "python": "/usr/bin/python3"}})
    box.profile(flags={"tok-s": 5})
    ops = open_fleet()
    await hold_server(ops, (await up(ops)).launch.lead, "an eval", 60)
    bench = box.start("bench", "local", "--max-tokens=4000")
    bob = open_fleet()
    bob.user = "bob"
    theirs = await bob.connect("theirs")
    (presence,) = await theirs.until(lambda state: state.presences or None, 60)
    assert (presence.user, presence.port, presence.measuring) == ("ops", box.port, "a benchmark")
    kill_all([json.loads(Path(locks.shared_path("presences")).read_text())["agent"], bench.pid])
    await theirs.until(lambda state: not state.presences, 60)
    # The test's scope is in a server's environment, which another user cannot read, so that agent lists no server.
    assert [(hold.user, hold.port) for hold in theirs.snapshot.node.holds] == [("ops", box.port)]
    await theirs.ask(ReleaseHold([box.port], "llm", "ops"))
    assert (await activity_of(ops))[-1] == "bob released ops's hold on llm"
    assert ops.node("local").state.servers[0].hold is None


async def test_a_copied_profile_launches_with_the_originals_secrets(box, open_fleet):
    pager = ["true", "https://pager.invalid/its-key"]
    box.profile(env={"HF_TOKEN": "opensesame1"}, on_alert=pager)
    fleet = open_fleet()
    server = (await up(fleet)).launch.lead
    copy = await save_as(fleet, draft_for(fleet, server), "mine", server)
    assert "opensesame1" not in copy.text
    assert "its-key" not in copy.text
    launched = (await up(fleet, f"port={free_port()}", name="mine")).launch.lead
    assert b"HF_TOKEN=opensesame1" in Path(f"/proc/{launched.pid}/environ").read_bytes()
    assert json.loads((box.record(2) / "alerting.json").read_text())["command"] == pager
