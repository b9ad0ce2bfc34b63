"""A confirmed restart is seen through, whoever is lost on the way. The nodes are in memory."""

import asyncio

import pytest

from servedeck.backends.nodes.unfinished import unfinished
from servedeck.backends.operations import execution, outcomes, rollback
from servedeck.backends.operations.restarts import Listener
from servedeck.backends.protocol.operations.launching import ChangeServers
from servedeck.backends.protocol.records import RunId
from servedeck.profiles.errors import RefusedError, UnreachableError
from tests.support.memory.node import PORT
from tests.support.memory.runs import Fails, Launch
from tests.support.restarting import down, plan, start, up

ROLES = {"prefill": {}, "decode": {"flags": {"port": PORT + 1}}, "router": {"flags": {"port": PORT + 2}}}


@pytest.fixture(autouse=True)
def no_wait_for_exits(monkeypatch):
    """A server in memory says all at once, so nothing more can come from a failed one's peers."""
    monkeypatch.setattr(outcomes, "EXIT_WAIT_S", 0)


@pytest.fixture
async def hanging(cluster):
    """A restart whose run 2 is loading its weights. It has stopped run 1, which had seven requests at most."""
    await up(cluster.fleet, "max-running-requests=7")
    cluster.local.next_launches(Launch.HANGS)
    return await start(cluster.fleet)


@pytest.fixture
async def pair(cluster):
    cluster.profile(flags={"tp-size": 2}, nodes=["a", "b"])
    await up(cluster.fleet, "max-running-requests=7")
    return cluster.nodes["a"], cluster.nodes["b"]


def changes_asked_of(node):
    return [operation for operation in node.asked if isinstance(operation, ChangeServers)]


def assert_rolled_back(result, to_run):
    (restored,) = result.restored
    assert (result.launch.lead.run, result.launch.lead.report.cause) == (2, "oom_weights")
    assert (restored.ready, restored.lead.run, result.problems) == (True, to_run, [])
    assert restored.lead.report.flags["max_running_requests"] == 7
    assert restored.lead.record.rollback_of == RunId(result.launch.lead.node, 2)


async def test_a_launch_that_becomes_ready_brings_nothing_back(cluster, hanging):
    cluster.local.runs[2].become_ready()
    result = await hanging.follow(Listener())
    assert (result.launch.ready, result.restored) == (True, [])
    assert cluster.local.states() == {1: "stopped", 2: "ready"}


async def test_the_keeper_rolls_back_and_the_console_only_follows(cluster, hanging):
    steps = []
    cluster.local.runs[2].fail()
    assert_rolled_back(await hanging.follow(Listener(on_rollback_step=steps.append)), to_run=3)
    assert steps == ["local: rolling back to run 1", "local: started run 3, process 1003"]
    assert len(changes_asked_of(cluster.local)) == 2


async def test_the_console_rolls_back_where_the_keeper_is_lost(cluster, hanging):
    steps = []
    cluster.local.kill_keepers()
    cluster.local.runs[2].fail()
    assert_rolled_back(await hanging.follow(Listener(on_rollback_step=steps.append)), to_run=3)
    assert steps[0] == "local: the keeper has ended, so the rollback is made from here"
    assert changes_asked_of(cluster.local)[-1].summary == "rolled back to llm"


async def test_the_console_plans_its_rollback_again_if_the_node_finds_the_plan_out_of_date(
    cluster, hanging, monkeypatch
):
    async def refuse_once(*arguments, **options):
        monkeypatch.setattr(rollback, "execute", execution.execute)
        raise RefusedError("The server changed after the plan was made.")

    monkeypatch.setattr(rollback, "execute", refuse_once)
    cluster.local.kill_keepers()
    cluster.local.runs[2].fail()
    assert_rolled_back(await hanging.follow(Listener()), to_run=3)


async def test_a_rollback_that_was_made_while_the_link_was_down_is_reported_and_not_repeated(cluster, hanging):
    is_following = asyncio.Event()
    following = asyncio.create_task(hanging.follow(Listener(on_progress=lambda servers: is_following.set())))
    await is_following.wait()
    await cluster.drop_link()
    cluster.local.runs[2].fail()
    await cluster.local.until(lambda: cluster.local.states().get(3) == "ready")
    assert not following.done()
    cluster.restore_link()
    assert_rolled_back(await following, to_run=3)
    assert len(changes_asked_of(cluster.local)) == 2


