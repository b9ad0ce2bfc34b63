"""What a plan stops, what it starts and what its way back is. The nodes are in memory."""

from dataclasses import replace

import pytest

from servedeck.backends.operations import execution
from servedeck.backends.operations.choosing import Selection, servers_to_stop
from servedeck.backends.operations.draft import draft_for
from servedeck.backends.operations.planning import plan_stop
from servedeck.backends.operations.rollback_plans import plan_last_good, plan_restart
from servedeck.profiles.errors import InputError, RefusedError, ServedeckError, UnreachableError
from tests.support.memory.node import PORT
from tests.support.memory.runs import Fails, Launch
from tests.support.restarting import down, plan, start, up

RUN_1 = f"llm on local:{PORT} (run 1)"


def runs_of(servers):
    return [server.run for server in servers]


async def test_a_first_launch_stops_nothing_and_planning_it_changes_nothing(cluster):
    cluster.local.add_gpus(1)
    planned = await plan(cluster.fleet)
    assert (planned.verb, planned.stops, planned.problems) == ("start", [], [])
    assert planned.addresses == [("local", PORT)]
    assert planned.rollback_text == "no working server is stopped, so none comes back"
    assert not any(operation.changes for operation in cluster.local.asked)


async def test_a_restart_names_its_changes_and_carries_the_old_launch_as_its_way_back(cluster):
    await up(cluster.fleet, "max-running-requests=7")
    planned = await plan(cluster.fleet, "max-running-requests=9", "env.NCCL_DEBUG=WARN")
    assert (planned.verb, runs_of(planned.stops), planned.other_servers) == ("restart", [1], [])
    changes = [str(change) for change in planned.launches[0].changes]
    assert changes == ["max-running-requests 7 → 9", "env.NCCL_DEBUG unset → WARN"]
    assert planned.rollback_text == f"rolls back to {RUN_1}"
    assert planned.outlives_console
    (relaunch,) = planned.rollback.relaunches
    assert relaunch.launches[0].command.argv == cluster.local.runs[1].record.argv


async def test_a_restart_names_the_value_that_the_engine_chose_for_an_unset_flag(cluster):
    await up(cluster.fleet)
    cluster.local.runs[1].log += "[2026-01-01 00:00:00] max_total_num_tokens=9000, max_running_requests=2048\n"
    cluster.local.advance(1)
    await cluster.fleet.node("local").until(lambda state: state.servers[0].report.derived, 10)
    (change,) = (await plan(cluster.fleet, "max-running-requests=9")).launches[0].changes
    assert str(change) == "max-running-requests 2048 (default) → 9"
    assert execution.public_change(change) == "max-running-requests unset → 9"


async def test_a_profile_replaces_its_own_server_on_any_port_and_leaves_its_neighbour(cluster):
    await up(cluster.fleet, f"port={PORT + 1}")
    cluster.local.start_by_hand(port=PORT + 2)
    planned = await plan(cluster.fleet)
    assert (runs_of(planned.stops), planned.other_servers) == ([1], [])


async def test_another_server_on_the_port_is_named_as_such_and_comes_back_too(cluster):
    await up(cluster.fleet, f"port={PORT + 1}")
    cluster.local.start_by_hand()
    planned = await plan(cluster.fleet)
    assert sorted(runs_of(planned.stops)) == [1, 2]
    assert runs_of(planned.other_servers) == [2]
    assert [relaunch.runs for relaunch in planned.rollback.relaunches] == [[1], [2]]
    assert planned.errors == []


async def test_replacing_a_server_names_the_edits_that_it_runs_with_until_they_are_saved(cluster):
    cluster.local.add_gpus(1)
    cluster.profile("tuned")
    await up(cluster.fleet, "max-running-requests=8")
    (problem,) = (await plan(cluster.fleet, name="tuned")).problems
    assert problem.message.startswith(f"{RUN_1} runs with edits that its profile lacks: max-running-requests.")
    cluster.profile(flags={"max-running-requests": 8})
    assert (await plan(cluster.fleet, name="tuned")).problems == []


async def test_the_time_to_expect_never_comes_from_another_profile_on_the_port(cluster):
    cluster.profile("other")
    await up(cluster.fleet)
    assert (await plan(cluster.fleet)).launches[0].expected_s is not None
    assert (await plan(cluster.fleet, name="other")).launches[0].expected_s is None


async def test_with_rolling_back_turned_off_the_plan_says_what_stays_down(cluster):
    await up(cluster.fleet)
    planned = await plan(cluster.fleet, roll_back_to="nothing")
    assert planned.rollback_text == f"rolling back is turned off, so {RUN_1} stays down"
    assert planned.rollback.relaunches == []


async def test_only_an_explicit_rollback_reaches_for_the_last_good_run(cluster):
    cluster.local.add_past_run("llm")
    cluster.local.add_past_run("llm", launch=Fails())
    assert (await plan(cluster.fleet)).returning == []
    planned = await plan(cluster.fleet, roll_back_to="last_good")
    assert planned.rollback_text == "rolls back to the last good launch, run 1"


async def test_a_restart_that_cuts_another_short_inherits_its_way_back_in_any_console(cluster):
    await up(cluster.fleet)
    cluster.local.next_launches(Launch.HANGS)
    await start(cluster.fleet)
    planned = await plan(cluster.open_fleet())
    assert runs_of(planned.stops) == [2]
    assert planned.rollback_text == f"rolls back to {RUN_1}"


