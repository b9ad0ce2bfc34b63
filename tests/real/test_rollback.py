"""A restart or a comparison that goes wrong leaves a working server behind."""

import json
import os
import resource
import signal

import pytest

from servedeck.backends.agent.processes import procs
from tests.support.box import SCRIPTED, free_port, is_alive
from tests.support.waiting import wait_for

SMALL = ["--requests=1", "--max-tokens=16", "--yes"]


def running(box, node="local"):
    (server,) = [server for server in box.servers(node) if server["state"] == "ready"]
    return server


def test_a_failed_restart_brings_the_working_server_back_and_ends_with_the_cause(box):
    box.profile()
    box.up("max-running-requests=7")
    told = box.run("up", "llm", "--set=faults=crash", "--yes", status=1).stderr
    assert f"if it fails: rolls back to llm on local:{box.port} (run 1)" in told
    assert "Run 2 failed: Out of GPU memory while loading the weights" in told.splitlines()[-2]
    assert "(run 3) is ready" in told.splitlines()[-1]
    assert [(s["run"], s["flags"]["max_running_requests"]) for s in box.servers()] == [(3, 7)]
    assert box.json("diff", "1", "3")["differences"] == []


def test_no_rollback_leaves_the_failure_and_names_the_way_back(box):
    box.profile()
    box.up()
    told = box.run("up", "llm", "--set=faults=crash", "--yes", "--no-rollback", status=1).stderr
    assert "rolling back is turned off" in told and "The last good launch is run 1" in told
    assert [server["state"] for server in box.servers()] == ["failed"]


def test_only_an_explicit_rollback_starts_what_this_restart_did_not_stop(box):
    box.profile()
    box.up()
    box.run("down", "--yes")
    assert box.up("faults=crash", status=1)["rolled_back"] is None
    assert box.up("faults=crash", options=["--rollback"], status=1)["rolled_back"]["state"] == "ready"


def test_a_detached_restart_is_rolled_back_by_its_node(box):
    gate = box.root / "gate"
    box.profile()
    box.up("max-running-requests=7")
    told = box.run("up", "llm", f"--set=gate={gate}", "--set=faults=crash", "--detach", "--yes").stderr
    assert "rolls back to llm" in told
    gate.touch()
    wait_for(lambda: (box.record(3) / "process.json").exists())  # with no console or command open
    assert box.json("wait")["flags"]["max_running_requests"] == 7


def test_a_detached_restart_of_several_nodes_says_that_it_cannot_roll_back(box):
    box.two_node_profile()
    box.up()
    assert "cannot go with --detach" in box.run("up", "llm", "--detach", "--rollback", "--yes", status=2).stderr
    assert "with --detach, several nodes cannot roll back" in box.run("up", "llm", "--detach", "--yes").stderr


def test_a_server_started_by_hand_comes_back_with_its_own_words_and_variables(box):
    mine = {"PLUGIN_SERIAL": "not-for-any-screen", "NCCL_DEBUG": "WARN"}
    old = box.by_hand("--api-key", "a-long-enough-key", "--owned-by", "one", "--owned-by", "two", env=mine)
    argv = procs.argv(old.pid)
    box.profile(flags={"faults": "crash", "api-key": "another-long-key"})
    shell = {"CUDA_VISIBLE_DEVICES": "3"}
    back = box.json("up", "llm", "--replace", "--yes", env=shell, status=1)["rolled_back"]
    env = procs.environ(back["pid"])
    assert (back["state"], procs.argv(back["pid"])) == ("ready", argv)
    assert mine.items() <= env.items() and "CUDA_VISIBLE_DEVICES" not in env


def test_a_rollback_uses_the_key_that_the_server_had(box):
    key = box.write("key", "the-first-key")
    box.profile(flags={"api-key": {"file": str(key)}})
    box.up()
    key.write_text("the-second-key")
    assert "the-first-key" in procs.argv(box.up("faults=crash", status=1)["rolled_back"]["pid"])


def test_a_server_whose_wrapper_was_edited_comes_back_as_it_ran(box):
    def write_wrapper(flags):
        script = f'#!/bin/sh\nexport PLUGIN_SERIAL=from-the-wrapper\nexec {" ".join(SCRIPTED)} {flags} "$@"\n'
        box.write("serve", script).chmod(0o755)

    write_wrapper("--api-key a-key-in-the-wrapper")
    box.profile(command=[str(box.root / "serve")])
    argv = procs.argv(box.up()["pid"])
    write_wrapper("--faults crash")
    for _ in range(2):
        back = box.up(status=1)["rolled_back"]
        assert (back["state"], procs.argv(back["pid"])) == ("ready", argv)
        assert procs.environ(back["pid"])["PLUGIN_SERIAL"] == "from-the-wrapper"
    assert "from-the-wrapper" not in box.stored_text()
    assert "a-key-in-the-wrapper" not in box.run("logs").stdout + box.run("runs", "--json").stdout


