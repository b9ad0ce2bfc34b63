"""Two operators on one node, each with a console."""

import pytest

from servedeck.backends.operations.holds import hold_server
from servedeck.backends.protocol.sharing import Presence
from tests.support.memory.node import PORT
from tests.support.memory.runs import Fails
from tests.support.restarting import plan, up
from tests.support.waiting import until


def announced(cluster):
    return [(one.user, one.profile, *one.staged) for one in cluster.fleet.node("local").state.presences]


async def test_staged_edits_are_announced_and_withdrawn(cluster, memory_console):
    await up(cluster.fleet)
    async with memory_console(user="ana") as operator:
        await operator.see("READY")
        await operator.press("2", "a", *"env.A=1", "enter")
        await until(lambda: announced(cluster) == [("ana", "llm", "env.A")])
        await operator.press("U")
        await until(lambda: not announced(cluster))


async def test_another_operators_edits_measurement_and_hold_are_shown(cluster, memory_console):
    await up(cluster.fleet)
    node = cluster.fleet.node("local")
    async with memory_console(user="ana", size=(80, 23)) as operator:
        await operator.see("READY")
        node.announce((Presence(port=PORT, staged=("tp-size",)),))
        await operator.see("ops has staged 1 edit: tp-size.")
        with node.measuring("a benchmark", PORT):
            await operator.press("3")
            await operator.see("ops is running a benchmark")
        await hold_server(cluster.fleet, node.state.servers[0], "demo at noon", 3600)
        await operator.see("HELD by ops")
        await operator.press("X")
        await operator.see("REFUSED", "demo at noon", absent="y stop")
        await operator.press("y", "F", "escape", "H")
        await operator.confirm("Release ops's hold?")
        await operator.see("Released", absent="HELD")
    assert cluster.local.states() == {1: "ready"}


async def test_a_hold_is_taken_with_a_reason_and_a_time(cluster, memory_console):
    await up(cluster.fleet)
    async with memory_console(user="ana") as operator:
        await operator.see("READY")
        await operator.press("H", *"eval run", "enter", *"soon", "enter")
        await operator.see("Write a duration")
        await operator.press(*["backspace"] * 4, *"90m", "enter")
        await operator.see("HELD by ana", "(1h 30m left): eval run")


async def test_saving_names_another_operators_file_and_asks(cluster, memory_console, tmp_path):
    await up(cluster.fleet)
    theirs = cluster.fleet.profiles.path_of("llm")
    before = theirs.read_text()
    cluster.config_dir = tmp_path / "ana"
    async with memory_console(user="ana", size=(250, 40)) as operator:
        await operator.see("READY")
        await operator.press("2", "a", *"env.A=1", "enter", "w")
        await operator.see("llm.toml", "not in your own profile folder")
        await operator.confirm("Change that file?", "W")
        await operator.press("enter")
        await operator.see("Wrote")
    assert theirs.read_text() == before
    assert 'A = "1"' in (tmp_path / "ana" / "profiles" / "llm-2.toml").read_text()


async def test_the_edits_that_a_server_runs_with_are_nobodys_staged_ones(cluster, memory_console):
    await up(cluster.fleet, "tp-size=2", "env.THEIRS=1")
    async with memory_console(user="ana") as operator:
        await operator.press("2")
        await operator.see("2 edits running, not saved", "env.THEIRS")
        await operator.press("a", *"env.MINE=1", "enter")
        await operator.see("1 staged edit")
        await until(lambda: announced(cluster) == [("ana", "llm", "env.MINE")])
        await operator.press("U", "U")
        await operator.see("without the 2 edits that it runs with")


async def test_a_profile_that_is_edited_outside_is_read_again_unless_edits_are_staged(cluster, memory_console):
    await up(cluster.fleet)
    async with memory_console() as operator:
        await operator.press("2")
        await operator.see("model-path")
        cluster.profile(flags={"tp-size": 2})
        await operator.see("tp-size 2 - not running yet", absent="staged edit")
        await operator.press("a", *"env.A=1", "enter")
        cluster.profile(flags={"tp-size": 4})
        await operator.see("file changed on disk", "tp-size 2")


async def test_a_plan_says_that_it_undoes_another_operators_change(cluster, memory_console):
    await up(cluster.fleet, "tp-size=2")
    async with memory_console(user="ana") as operator:
        await operator.see("READY")
        await operator.press("U", "R")
        await operator.see("This undoes what ops changed in run 1", "tp-size unset → 2")


