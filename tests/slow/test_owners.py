"""Less usual ways in which containers and units are set up, and what operators do to them by hand."""

import shlex

from servedeck.backends.agent.processes import procs
from tests.support import owners
from tests.support.box import SCRIPTED, free_port, is_alive
from tests.support.waiting import wait_for


def run_line(box, containers, *options, port=None):
    image = containers.scripted
    words = [containers.root / "bin/podman", "run", "--rm", "-e", "SERVEDECK_SCOPE", *options, *image.options]
    return shlex.join(map(str, [*words, image.name, *image.command, "--port", port or box.port]))


def start_unit(systemd, name, command):
    systemd.write_unit(f"{name}.service", f"[Service]\nExecStart={command}\nRestart=always\n")
    systemd.systemctl("start", f"{name}.service")


def test_of_two_units_that_run_nameless_containers_the_chosen_one_is_stopped(box, containers, systemd):
    other_port = free_port()
    start_unit(systemd, "first", run_line(box, containers, port=other_port))
    start_unit(systemd, "second", run_line(box, containers))
    other = wait_for(lambda: procs.port_holder(other_port))
    owners.listening(box)
    box.run("down", f"--port={box.port}", "--yes")
    assert is_alive(other) and systemd.show("second.service")["ActiveState"] != "active"


def test_a_unit_whose_script_runs_the_container_is_what_is_restarted(box, containers, systemd):
    script = box.write("run.sh", f"#!/bin/sh\n{run_line(box, containers, '--name', 'llm')}\n")
    script.chmod(0o755)
    start_unit(systemd, "llm", script)
    owners.listening(box)
    assert box.servers()[0]["launcher"]["name"] == "llm.service"
    box.run("down", "--yes")
    assert systemd.show("llm.service")["ActiveState"] != "active"


def test_a_unit_that_runs_compose_or_two_servers_is_not_stopped(box, containers, systemd):
    file = owners.write_compose_file(box, containers)
    start_unit(systemd, "stack", f"{containers.root}/bin/docker compose -f {file} up")
    ports = [free_port(), free_port()]
    servers = [f"PYTHONPATH={box.root}/site {shlex.join(SCRIPTED)} --port {port} &" for port in ports]
    start_unit(systemd, "both", f"/bin/sh {box.write('both.sh', ' '.join([*servers, 'wait']))}")
    for port in [box.port, *ports]:
        pid = wait_for(lambda port=port: procs.port_holder(port))
    for port in [box.port, *ports]:
        assert "may run more than this server" in box.run("down", f"--port={port}", "--yes", status=4).stderr
    assert is_alive(pid)


def test_a_service_with_replicas_is_not_replaced(box, containers):
    file = owners.write_compose_file(box, containers, network_mode="none")
    containers.docker("compose", "--file", file, "up", "--detach", "--scale", "llm=2")
    first, second = wait_for(lambda: len(servers := box.servers()) == 2 and servers)
    box.profile(
        launcher={"kind": "compose", "files": [str(file)], "service": "llm"}, command=["python3", *SCRIPTED[2:]]
    )
    assert "several replicas" in box.run("up", "llm", "--yes", "--force", status=4).stderr
    assert is_alive(first["pid"]) and is_alive(second["pid"])


def test_files_in_your_own_compose_container_fail_a_check(box, containers, request):
    owners.compose(box, request.getfixturevalue)
    box.run("profile", "import", "llm", "--from=local")
    containers.podman("exec", "stack-llm-1", "sh", "-c", "echo patched > /opt/site/fix.py")
    assert "a rollback cannot bring them back" in box.run("check", "llm", status=1).stdout


def test_a_restart_by_hand_is_no_failure(box, containers):
    containers.by_hand(containers.scripted, "--faults", "ignore-term")
    box.run("wait")
    containers.docker("restart", "-t", "1", "llm")
    box.run("wait")
    assert [(run["run"], run["state"]) for run in box.json("runs")["runs"]] == [(2, "ready"), (1, "stopped")]


def test_compose_down_is_no_failure(box, containers, request):
    owners.compose(box, request.getfixturevalue)
    box.run("wait")
    containers.docker("compose", "--project-name=stack", "down", "--timeout=1")
    assert [run["state"] for run in box.json("runs")["runs"]] == ["stopped"]


def test_a_secret_option_a_moved_tag_and_a_failed_trial_under_a_restart_policy(box, containers):
    label = "--label=api.token=a-hidden-label"
    containers.by_hand(containers.scripted, "--tok-s", 200, client="podman", options=[label, "--restart=always"])
    box.run("wait")
    assert "a-hidden-label" not in box.run("profile", "import", "llm", "--from=local", "--json").stdout
    trials = ["--try=faults=crash", "--try=env.NOTE=1", "--launches=0", "--requests=2", "--max-tokens=16"]
    box.run("ab", "llm", *trials, "--no-answers", "--yes")
    assert containers.inspect("llm")["Config"]["Labels"]["api.token"] == "a-hidden-label"
    assert containers.podman("ps", "--format={{.Names}}").split() == ["llm"]
    assert "run2" not in containers.podman("ps", "--all", "--format={{.Names}}")

    containers.podman("commit", "llm", containers.scripted.name)
    assert "image digest sha256:" in box.run("check", "llm").stdout


def test_a_key_with_a_colon_stays_out_of_the_record_of_podmans_own_line(box, containers):
    containers.by_hand(containers.scripted, "--api-key", "team:hunter2222", client="podman")
    box.run("wait")
    record = (box.record(1) / "run.json").read_text()
    assert "run_line" in record and "hunter2222" not in record


def test_a_key_from_the_units_own_file_can_still_be_changed_there(box, systemd):
    keys = box.write("keys.env", "KEY=the-first-key\n")
    unit = owners.write_unit(box, systemd, settings=f"EnvironmentFile={keys}")
    systemd.write_unit("llm.service", unit.read_text().replace(" --port", " --api-key ${KEY} --port"))
    systemd.systemctl("start", "llm.service")
    owners.listening(box)
    assert box.json("profile", "import", "llm", "--from=local")["flags"]["api-key"] == {"env": "KEY"}
    first = box.up("max-running-requests=2")["pid"]
    keys.write_text("KEY=the-second-key\n")
    systemd.systemctl("restart", "llm.service")
    pid = owners.listening(box)
    assert pid != first and "the-second-key" in procs.argv(pid)
