"""Each pane shows one server, and a key acts on what is highlighted."""

import pytest

from servedeck.backends.operations.choosing import Selection
from tests.support.memory.node import PORT
from tests.support.memory.runs import Fails, Launch
from tests.support.restarting import down, start, up


@pytest.fixture
async def two_servers(cluster):
    """`llm` is run 1, and `other` run 2."""
    cluster.profile("other", flags={"port": PORT + 1, "model-path": "/models/other", "tp-size": 2})
    await up(cluster.fleet)
    await up(cluster.fleet, name="other")


@pytest.fixture
async def two_nodes(cluster):
    for name in "ab":
        cluster.profile(f"on-{name}", nodes=[name])
        await up(cluster.fleet, name=f"on-{name}")


def rows_of(operator):
    """The Servers table's rows, each as its words."""
    lines = operator.screen().splitlines()[4:]
    rows = [line.strip("│ ").split() for line in lines[: next(n for n, line in enumerate(lines) if "╰" in line)]]
    return [row for row in rows if row]


@pytest.mark.parametrize(("key", "verb"), [("X", "Stop"), ("R", "Restart")])
async def test_a_key_acts_on_the_highlighted_server(two_nodes, memory_console, key, verb):
    async with memory_console("a", "b") as operator:
        await operator.see("2 servers")
        await operator.press("1", "escape", "j", key)
        await operator.see(f"{verb} on-b on b?")


async def test_a_frame_between_a_move_and_its_message_does_not_take_the_move_back(two_nodes, memory_console):
    async with memory_console("a", "b") as operator:
        await operator.see("2 servers")
        operator.app.main.pane.keyboard_target.action_scroll_down()
        operator.app.update_now()
        await operator.settle()
        await operator.press("X")
        await operator.see("Stop on-")
        assert "Stop on-b on b?" in operator.words()


async def test_the_view_stays_where_it_was_moved_during_a_restart(two_nodes, cluster, memory_console, may_start):
    async with memory_console("a", "b") as operator:
        await operator.see("2 servers")
        await operator.press("enter", "R")
        await operator.confirm("Restart on-a on a?")
        await operator.see("restarting on-a on a")
        await operator.press("]")
        may_start.set()
        await operator.see("b on-b run 1 READY", "on-a READY", absent="is ready.")
        await operator.press("R")
        await operator.see("Restart on-b on b?")


async def test_a_run_of_another_server_is_staged_on_its_own_profile(two_servers, memory_console):
    async with memory_console(selection=Selection(profile="llm")) as operator:
        await operator.see("llm run 1 READY")
        await operator.press("4")
        await operator.see("Runs of llm on local", "1 run")
        await operator.press("a")
        await operator.see("Runs on local", f"other {PORT + 1} ready", f"llm {PORT} ready")
        await operator.press("u", "R")
        await operator.see("Restart other on local?", absent=f"local:{PORT} ")
        await operator.press("escape", "s", "2")
        await operator.see("Profile llm", absent="STAGED")


async def test_an_opened_profile_does_not_follow_the_view_to_another_server(two_servers, cluster, memory_console):
    cluster.profile("third", flags={"port": PORT + 2})
    async with memory_console(selection=Selection(port=PORT)) as operator:
        await operator.see("llm run 1 READY")
        await operator.press("o", *"third", "enter", "X")
        await operator.see("third NOT RUNNING", "third is not running. Press R to start it.")
        await operator.press("s", "s", "R")
        await operator.see("Restart other on local?")


async def test_another_servers_launch_is_told_in_the_header_and_not_under_mine(two_servers, cluster, memory_console):
    async with memory_console(selection=Selection(port=PORT)) as operator:
        await operator.see("llm run 1 READY")
        cluster.local.next_launches(Launch.HANGS)
        await start(cluster.fleet, name="other")
        await operator.app.session.node.until(lambda state: state.server("run-3"))
        await operator.press("1")
        cluster.local.runs[3].become_ready()
        await operator.see("llm run 1 READY", "other READY", absent="(run 3) is ready.")


async def test_the_header_stops_calling_another_server_ready_once_it_is_stopped(
    two_servers, cluster, memory_console, monkeypatch
):
    monkeypatch.setattr("servedeck.tui.alerts.NEWS_S", 3600)
    async with memory_console(selection=Selection(port=PORT)) as operator:
        await operator.see("llm run 1 READY")
        await up(cluster.fleet, name="other")
        await operator.see("other READY")
        await down(cluster.fleet, profile="other")
        await operator.see("llm run 1 READY", absent="other READY")


@pytest.mark.parametrize("width", [80, 40])
async def test_the_header_of_every_pane_names_a_failure_elsewhere(two_nodes, cluster, memory_console, width):
    async with memory_console("a", "b", size=(width, 23), selection=Selection(profile="on-a")) as operator:
        await operator.see("READY")
        cluster.nodes["b"].runs[1].fail()
        await operator.see("b FAILED")
        for key in "01234567":
            await operator.press(key)
            assert "b FAILED" in operator.screen().splitlines()[0]


