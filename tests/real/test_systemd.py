"""Servers as services of a scripted systemd. The real `systemd-analyze` reads what is written for them."""

import os
import shlex
import signal
import sys

import pytest

from servedeck.backends.agent.processes import procs
from tests.support import owners
from tests.support.box import SCRIPTED, is_alive
from tests.support.owners import KEY
from tests.support.waiting import wait_for


def started(box, systemd, *flags, scope="user", **options):
    path = owners.write_unit(box, systemd, *flags, scope=scope, **options)
    systemd.systemctl(f"--{scope}", "start", "llm.service")
    return path


def test_changes_go_into_a_drop_in_and_a_rollback_takes_that_away(box, systemd):
    unit = started(box, systemd, "--api-key", KEY)
    text = unit.read_text()
    drop_ins = unit.with_name("llm.service.d")
    box.run("wait")
    assert box.json("profile", "import", "llm", "--from=local")["env"] == {}
    assert box.up("faults=crash", status=1)["rolled_back"]["state"] == "ready"
    assert not drop_ins.exists()

    edits = ['--set=owned-by=100% "mine"', "--set=env.HF_TOKEN=another-secret"]
    shown = {file["path"]: file["text"] for file in box.json("check", "llm", *edits)["writes"]}
    box.run("up", "llm", *edits, "--yes")
    systemd.verify("llm.service")
    drop_in, variables = drop_ins / "zz-servedeck.conf", drop_ins / "zz-servedeck.env"
    assert shown[str(drop_in)] == drop_in.read_text() and KEY not in drop_in.read_text()
    assert shown[str(variables)] == variables.read_text().replace(KEY, "<secret>").replace("another-secret", "<secret>")
    assert variables.stat().st_mode & 0o077 == 0 and unit.read_text() == text


def test_a_variable_that_the_unit_sets_cannot_be_unset_by_an_edit(box, systemd):
    owners.write_unit(box, systemd)
    box.profile(launcher={"kind": "systemd", "unit": "llm", "scope": "user"}, env={owners.VARIABLE: "INFO"})
    output = box.run("check", "llm", f"--set=env.{owners.VARIABLE}=", status=1).stdout
    assert "cannot be unset here, since the user unit llm.service sets it" in output


def test_a_unit_that_the_node_lacks_is_written_and_its_kill_for_memory_is_named(box, systemd):
    launcher = {"kind": "systemd", "unit": "new.service", "scope": "user"}
    box.profile(launcher=launcher, env={"PYTHONPATH": str(box.root / "site")}, gpus=[1])
    pid = box.up()["pid"]
    systemd.verify("new.service")
    assert procs.environ(pid)["CUDA_VISIBLE_DEVICES"] == "1"
    systemd.next_death_is_oom("new.service")
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: box.servers()[0]["cause"] == "host_oom_killed", explain=box.servers)
    assert "systemd reports an out-of-memory kill" in box.servers()[0]["error"]["summary"]


def test_a_crash_loop_that_is_found_between_two_tries_is_shown_and_can_be_ended(box, systemd):
    started(box, systemd, "--faults", "crash", settings="Restart=always\nRestartSec=3")
    wait_for(lambda: systemd.show("llm.service")["NRestarts"] == "2")
    (server,) = wait_for(box.servers)
    assert (server["state"], server["cause"], server["port"]) == ("failed", "oom_weights", box.port)
    assert server["note"].startswith("crash loop: systemd has started it again")
    restarts = server["launcher"]["restarts"]
    wait_for(lambda: box.servers()[0]["launcher"]["restarts"] > restarts)
    assert [server["run"] for server in box.servers()] == [1]
    box.run("status", "--check", status=1)

    box.run("profile", "import", "llm", "--from=local")
    assert box.up("faults=")["state"] == "ready"
    assert [server["run"] for server in box.servers()] == [2]


def test_what_was_started_by_hand_below_a_unit_is_not_that_units(box, systemd):
    server = shlex.join(map(str, [*SCRIPTED, "--port", box.port]))
    typed = box.write("typed", f"{server} > {box.root}/hand.log 2>&1 &\nwait\nexec sleep 600\n")
    settings = f"Environment=PYTHONPATH={box.root}/site\nExecStart=/bin/sh -c 'exec /bin/sh < {typed}'"
    systemd.write_unit("desk.service", f"[Service]\n{settings}\n")
    systemd.systemctl("start", "desk.service")
    pid = owners.listening(box)
    assert box.servers()[0]["launcher"]["kind"] == "process"
    box.run("down", "--yes")
    assert not is_alive(pid) and systemd.show("desk.service")["ActiveState"] == "active"


@pytest.mark.outside_ci
def test_a_unit_that_runs_a_container_is_what_is_stopped(box, systemd, containers):
    image = containers.scripted
    run = [containers.root / "bin/podman", "run", "--rm", "--name", "llm", "-e", "SERVEDECK_SCOPE", *image.options]
    command = shlex.join(map(str, [*run, image.name, *image.command, "--port", box.port]))
    systemd.write_unit("llm.service", f"[Service]\nExecStart={command}\nRestart=always\n")
    systemd.systemctl("start", "llm.service")
    owners.listening(box)
    assert box.json("profile", "import", "llm", "--from=local")["launcher"]["kind"] == "systemd"
    restarted = box.up("env.NCCL_DEBUG=INFO", "max-running-requests=3")
    assert procs.environ(restarted["pid"])["NCCL_DEBUG"] == "INFO" and restarted["flags"]["max_running_requests"] == 3
    assert systemd.show("llm.service")["NRestarts"] == "0"


def test_a_stop_that_systemd_refuses_leaves_the_server_as_it_is(box, systemd):
    started(box, systemd, scope="system")
    pid = owners.listening(box)
    assert box.servers()[0]["launcher"] == {
        "kind": "systemd",
        "id": "llm.service",
        "name": "llm.service",
        "image": None,
        "restarts": 0,
    }
    assert "Interactive authentication required" in box.run("down", "--yes", status=1).stderr
    assert is_alive(pid)


def test_variables_reach_a_unit_that_the_profiles_own_command_starts(box, systemd):
    box.profile(
        command=["systemd-run", "--user", "--collect", "--unit", "llm", sys.executable, *SCRIPTED[1:]],
        stop_command=["systemctl", "--user", "stop", "llm"],
        env={"PYTHONPATH": str(box.root / "site")},
        gpus=[1],
    )
    assert procs.environ(box.up()["pid"])["CUDA_VISIBLE_DEVICES"] == "1"