def saved_flags(cluster):
    return cluster.fleet.profiles.load("llm").profile.flags


async def test_staged_edits_move_onto_another_operators_restart(cluster, memory_console):
    await up(cluster.fleet, "tp-size=2")
    async with memory_console(user="bob") as operator:
        await operator.see("READY")
        await operator.press("2", "a", *"max-running-requests=8", "enter")
        await up(cluster.fleet, "tp-size=4")
        await operator.see("run 2 READY", "tp-size 4 4 running, unsaved", "1 staged edit")
        await operator.press("R")
        await operator.see("max-running-requests unset → 8", absent="tp-size 4 →")
        await operator.press("escape", "w")
        await operator.confirm("ops launched it with edits that its file lacks: tp-size unset → 4.")
        await operator.see("Wrote")
    assert (saved_flags(cluster)["tp-size"], saved_flags(cluster)["max-running-requests"]) == (4, 8)


async def test_saving_never_puts_an_inherited_value_over_a_newly_saved_one(cluster, memory_console):
    await up(cluster.fleet, "tp-size=2")
    async with memory_console(user="bob") as operator:
        await operator.see("READY")
        await operator.press("2", "a", *"max-running-requests=8", "enter")
        cluster.profile(flags={"tp-size": 4})
        await operator.press("w")
        await operator.confirm("llm changed")
        await operator.see("Wrote")
    assert (saved_flags(cluster)["tp-size"], saved_flags(cluster)["max-running-requests"]) == (4, 8)


async def test_an_edit_back_to_the_running_value_counts_once_another_is_saved(cluster, memory_console):
    cluster.profile(flags={"tp-size": 2})
    await up(cluster.fleet)
    async with memory_console(user="bob") as operator:
        await operator.see("READY")
        await operator.press("2", "a", *"tp-size=1", "enter", "w")
        await operator.see("Wrote")
        await operator.press("a", *"tp-size=2", "enter")
        await until(lambda: announced(cluster) == [("bob", "llm", "tp-size")])
        await up(cluster.fleet)
        await operator.see("run 2 READY", "tp-size 2 1 STAGED")


async def test_a_hold_is_taken_although_the_server_is_restarted_while_it_is_typed(cluster, memory_console):
    await up(cluster.fleet)
    async with memory_console(user="ana") as operator:
        await operator.see("READY")
        await operator.press("H", *"eval run", "enter")
        await up(cluster.fleet)
        await until(lambda: operator.app.session.server.run == 2)
        await operator.press("enter")
        await operator.see("run 2 READY", "HELD by ana")


async def test_after_a_rollback_only_ones_own_edits_are_staged(cluster, memory_console):
    await up(cluster.fleet, "tp-size=2")
    cluster.local.next_launches(Fails())
    async with memory_console(user="bob") as operator:
        await operator.see("READY")
        await operator.press("2", "a", *"env.A=1", "enter", "a", *"env.B=1", "enter", "R")
        await operator.confirm("Restart llm")
        await operator.see("run 3 READY")
        await operator.press("2")
        await operator.see("2 staged edits")
        await operator.press("U")
        await until(lambda: announced(cluster) == [("bob", "llm", "env.A")])
        await up(cluster.fleet, "tp-size=4")
        await operator.see("run 4 READY", "tp-size 4 4 running, unsaved", "env.A 1 - STAGED", "1 staged edit")


async def test_a_watcher_does_not_gain_the_edits_of_a_server_that_is_replaced(cluster, memory_console):
    cluster.profile("tuned")
    await up(cluster.fleet, "tp-size=2")
    async with memory_console(user="bob") as operator:
        await operator.press("2")
        await operator.see("1 edit running, not saved")
        await up(cluster.fleet, name="tuned")
        await operator.see("llm NOT RUNNING", "1 edit not saved", absent="staged edit")
        await operator.press("a", *"env.A=1", "enter")
        await until(lambda: announced(cluster) == [("bob", "llm", "env.A")])
        assert not any("bob" in problem.message for problem in (await plan(cluster.fleet, name="tuned")).problems)