def test_a_server_started_by_hand_comes_back_with_its_cpus_priority_and_limits(box):
    cpu = max(os.sched_getaffinity(0))
    old = box.by_hand(shell=f"ulimit -n 900; exec nice -n 5 taskset -c {cpu} {{}} > hand.log 2>&1")
    priority = os.getpriority(os.PRIO_PROCESS, old.pid)
    box.profile(flags={"faults": "crash"})
    pid = box.up(options=["--replace"], status=1)["rolled_back"]["pid"]
    assert (os.sched_getaffinity(pid), os.getpriority(os.PRIO_PROCESS, pid)) == ({cpu}, priority)
    assert resource.prlimit(pid, resource.RLIMIT_NOFILE) == (900, 900)


def test_a_rollback_that_fails_too_says_so(box):
    config = box.write("model/config.json", '{"hidden_size": 576}')
    box.write("serve", f'#!/bin/sh\ntest -f {config} || exit 1\nexec {" ".join(SCRIPTED)} "$@"\n').chmod(0o755)
    box.profile(command=[str(box.root / "serve")])
    box.up()
    config.unlink()
    assert "The rollback did not work either" in box.run("up", "llm", "--yes", status=1).stderr


@pytest.mark.outside_ci
def test_a_terminated_restart_says_whether_it_is_still_rolled_back(box):
    def terminate_a_restart():
        box.up()
        restart = box.start("up", "llm", f"--set=gate={box.root}/never", "--yes")
        next(line for line in restart.stderr if ": weights" in line)
        restart.terminate()
        told = restart.stderr.read()
        assert restart.wait() == 130
        return told

    box.profile()
    assert "the node rolls it back if it fails" in terminate_a_restart()
    box.run("down", "--yes")
    box.two_node_profile()
    assert "nothing rolls it back now" in terminate_a_restart()


def test_a_launch_that_is_ended_from_outside_before_it_is_ready_has_failed(box):
    box.profile()
    box.up()
    restart = box.start("up", "llm", f"--set=gate={box.root}/never", "--yes", "--json")
    next(line for line in restart.stderr if ": weights" in line)
    os.kill(box.servers()[0]["pid"], signal.SIGTERM)
    report = json.loads(restart.communicate()[0])
    assert (report["state"], report["rolled_back"]["state"]) == ("failed", "ready")


def test_a_closed_terminal_does_not_cost_the_rollback(box):
    gate = box.root / "gate"
    box.profile()
    box.up()
    restart = box.start("up", "llm", f"--set=gate={gate}", "--set=faults=crash", "--yes")
    next(line for line in restart.stderr if ": weights" in line)
    restart.stderr.close()
    restart.stdout.close()
    restart.send_signal(signal.SIGHUP)
    gate.touch()
    restart.wait()
    assert running(box)["run"] == 3


def test_every_node_of_a_deployment_comes_back(box):
    box.two_node_profile()
    box.up("max-running-requests=7")
    members = box.up("faults=crash", status=1)["rolled_back"]["members"]
    assert [(m["node"], m["state"], m["flags"]["max_running_requests"]) for m in members] == [
        ("a", "ready", 7),
        ("b", "ready", 7),
    ]


def test_in_the_console_the_cause_stays_while_the_server_comes_back(box, tmux):
    gate = box.write("gate", "")
    box.profile(flags={"gate": str(gate)})
    box.up()
    gate.unlink()
    tmux.open()
    tmux.see("run 1  READY")
    tmux.type("2agate=\rafaults=crash\rR")
    tmux.see("rolls back to llm")
    tmux.confirm("Restart llm")
    tmux.see(r"(?s)run 3  STARTING.*weights do not fit.*Run 2 failed.*Fixes")
    tmux.press("R")
    tmux.see(r"(?s)Restart llm.*\(run 3\): starting.*r do not roll back")
    tmux.press("r")
    tmux.see("turned off")
    tmux.press("r")
    tmux.see("r do not roll back")
    tmux.press("Escape")
    gate.touch()
    tmux.see(r"(?s)run 3  READY.*weights do not fit.*is back.*2 staged edits")
    tmux.press("Escape")
    wait_for(lambda: "Fixes" not in tmux.screen(), explain=tmux.screen)


