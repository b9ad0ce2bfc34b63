"""Starting and stopping real processes. The server is scripted, so that it can misbehave on demand."""

import json
import os
import signal
import subprocess
import sys

import pytest

from servedeck.backends.agent.processes import procs
from tests.support.after_ready import Pager
from tests.support.box import SCRIPTED, is_alive
from tests.support.waiting import wait_for


def test_a_server_outlives_the_command_and_a_stop_leaves_nothing(box):
    box.profile(flags={"faults": ["fork", "ignore-term"]})
    started = box.up()
    assert (started["state"], started["phase"], started["run"], started["port"]) == ("ready", "serving", 1, box.port)
    assert [(s["pid"], s["state"]) for s in box.servers()] == [(started["pid"], "ready")]
    assert list(box.processes().values()).count("sleep") == 2

    stopped = box.run("down", "--yes", "--drain=0.2", "--json")
    assert json.loads(stopped.stdout)["state"] == "stopped"
    assert "KILL to what is left (4)" in stopped.stderr and f"port {box.port} free" in stopped.stderr
    box.wait_until_empty()
    assert box.servers() == []


def test_nothing_starts_without_a_confirmed_plan(box):
    box.profile()
    assert "Add --yes" in box.run("up", "llm", status=2).stderr
    assert box.json("check", "llm")["starts"] == [{"node": "local", "port": box.port, "role": None}]
    assert box.json("runs")["runs"] == []


def test_a_typo_leaves_the_server_untouched_and_force_overrides(box):
    box.profile()
    pid = box.up()["pid"]
    refused = box.up("max-runing-requests=2", status=1)
    assert refused["cause"] == "bad_flag" and "Did you mean max-running-requests" in refused["problems"][0]["message"]
    assert is_alive(pid)
    assert box.up("max-runing-requests=2", options=["--force"], status=1)["cause"] == "bad_flag"
    assert not is_alive(pid)


def test_a_failed_restart_rolls_back_to_the_last_good_launch(box):
    box.profile()
    box.up("max-running-requests=7", "env.NCCL_DEBUG=WARN")
    failed = box.up("faults=crash", options=["--rollback"], status=1)
    assert (failed["cause"], failed["rolled_back"]["state"]) == ("oom_weights", "ready")
    assert box.json("diff", "1", "3")["differences"] == []


def test_a_server_that_dies_without_a_word_has_failed(box):
    box.profile(flags={"faults": "die-silently"})
    report = box.up(status=1)
    assert (report["state"], report["cause"]) == ("failed", "unknown")
    assert "exit status was 7" in report["error"]["summary"]


def test_a_dead_scheduler_is_a_failure_although_the_port_answers(box):
    box.profile(flags={"faults": "fork"})
    box.up()
    os.kill(next(pid for pid, title in box.processes().items() if "scheduler" in title), signal.SIGKILL)
    assert [server["state"] for server in box.servers()] == ["failed"]


def test_a_suspended_server_is_not_ready_and_a_mistyped_stop_says_what_runs(box):
    box.profile()
    pid = box.up()["pid"]
    os.kill(pid, signal.SIGSTOP)
    assert "suspended" in box.json("wait", "--timeout=0.5", status=1)["note"]
    os.kill(pid, signal.SIGCONT)
    assert "Did you mean llm" in box.run("down", "--profile=lllm", "--yes", status=2).stderr
    assert "Left running: llm on local" in box.run("down", f"--port={box.port + 150}", "--yes").stderr
    assert box.json("wait")["pid"] == pid


def test_the_ready_line_and_an_open_port_are_not_ready(box):
    box.profile(flags={"faults": "never-answer"})
    box.up(options=["--detach"])
    wait_for(lambda: "no real answer yet" in (box.servers()[0]["note"] or ""))
    assert box.json("wait", "--timeout=0.1", status=1)["state"] == "starting"


def test_the_orphans_of_a_parent_that_died_while_starting_are_listed_and_ended(box):
    box.profile(flags={"faults": "fork", "gate": str(box.root / "never")})
    box.up(options=["--detach"])
    wait_for(lambda: box.servers()[0]["phase"] == "weights")
    os.kill(box.servers()[0]["pid"], signal.SIGKILL)
    wait_for(lambda: box.servers()[0]["state"] == "failed")
    assert box.run("down", "--yes").stderr.count("leftover of llm") == 3
    box.wait_until_empty()