async def test_saving_does_not_take_up_the_edits_of_another_operators_failed_launch(cluster, memory_console):
    cluster.profile(flags={"tp-size": 1})
    await up(cluster.fleet)
    async with memory_console(user="bob") as operator:
        await operator.see("READY")
        await operator.press("2", "a", *"env.MINE=1", "enter")
        cluster.local.next_launches(Fails())
        await up(cluster.fleet, "tp-size=2", roll_back_to="nothing")
        await operator.see("run 2 FAILED")
        await operator.press("w")
        await operator.see("Wrote")
        await operator.press("R")
        await operator.see("tp-size 2 → 1", "env.MINE unset → 1")


@pytest.mark.parametrize("user", ["ops", "bob"])
async def test_a_plan_and_a_save_name_the_edits_that_they_keep_from_a_failed_launch(cluster, memory_console, user):
    cluster.local.next_launches(Fails())
    await up(cluster.fleet, "tp-size=2")
    async with memory_console(user=user) as operator:
        await operator.see("run 1 FAILED")
        await operator.press("2")
        await operator.see("tp-size 2 2 launched, unsaved")
        await operator.press("R")
        await operator.see("This keeps the edits of ops's launch, which failed: tp-size unset → 2.")
        await operator.press("escape", "w")
        await operator.see("tp-size unset → 2. That launch failed.")


async def test_a_fix_for_another_operators_failure_keeps_what_is_staged_and_is_undone_at_once(cluster, memory_console):
    await up(cluster.fleet)
    async with memory_console(user="bob") as operator:
        await operator.see("READY")
        await operator.press("2", "a", *"env.MINE=1", "enter", "1")
        cluster.local.next_launches(Fails())
        await up(cluster.fleet, "env.THEIRS=1")
        await operator.see("run 3 READY", "Run 2 failed")
        await operator.press("enter")
        await operator.see("and 2 more edits, 1 from ops's launch.")
        await operator.press("R")
        await operator.see("env.THEIRS unset → 1", "env.MINE unset → 1")
        await operator.press("escape", "U", "2")
        await operator.see("env.MINE 1 - STAGED", "1 staged edit", absent="THEIRS")


async def test_a_console_that_opens_after_a_rollback_shows_the_traffic(cluster, memory_console):
    await up(cluster.fleet)
    cluster.local.next_launches(Fails())
    await up(cluster.fleet, "env.THEIRS=1")
    cluster.local.advance(60)
    async with memory_console(user="bob") as operator:
        await operator.see("in place of run 2")
        session = operator.app.session
        await session.read_archive(session.archive, session.server)
        assert session.rolled_back is None


async def test_running_edits_are_no_longer_unsaved_once_another_operator_saves_them(cluster, memory_console):
    await up(cluster.fleet, "tp-size=2")
    async with memory_console(user="bob") as operator:
        await operator.see("Traffic", "1 edit running, not saved")
        cluster.profile(flags={"tp-size": 2})
        await operator.see("Traffic", absent="not saved")


async def test_saving_names_what_it_removes_from_the_file(cluster, memory_console):
    cluster.profile(flags={"tp-size": 2})
    await up(cluster.fleet, "tp-size=", "env.A=1")
    async with memory_console() as operator:
        await operator.see("2 edits running, not saved")
        await operator.press("w")
        await operator.see("Wrote tp-size 2 → unset and 1 more edit to")


async def test_a_rollback_does_not_make_the_edits_that_it_brings_back_ones_own(cluster, memory_console):
    await up(cluster.fleet, "tp-size=2")
    cluster.local.next_launches(Fails())
    await up(cluster.open_fleet(user="bob"), "env.A=1")
    async with memory_console(user="bob") as operator:
        await operator.see("run 3 READY", "1 edit running, not saved")
        await operator.press("w")
        await operator.see("A rollback brought it back with edits that its file lacks: tp-size unset → 2.")


async def test_one_undo_takes_back_a_fix_for_another_operators_failed_switch(cluster, memory_console):
    cluster.profile("tuned")
    await up(cluster.fleet)
    cluster.local.next_launches(Fails())
    async with memory_console(user="bob") as operator:
        await operator.see("llm run 1 READY")
        await up(cluster.fleet, "env.THEIRS=1", name="tuned")
        await operator.see("llm run 3 READY", "Run 2, of tuned, failed")
        await operator.press("enter")
        await operator.see("R starts tuned with", "1 from ops's launch")
        await operator.press("U", "2")
        await operator.see("Profile tuned", "model-path", absent="THEIRS")