async def test_a_launch_that_never_worked_is_no_way_back(cluster):
    cluster.local.next_launches(Launch.HANGS)
    await start(cluster.fleet)
    planned = await plan(cluster.fleet)
    assert (runs_of(planned.stops), planned.returning) == ([1], [])


async def test_a_supervised_server_is_refused_even_with_force(cluster):
    cluster.local.start_by_hand(supervisor="systemd unit llm.service")
    launch = await plan(cluster.fleet)
    stop = await plan_stop(cluster.fleet, cluster.fleet.servers())
    for planned in (launch, stop):
        with pytest.raises(RefusedError, match=r"belongs to systemd unit llm\.service"):
            await execution.execute(cluster.fleet, planned, print, force=True)
    assert cluster.local.keepers == []


async def test_a_supervised_server_is_replaced_through_its_profiles_stop_command(cluster):
    cluster.local.start_by_hand(supervisor="systemd unit llm.service")
    cluster.profile(stop_command=["systemctl", "stop", "llm"])
    await up(cluster.fleet)
    (keeper,) = cluster.local.keepers
    assert [order.stop_command for order in keeper.change.stops] == [["systemctl", "stop", "llm"]]


async def test_a_failed_check_stops_nothing_unless_it_is_forced(cluster):
    await up(cluster.fleet)
    planned = await plan(cluster.fleet, "max-runing-requests=2")
    with pytest.raises(ServedeckError, match="Did you mean max-running-requests"):
        await execution.execute(cluster.fleet, planned, print)
    assert cluster.local.states() == {1: "ready"}
    await execution.execute(cluster.fleet, planned, print, force=True)
    assert cluster.local.states() == {1: "stopped", 2: "ready"}


async def test_the_gpus_of_the_server_that_is_replaced_count_as_free(cluster):
    cluster.local.add_gpus(2)
    await up(cluster.fleet, "tp-size=2")
    assert (await plan(cluster.fleet, "tp-size=2")).errors == []
    assert [problem.cause for problem in (await plan(cluster.fleet, "tp-size=4")).errors] == ["parallelism_mismatch"]


async def test_a_plan_warns_of_requests_in_flight(cluster):
    cluster.local.add_gpus(1)
    await up(cluster.fleet)
    cluster.local.runs[1].serve(requests=3, tok_s=90)
    cluster.local.advance(2)
    planned = await plan(cluster.fleet)
    assert [problem.message for problem in planned.problems] == [f"{RUN_1} has 3 requests in flight."]


async def test_a_plan_for_several_nodes_depends_on_the_console(cluster):
    cluster.profile(flags={"tp-size": 2}, nodes=["a", "b"])
    await up(cluster.fleet)
    planned = await plan(cluster.fleet)
    assert [(server.node, server.role) for server in planned.stops] == [("a", ""), ("b", "follower")]
    assert planned.rollback_text == f"rolls back to llm on a:{PORT} (run 1)"
    assert planned.rollback.relaunches == []
    assert not planned.outlives_console


async def test_a_node_out_of_reach_prevents_a_restart_but_not_the_stop_of_the_others(cluster):
    cluster.profile(flags={"tp-size": 2}, nodes=["a", "b"])
    await up(cluster.fleet)
    await cluster.drop_link("b")
    with pytest.raises(UnreachableError):
        await plan(cluster.fleet)
    with pytest.raises(UnreachableError, match="Its servers on b are out of reach and may still run"):
        await down(cluster.fleet, node="a")
    assert cluster.nodes["a"].states() == {1: "stopped"}
    assert cluster.nodes["b"].states() == {1: "ready"}


async def test_after_a_missed_rollback_the_way_back_is_the_server_that_was_stopped(cluster):
    await up(cluster.fleet, "max-running-requests=7")
    await down(cluster.fleet)
    by_hand = cluster.local.start_by_hand()
    cluster.local.next_launches(Launch.HANGS, Fails())
    await start(cluster.fleet)
    cluster.local.kill_keepers()
    cluster.local.runs[3].fail()
    failed = (await up(cluster.fleet, roll_back_to="nothing")).launch.lead

    planned = await plan(cluster.fleet, roll_back_to="last_good")
    assert [fallback.run for fallback in planned.returning] == [by_hand.number]
    _, going_back = await plan_last_good(cluster.fleet, [failed], cluster.fleet.profiles.load("llm").profile)
    assert going_back.repeats_run == by_hand.number

    await up(cluster.fleet)
    await down(cluster.fleet)
    planned = await plan(cluster.fleet, roll_back_to="last_good")
    assert [fallback.run for fallback in planned.returning] == [5]


async def test_stopping_a_launch_says_that_its_way_back_ends_too(cluster):
    await up(cluster.fleet)
    cluster.local.next_launches(Launch.HANGS)
    await start(cluster.fleet)
    planned = await plan_stop(cluster.fleet, await servers_to_stop(cluster.fleet, Selection()))
    assert [problem.message for problem in planned.problems] == [f"This ends a restart, so {RUN_1} stays down too."]


@pytest.mark.parametrize("nodes", [["local"], ["local", "a"]])
async def test_a_server_whose_command_line_is_lost_is_no_way_back(cluster, nodes):
    run = cluster.local.start_by_hand()
    run.record = replace(run.record, argv=["sglang::router"])
    cluster.profile(nodes=nodes, flags={"tp-size": len(nodes)})
    planned = await plan(cluster.fleet)
    (refusal,) = planned.rollback.problems
    assert refusal.severity == "error" and "renamed its process to sglang::router" in refusal.message
    with pytest.raises(InputError, match="renamed its process"):
        await plan_restart(cluster.fleet, draft_for(cluster.fleet, planned.stops[0]))