def test_a_child_that_left_the_session_of_a_server_that_crashed_at_once_is_ended(box):
    box.profile(command=["sh", "-c", "setsid sleep 600 & exit 1", "sh"])
    box.up(status=1)
    assert "sleep" in box.run("down", "--yes").stderr
    box.wait_until_empty()


def test_a_stranger_on_the_port_is_never_touched(box):
    stranger = box.spawn([sys.executable, "-m", "http.server", "-b", "127.0.0.1", box.port], stdout=subprocess.DEVNULL)
    wait_for(lambda: procs.port_holder(box.port))
    box.profile()
    assert f"pid {stranger.pid}" in box.json("check", "llm", status=1)["problems"][0]["message"]
    assert box.up(options=["--force", "--replace"], status=1)["cause"] == "port_in_use"
    box.run("down", f"--port={box.port}", "--yes", status=4)
    assert [server["state"] for server in box.servers()] == ["failed"]
    box.run("down", "--profile=llm", "--yes")
    assert box.servers() == []
    assert stranger.poll() is None


def test_a_reused_pid_is_never_signalled(box):
    box.profile()
    box.up()
    box.run("down", "--yes")
    box.wait_until_empty()
    bystander, status = box.spawn(["sleep", "600"]), box.record(1) / "status.json"
    old = json.loads(status.read_text())
    reused = {"pid": bystander.pid, "session": bystander.pid, "members": [[bystander.pid, old["start"]]], "ended": None}
    status.write_text(json.dumps({**old, **reused}))
    box.up()
    assert bystander.poll() is None


def test_up_replaces_its_own_deployment_on_any_port_and_another_only_when_told(box):
    box.profile("llm")
    box.profile("other")
    first = box.up(f"port={box.port + 150}")["pid"]
    second = box.up()["pid"]
    assert not is_alive(first)
    assert "--replace" in box.run("up", "other", "--yes", status=4).stderr and is_alive(second)
    box.up(name="other", options=["--replace"])
    assert [server["profile"] for server in box.servers()] == ["other"]


@pytest.mark.parametrize("output", ["> hand.log 2>&1", "2>&1 | tee hand.log > /dev/null"])
def test_a_server_started_by_hand_is_found_with_its_log_and_stopped_without_its_shell(box, output):
    shell = box.by_hand("--max-running-requests", 3, shell=f"sleep 600 & {{}} {output}; wait")
    (server,) = box.servers()
    assert (server["state"], server["port"], server["flags"]["max_running_requests"]) == ("ready", box.port, 3)
    assert "fired up" in box.run("logs").stdout
    box.run("down", "--yes")
    assert not is_alive(server["pid"]) and shell.poll() is None and "sleep" in box.processes().values()


def test_a_server_with_no_log_gives_its_flags_through_its_api(box):
    box.by_hand(shell="exec {} > /dev/null 2>&1")
    assert box.servers()[0]["flags"]["mem_fraction_static"] == 0.85


def test_the_plan_names_variables_that_the_new_server_would_lack(box):
    box.by_hand(env={"SGLANG_ENABLE_SPEC_V2": "1"})
    box.profile()
    assert any("would lack: SGLANG_ENABLE_SPEC_V2" in p["message"] for p in box.json("check", "llm")["problems"])


def test_the_server_lives_on_when_its_keeper_dies(box):
    box.profile()
    pid = box.up()["pid"]
    os.kill(json.loads((box.record(1) / "status.json").read_text())["keeper"][0], signal.SIGKILL)
    assert [(server["pid"], server["state"]) for server in box.servers()] == [(pid, "ready")]
    box.run("down", "--yes")
    box.wait_until_empty()


def test_a_stop_waits_for_the_gpu_memory_and_a_check_names_who_holds_a_gpu(box):
    box.env |= box.gpu_env()
    box.profile(flags={"device": "cuda", "tp-size": 2})
    pid = box.up()["pid"]
    box.gpu_state(f"* proc {pid} 60000", "* used 60000")
    assert box.servers()[0]["gpus"] == [0, 1]
    stop = box.start("down", "--yes")
    next(line for line in stop.stderr if "free" in line and str(box.port) in line)
    assert stop.poll() is None
    other = box.spawn(["sleep", "600"])
    box.gpu_state()
    assert "GPU memory back on 2 of 2" in stop.stderr.read()

    box.gpu_state(f"1 proc {other.pid} 50000", "1 used 50000")
    problem = box.json("check", "llm", status=1)["problems"][0]
    assert problem["cause"] == "gpu_occupied" and f"sleep (pid {other.pid}" in problem["message"]