async def test_with_console_and_keeper_lost_the_next_console_is_told_the_way_back(cluster, hanging):
    await cluster.fleet.close()
    cluster.local.kill_keepers()
    cluster.local.runs[2].fail()
    (server,) = (await cluster.open_fleet().connect("local")).state.servers
    assert server.state == "failed"
    assert "the node did not roll it back; G in the console" in server.note


async def test_a_rollback_from_the_console_leaves_a_server_that_has_taken_the_place(cluster, hanging):
    cluster.local.kill_keepers()
    cluster.local.runs[2].fail()
    cluster.local.start_by_hand()
    result = await hanging.follow(Listener())
    assert result.restored == []
    assert result.problems == [
        f"Run 1 on local could not be brought back. SGLang on local:{PORT} (run 3) has taken its place."
    ]
    assert cluster.local.states() == {1: "stopped", 2: "failed", 3: "ready"}


async def test_the_keepers_reason_for_not_rolling_back_reaches_the_console(cluster, hanging):
    cluster.local.runs[2].fail()
    cluster.local.start_by_hand()
    result = await hanging.follow(Listener())
    assert result.restored == []
    assert result.problems == ["Run 1 on local could not be brought back. ops started run 3 after the plan was made."]


async def test_a_rollback_that_fails_too_is_not_tried_again(cluster, hanging):
    cluster.local.next_launches(Fails())
    cluster.local.runs[2].fail()
    (restored,) = (await hanging.follow(Listener())).restored
    assert restored.failed
    assert cluster.local.states() == {1: "stopped", 2: "failed", 3: "failed"}


async def test_a_launch_that_another_operator_stops_is_not_rolled_back(cluster, hanging):
    await down(cluster.open_fleet())
    result = await hanging.follow(Listener())
    assert (result.launch.lead.state, result.restored) == ("stopped", [])
    assert cluster.local.states() == {1: "stopped", 2: "stopped"}


async def test_the_nodes_refusal_of_an_outdated_plan_is_raised_as_a_refusal(cluster):
    planned = await plan(cluster.fleet)
    cluster.local.start_by_hand()
    with pytest.raises(RefusedError, match="started run 1 after the plan was made"):
        await execution.execute(cluster.fleet, planned, print)


async def test_on_one_node_the_console_follows_the_router_that_the_keeper_starts_last(cluster):
    cluster.profile(roles=ROLES)
    cluster.local.next_launches(Launch.READY, Launch.HANGS)
    launching = asyncio.create_task(up(cluster.fleet))
    await cluster.local.until(lambda: cluster.local.states() == {1: "ready", 2: "starting"})
    cluster.local.runs[2].become_ready()
    launch = (await launching).launch
    assert launch.ready
    assert [server.record.role for server in launch.servers] == ["prefill", "decode", "router"]
    assert len(changes_asked_of(cluster.local)) == 1


async def test_on_several_nodes_the_console_stops_all_before_it_starts_any(cluster, pair):
    steps = []
    await start(cluster.fleet, say=steps.append)
    assert [step.partition(",")[0] for step in steps] == [
        "a: processes gone",
        "b: processes gone",
        "a: started run 2",
        "b: started run 2",
    ]


async def test_on_several_nodes_the_console_rolls_all_back_when_one_fails(cluster, pair):
    a, b = pair
    a.next_launches(Launch.HANGS)
    b.next_launches(Fails())
    result = await up(cluster.fleet)
    assert_rolled_back(result, to_run=3)
    report = result.launch.document()
    assert (report["cause"], result.launch.lead.node) == ("oom_weights", "b")
    assert [(member["node"], member["state"]) for member in report["members"]] == [("a", "starting"), ("b", "failed")]
    assert a.states() == {1: "stopped", 2: "stopped", 3: "ready"}
    assert b.states() == {1: "stopped", 2: "failed", 3: "ready"}


async def test_a_restart_of_several_nodes_that_was_cut_short_is_named_until_it_is_finished(cluster, pair):
    b = pair[1]

    def drop_b_once_a_has_started(step):
        if step.startswith("a: started"):
            b.drop_link()

    with pytest.raises(UnreachableError):
        await execution.execute(cluster.fleet, await plan(cluster.fleet), drop_b_once_a_has_started)
    await cluster.fleet.close()
    b.is_reachable = True
    next_fleet = cluster.open_fleet()
    await next_fleet.connect_all(["a", "b"])
    assert unfinished(next_fleet) == {"llm": "The restart of llm was left half done: b not started."}
    assert (await up(next_fleet)).launch.ready
    assert unfinished(next_fleet) == {}