async def test_the_table_has_trouble_first_and_is_sorted_and_filtered(two_servers, cluster, memory_console):
    cluster.profile("spare", flags={"port": PORT + 2})
    (cluster.config_dir / "profiles" / "broken.toml").write_text("engine = [")
    cluster.local.runs[2].serve(requests=2, tok_s=90)
    cluster.nodes["a"].start_by_hand().fail()
    async with memory_console("local", "a", "b", size=(160, 47)) as operator:
        await operator.see("3 servers · trouble first", "spare")
        await operator.app.session.fleet.connect("local")
        cluster.local.advance(2)
        await operator.see("90.0")
        assert [row[:2] for row in rows_of(operator)] == [
            ["a", "-"],
            ["local", "broken"],
            ["local", "llm"],
            ["local", "other"],
            ["b", "-"],
            ["local", "spare"],
        ]
        await operator.press("j", "X")
        await operator.see("broken.toml", absent="Stop ")
        await operator.press(*["escape"] * operator.in_dialog, *"SSSS")
        await operator.see("by tok/s")
        assert rows_of(operator)[0][1] == "other"
        await operator.press("/", *"ready llm", "enter")
        assert [row[1] for row in rows_of(operator)] == ["llm"]
        await operator.press("/", *"nothing", "enter", "X")
        await operator.see("No row is highlighted")


async def test_one_key_switches_to_a_profile_and_another_saves_it_anew(cluster, memory_console):
    cluster.profile("tuned", flags={"tp-size": 2})
    await up(cluster.fleet)
    async with memory_console() as operator:
        await operator.see("llm run 1 READY")
        await operator.press("0")
        await operator.see("tuned")
        await operator.press("j", "R")
        await operator.see(f"llm on local:{PORT} (run 1)")
        await operator.confirm("Replace llm on local with tuned?")
        await operator.see("tuned run 2 READY", "ops replaced llm with tuned")
        await operator.press("2", "a", *"env.A=1", "enter", "W", *"llm", "enter")
        await operator.see("exists")
        await operator.press("2", "enter")
        await operator.see("Wrote", "llm2 NOT RUNNING", "Profile llm2")
        await operator.press("s")
        await operator.see("tuned run 2 READY", "Profile tuned", absent="env.A")
    assert cluster.local.states() == {1: "stopped", 2: "ready"}
    store = cluster.fleet.profiles
    assert (store.load("llm2").profile.env, store.load("tuned").profile.env) == ({"A": "1"}, {})


async def test_it_reopens_on_the_server_that_it_last_showed_unless_one_is_named(two_servers, cluster, memory_console):
    async with memory_console() as operator:
        await operator.see("2 servers")
        await operator.press("j")
        await operator.see("other run 2 READY")
    async with memory_console() as operator:
        await operator.see("other run 2 READY", "Traffic")
    async with memory_console(selection=Selection(port=PORT)) as operator:
        await operator.see("llm run 1 READY", "Traffic")
    cluster.profile("spare", flags={"port": PORT + 2})
    async with memory_console(selection=Selection(profile="spare")) as operator:
        await operator.see("spare NOT RUNNING")
    async with memory_console(selection=Selection(port=9)) as operator:
        await operator.see("No server is on port 9.", absent="run 1")


async def test_the_view_stays_on_its_server_when_another_starts_or_it_fails(cluster, memory_console):
    mine = cluster.local.start_by_hand(port=PORT + 1)
    async with memory_console() as operator:
        await operator.see("run 1 READY")
        await operator.press("1")
        cluster.local.start_by_hand()
        mine.fail()
        await operator.see("run 1 FAILED")


async def test_edits_stay_with_their_profile_when_another_takes_its_port(cluster, memory_console):
    cluster.profile("tuned", flags={"tp-size": 2})
    await up(cluster.fleet)
    async with memory_console() as operator:
        await operator.see("llm run 1 READY")
        await operator.press("2", "a", *"env.MINE=1", "enter")
        await up(cluster.fleet, name="tuned")
        await operator.see("llm NOT RUNNING", "ops has replaced it with tuned", "env.MINE 1 - STAGED")
        await operator.press("s")
        await operator.see("tuned run 2 READY", "Profile tuned", absent="MINE")
        await operator.press("0", "j", "2")
        await operator.see("llm NOT RUNNING", "env.MINE 1 - STAGED")


async def test_a_profile_whose_server_was_stopped_is_highlighted_and_started(two_servers, cluster, memory_console):
    await down(cluster.fleet, profile="other")
    async with memory_console() as operator:
        await operator.see("llm run 1 READY")
        await operator.press("0")
        await operator.see("STOPPED")
        await operator.press("j", "R")
        await operator.confirm("Start other on local?")
        await operator.see("other run 3 READY")