class TestSupervised:
    """The supervisor is a script with supervisord's name. No Docker engine or systemd takes part."""

    SUPERVISOR = """#!/bin/sh
until [ -e quit ]; do
  if [ -e command ]; then mv command running; sh running >> journal 2>&1 & echo $! > pid; fi
  sleep 0.05
done
"""

    @pytest.fixture
    def control(self, box):
        box.write("supervisord", self.SUPERVISOR).chmod(0o755)
        box.write("journal", "")
        box.write("start", '#!/bin/sh\necho exec "$@" > new; mv new command').chmod(0o755)
        box.spawn([box.root / "supervisord"])
        return {
            "command": [str(box.root / "start"), *SCRIPTED],
            "cwd": str(box.root),
            "stop_command": ["sh", "-c", f"touch {box.root}/asked; kill $(cat {box.root}/pid)"],
            "log_command": ["tail", "-n0", "-f", str(box.root / "journal")],
        }

    def test_it_is_not_signalled_behind_its_supervisors_back(self, box, control):
        box.spawn([*control["command"], "--port", box.port]).wait()
        pid = wait_for(lambda: procs.port_holder(box.port))
        assert "Set stop_command" in box.run("down", "--yes", status=4).stderr
        box.profile()
        box.run("up", "llm", "--yes", "--force", "--replace", status=4)
        assert is_alive(pid)

        box.profile(**control)
        assert box.up(options=["--replace"])["state"] == "ready"
        assert not is_alive(pid) and (box.root / "asked").exists()

    async def test_a_stop_that_failed_stays_in_view(self, box, control, open_fleet):
        box.profile(**{**control, "stop_command": ["sh", "-c", "echo not allowed; exit 1"]})
        pid = box.up()["pid"]
        box.run("down", "--yes", status=1)
        (server,) = box.servers()
        assert (server["state"], server["pid"]) == ("ready", pid)
        assert server["note"] == "ops could not stop it. stop_command failed, and nothing was signalled: not allowed"
        assert "could not stop" in (await open_fleet().connect("local")).state.activity[-1].text

    def test_its_process_is_not_found_anew_while_its_keeper_is_recording_it(self, box, control):
        box.profile(**control)
        box.up()
        path = box.record(1) / "status.json"
        keeper = json.loads(path.read_text())["keeper"][0]
        os.kill(keeper, signal.SIGSTOP)
        wait_for(lambda: procs.process(keeper).state == "T")
        status = json.loads(path.read_text())
        with_the_start_commands_id = {**status, "pid": status["session"], "process_ids": [], "ready_at": None}
        path.write_text(json.dumps(with_the_start_commands_id))
        assert [server["run"] for server in box.servers()] == [1]
        os.kill(keeper, signal.SIGCONT)

    def test_a_watch_goes_on_with_the_server_that_it_starts_after_a_crash(self, box, control):
        pager = Pager(box)
        box.profile(on_alert=pager.command)
        start = [*control["command"], "--port", box.port]
        box.spawn(start).wait()
        pid = wait_for(lambda: procs.port_holder(box.port))
        box.run("wait")
        box.run("watch", "--profile=llm")
        os.kill(pid, signal.SIGKILL)
        pager.wait_for("failed")
        box.spawn(start).wait()
        pager.wait_for("recovered")
        assert [(event["kind"], event["run"]) for event in pager.events()] == [("failed", 1), ("recovered", 2)]
        assert not box.json("watch")["servers"][0]["changed"]

    def test_it_is_restarted_and_followed_through_its_commands(self, box, control):
        box.profile(**control)
        first, second = box.up(), box.up("max-running-requests=5")
        assert not is_alive(first["pid"]) and second["flags"]["max_running_requests"] == 5
        wait_for(lambda: "fired up" in box.run("logs").stdout)
        box.run("down", "--yes")
        assert not is_alive(second["pid"])
        wait_for(lambda: "tail" not in box.processes().values())
