"""Two operators on the same nodes: holds, presence, and plans that undo a change. The nodes are in memory."""

import pytest

from servedeck.backends.operations import execution
from servedeck.backends.operations.choosing import Selection, selected_server
from servedeck.backends.operations.holds import DEFAULT_HOLD_S, hold_server, release_hold
from servedeck.backends.operations.restarts import Listener
from servedeck.backends.protocol.operations.sharing import Announce
from servedeck.backends.protocol.sharing import Presence
from servedeck.profiles.errors import InputError, RefusedError
from servedeck.tui.render.plans import plan_lines
from servedeck.tui.render.text import as_text
from tests.support.memory.node import PORT
from tests.support.memory.runs import Fails, Launch
from tests.support.restarting import down, plan, start, up


@pytest.fixture
def bob(cluster):
    return cluster.open_fleet(user="bob")


async def server_of(fleet, node="local"):
    return await selected_server(fleet, Selection(node))


async def hold(fleet, seconds=DEFAULT_HOLD_S, node="local"):
    return await hold_server(fleet, await server_of(fleet, node), "an eval", seconds)


async def warnings(fleet, *edits):
    """Apart from those of the launch's own checks."""
    messages = [problem.message for problem in (await plan(fleet, *edits)).problems]
    return [message for message in messages if not message.startswith("local: ")]


async def test_a_hold_refuses_anothers_restart_replacement_and_stop_even_with_force(cluster, bob):
    await up(cluster.fleet)
    held = await hold(cluster.fleet)
    assert (await server_of(bob)).hold == held
    cluster.profile("other")
    for name in ("llm", "other"):
        planned = await plan(bob, name=name)
        assert planned.refusal == (
            f"llm on local:{PORT} (run 1) is held by ops until 10:13 (4h left): an eval. "
            f"Ask ops, or release it with `servedeck hold local --port {PORT} --release`."
        )
        with pytest.raises(RefusedError, match="held by ops"):
            await execution.execute(bob, planned, print, force=True)
    with pytest.raises(RefusedError, match="held by ops"):
        await down(bob)
    assert cluster.local.states() == {1: "ready"}


async def test_the_holders_own_plan_has_a_note_and_the_hold_ends_with_their_stop(cluster, bob):
    await up(cluster.fleet)
    await hold(cluster.fleet)
    planned = await plan(cluster.fleet)
    assert planned.refusal == ""
    assert any("You hold llm" in as_text([row]) for row in plan_lines(planned, 200))
    await up(cluster.fleet, f"port={PORT + 1}")
    assert "held by ops" in (await plan(bob)).refusal
    await down(cluster.fleet)
    assert (await up(bob, f"port={PORT + 1}")).launch.lead.hold is None


async def test_a_hold_expires(cluster, bob):
    await up(cluster.fleet)
    await hold(cluster.fleet, seconds=3)
    cluster.local.advance(3)
    assert (await up(bob)).launch.ready


async def test_a_failed_server_stays_held(cluster, bob):
    cluster.local.next_launches(Launch.HANGS)
    await start(cluster.fleet)
    await hold(cluster.fleet)
    cluster.local.runs[1].fail(Fails().log)
    assert "held by ops" in (await plan(bob)).refusal


async def test_a_hold_covers_every_node_of_a_deployment_and_anyone_releases_it(cluster, bob):
    cluster.profile(flags={"tp-size": 2}, nodes=["a", "b"])
    await up(cluster.fleet)
    await hold(cluster.fleet, node="a")
    assert (await server_of(bob, "b")).hold.user == "ops"
    assert (await release_hold(bob, await server_of(bob, "b"))).user == "ops"
    assert (await plan(bob)).refusal == ""
    with pytest.raises(InputError, match="is not held"):
        await release_hold(bob, await server_of(bob, "a"))