async def test_a_key_on_a_frozen_table_goes_by_the_rows_that_are_shown(two_servers, cluster, memory_console):
    async with memory_console() as operator:
        await operator.see("2 servers", "llm run 1")
        await operator.freeze()
        await operator.let_fail(cluster.local.runs[2])
        await operator.press("j")
        await operator.see("other run 2 FAILED", absent="FROZEN")


async def test_in_the_whole_nodes_runs_no_key_acts_on_a_server_that_is_not_highlighted(two_servers, memory_console):
    async with memory_console(selection=Selection(profile="llm")) as operator:
        await operator.see("llm run 1 READY")
        await operator.press("4", "a")
        await operator.see("2 runs")
        await operator.press("X")
        await operator.see("Run 2 is not a run of llm on local.")
        await operator.press("j", "X")
        await operator.see("Stop llm on local?")


async def test_at_40_by_10_every_table_has_its_rows(two_servers, memory_console):
    async with memory_console(size=(40, 10), selection=Selection(profile="llm")) as operator:
        for key, row in (("0", "local other READY"), ("2", "port 30000"), ("4", "1 ready"), ("1", "Decode 0 tok/s")):
            await operator.press(key)
            await operator.see(row)


async def test_after_a_failed_switch_keys_act_on_the_server_that_is_back(cluster, memory_console):
    cluster.profile("tuned", flags={"tp-size": 2})
    await up(cluster.fleet)
    cluster.local.next_launches(Fails())
    async with memory_console(selection=Selection(profile="tuned")) as operator:
        await operator.see("tuned NOT RUNNING")
        await operator.press("2", "a", *"env.MINE=1", "enter", "R")
        await operator.confirm("Replace llm on local with tuned?")
        await operator.see("llm run 3 READY", "Run 2, of tuned, failed")
        await operator.press("R")
        await operator.see("Restart llm on local?", absent="MINE")
        await operator.press("escape", "enter")
        await operator.see("tuned NOT RUNNING", "R starts tuned with", "Its last launch, run 2, failed")
        await operator.press("R")
        await operator.see("Replace llm on local with tuned?", "env.MINE unset → 1")


async def test_no_key_acts_from_the_log_of_another_servers_run(two_servers, memory_console):
    async with memory_console(selection=Selection(profile="llm")) as operator:
        await operator.see("llm run 1 READY")
        await operator.press("4", "a")
        await operator.see("2 runs")
        await operator.press("enter", "l")
        await operator.see("Log of run 2, of other")
        await operator.press("X")
        await operator.see("This log does not belong to llm on local.")
        await operator.press("escape", "X")
        await operator.see("Stop llm on local?")


async def test_a_diff_names_both_profiles_and_shows_where_long_values_differ(cluster, memory_console):
    for offset, name in enumerate(("llm", "other")):
        cluster.profile(name, flags={"port": PORT + offset, "model-path": f"org/{'a-long-name-' * 6}of-{name}"})
        await up(cluster.fleet, name=name)
    async with memory_console(size=(80, 23), selection=Selection(profile="llm")) as operator:
        await operator.see("llm run 1 READY")
        await operator.press("D", "enter")
        await operator.see("local/2 other local/1 llm", "name-of-other", "name-of-llm")


async def test_going_back_from_a_switch_with_no_rollback_brings_back_what_it_stopped(cluster, memory_console):
    cluster.profile("tuned")
    await up(cluster.fleet, name="tuned")
    await up(cluster.fleet)
    cluster.local.next_launches(Fails())
    async with memory_console(selection=Selection(profile="tuned")) as operator:
        await operator.see("tuned NOT RUNNING")
        await operator.press("2", "a", *"env.MINE=1", "enter", "R")
        await operator.confirm("do not roll back", "r")
        await operator.confirm("rolling back is turned off")
        await operator.see("tuned run 3 FAILED", "1 staged edit")
        await operator.press("G")
        await operator.confirm("Start llm on local as it was in run 2?")
        await operator.see("llm run 4 READY")
        await operator.press("0")
        await operator.see("tuned small 30000 not running")
        await operator.press("j", "2")
        await operator.see("Profile tuned", "env.MINE 1 - STAGED")


async def test_a_profile_opens_on_the_found_server_that_it_was_imported_from(cluster, memory_console):
    cluster.local.start_by_hand()
    cluster.local.start_by_hand(port=PORT + 1)
    async with memory_console(selection=Selection(profile="llm")) as operator:
        await operator.see(f"SGLang:{PORT} run 1 READY", absent="NOT RUNNING")
        await operator.press("2")
        await operator.see("Profile llm")
        await operator.press("R")
        await operator.see("Restart llm on local?", f"local:{PORT} (run 1)", "by hand", absent=f"local:{PORT + 1}")