@pytest.mark.outside_ci
def test_an_edit_that_is_staged_during_a_launch_outlasts_its_rollback(box, tmux):
    gate = box.root / "gate"
    box.profile()
    box.up()
    tmux.open()
    tmux.see("run 1  READY")
    tmux.type(f"2agate={gate}\rafaults=crash\rR")
    tmux.confirm("Restart llm")
    tmux.see("run 2  STARTING")
    tmux.see_no("▸ restarting")
    tmux.type("2afaults=\r1")
    tmux.see("1 staged edit")
    gate.touch()
    tmux.see("run 3  READY")
    tmux.press("R")
    tmux.see(r"(?s)Restart llm.*change +gate")
    assert "crash" not in tmux.screen().partition("Restart llm")[2].partition("esc cancel")[0]


@pytest.mark.outside_ci
def test_a_comparison_of_two_running_servers_says_which_stays_stopped(box):
    box.profile("one")
    box.profile("two", {"port": free_port()})
    box.up(name="one"), box.up(name="two")
    result = box.json("ab", "one", "two", "--launches=1", *SMALL)
    assert f"one on local:{box.port} (run 1) stays stopped" in result["left_running"]


@pytest.mark.outside_ci
def test_a_second_ctrl_c_does_not_cost_a_comparison_its_rollback(box):
    may_exit = box.write("may-exit", "")
    box.profile(flags={"exit-gate": str(may_exit)})
    box.up("max-running-requests=7")
    comparison = box.start("ab", "llm", "--b=tok-s=4", *SMALL)
    next(line for line in comparison.stderr if "(B): measuring" in line)
    may_exit.unlink()
    comparison.send_signal(signal.SIGINT)
    next(line for line in comparison.stderr if "rolling back: local: TERM" in line)
    comparison.send_signal(signal.SIGINT)
    may_exit.touch()
    told = comparison.stderr.read()
    assert comparison.wait() == 130 and "Rolled back" in told and "Traceback" not in told, told
    assert box.json("wait")["flags"]["max_running_requests"] == 7


def test_a_comparison_says_what_it_drops_and_which_side_it_leaves(box):
    box.profile(flags={"tok-s": 20})
    box.up("max-running-requests=7")
    result = box.run("ab", "llm", "--b=tok-s=30", "--launches=1", *SMALL)
    assert "undoes the running server's differences from A: max-running-requests 7 → unset" in result.stderr
    assert f"B is left running: llm on local:{box.port} (run 3) is ready" in result.stdout


def test_a_comparison_that_ends_badly_brings_back_what_ran_before_it(box):
    box.profile()
    box.up("max-running-requests=7")
    result = box.json("ab", "llm", "--b=faults=crash", *SMALL, status=1)
    assert running(box)["flags"]["max_running_requests"] == 7
    assert "Rolled back to what ran before the comparison" in result["left_running"]


@pytest.mark.parametrize(
    ("moment", "number"),
    [("(B): local: TERM to", signal.SIGINT), ("(B): measuring", signal.SIGINT), ("(B): measuring", signal.SIGTERM)],
)
@pytest.mark.outside_ci
def test_an_interrupted_comparison_brings_back_what_ran_before_it(box, moment, number):
    box.profile()
    box.up("max-running-requests=7")
    comparison = box.start("ab", "llm", "--b=tok-s=4", *SMALL)
    next(line for line in comparison.stderr if moment in line)
    comparison.send_signal(number)
    told = comparison.stderr.read()
    assert comparison.wait() == 130 and "Rolled back to what ran before the comparison" in told, told
    assert running(box)["flags"]["max_running_requests"] == 7


@pytest.mark.outside_ci
def test_a_comparison_that_loses_its_agent_rolls_back_and_exits_3(box):
    box.profile()
    box.up("max-running-requests=7")
    comparison = box.start("ab", "llm", "--b=tok-s=4", *SMALL)
    next(line for line in comparison.stderr if "(B): measuring" in line)
    (agent,) = procs.descendants([comparison.pid], procs.table()) - {comparison.pid}
    os.kill(agent, signal.SIGKILL)
    told = comparison.stderr.read()
    assert comparison.wait() == 3, told
    assert running(box)["flags"]["max_running_requests"] == 7


def test_a_comparison_with_no_rollback_leaves_the_failure(box):
    box.profile()
    pid = box.up()["pid"]
    result = box.json("ab", "llm", "--b=faults=crash", "--no-rollback", *SMALL, status=1)
    assert result["left_running"] == "Neither side is running." and not is_alive(pid)