async def test_a_hold_does_not_block_a_rollback_that_the_console_makes(cluster, bob):
    cluster.profile(flags={"tp-size": 2}, nodes=["a", "b"])
    await up(bob)
    for node in ("a", "b"):
        cluster.nodes[node].next_launches(Launch.HANGS)
    restart = await start(bob, "max-running-requests=9")
    await hold(cluster.fleet, node="a")
    cluster.nodes["a"].runs[2].fail(Fails().log)
    result = await restart.follow(Listener())
    assert (result.problems, [outcome.ready for outcome in result.restored]) == ([], [True])


@pytest.mark.parametrize(("reason", "seconds"), [(" ", 60), ("x" * 201, 60), ("why", 0), ("why", 8 * 86400)])
async def test_a_hold_needs_a_reason_and_a_sensible_time(cluster, reason, seconds):
    await up(cluster.fleet)
    with pytest.raises(InputError):
        await hold_server(cluster.fleet, await server_of(cluster.fleet), reason, seconds)


async def test_presence_is_sent_on_change_and_after_a_reconnect_and_only_others_see_it(cluster, bob):
    mine = await cluster.fleet.connect("local")
    theirs = await bob.connect("local")
    for _ in range(3):
        mine.announce((Presence(port=PORT, staged=("tp-size",)),))
    assert await theirs.until(lambda state: state.presences or None) == (Presence("ops", PORT, ("tp-size",)),)
    assert mine.state.presences == ()
    assert sum(isinstance(operation, Announce) for operation in cluster.local.asked) == 1
    cluster.local.agents[0].exit()
    await theirs.until(lambda state: not state.presences)
    mine.reconnect()
    await theirs.until(lambda state: bool(state.presences))


async def test_a_read_only_console_announces_nothing(cluster):
    node = await cluster.open_fleet(readonly=True).connect("local")
    node.announce((Presence(port=PORT, staged=("tp-size",)),))
    await node.recall(None, PORT)
    assert not any(operation.changes for operation in cluster.local.asked)


async def test_a_plan_warns_of_measurements_and_staged_edits_on_its_own_server(cluster, bob):
    await up(cluster.fleet)
    mine = cluster.fleet.node("local")
    theirs = await bob.connect("local")
    mine.announce((Presence(port=PORT, staged=("tp-size",)), Presence(port=PORT + 1, staged=("host",))))
    with mine.measuring("a comparison", PORT), mine.measuring("a benchmark", PORT):
        await theirs.until(lambda state: len(state.presences) == 3)
        assert await warnings(bob) == [
            f"ops has edits staged for llm on local:{PORT} (run 1): tp-size.",
            f"ops is running a comparison on llm on local:{PORT} (run 1).",
        ]
    await theirs.until(lambda state: len(state.presences) == 2)


async def test_a_plan_names_whose_change_it_undoes_even_after_later_restarts(cluster, bob):
    cluster.profile(flags={"max-running-requests": 4})
    await up(cluster.fleet)
    theirs = ["max-running-requests=9", "env.NCCL_DEBUG=WARN"]
    await up(bob, *theirs)
    await up(cluster.fleet, *theirs)
    assert await warnings(cluster.fleet) == [
        "This undoes what bob changed in run 2, at 06:13: max-running-requests 4 → 9, env.NCCL_DEBUG unset → WARN."
    ]
    assert await warnings(cluster.fleet, "max-running-requests=12", theirs[1]) == []
    assert await warnings(bob) == []


async def test_a_first_runs_edits_count_as_its_operators_change(cluster, bob):
    cluster.profile(flags={"max-running-requests": 4})
    await up(bob, "max-running-requests=9")
    assert await warnings(cluster.fleet) == [
        "This undoes what bob changed in run 1, at 06:13: max-running-requests 4 → 9."
    ]


async def test_a_rollback_is_nobodys_change(cluster, bob):
    await up(cluster.fleet, "max-running-requests=4")
    cluster.local.next_launches(Fails())
    await up(bob, "max-running-requests=9")
    assert await warnings(cluster.fleet, "max-running-requests=9") == []
