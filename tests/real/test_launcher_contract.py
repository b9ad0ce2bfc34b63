"""What works for a plain process works through every launcher."""

import json

import pytest

from servedeck.backends.agent.processes import procs
from tests.support import owners
from tests.support.box import is_alive
from tests.support.owners import KEY, VARIABLE
from tests.support.waiting import wait_for

OWNERS = [
    pytest.param(owners.process, "process", id="process"),
    pytest.param(owners.podman, "podman", id="podman"),
    pytest.param(owners.published, "docker", id="published", marks=pytest.mark.outside_ci),
    pytest.param(owners.compose, "compose", id="compose"),
    pytest.param(owners.guest, "podman", id="guest", marks=pytest.mark.outside_ci),
    pytest.param(owners.systemd, "systemd", id="systemd"),
]
AWKWARD = """a b "c" 'd' $HOME ${X} %h \\ é"""


@pytest.mark.parametrize(("start", "kind"), OWNERS)
def test_a_server_is_found_imported_restarted_rolled_back_and_stopped(box, request, start, kind):
    start(box, request.getfixturevalue)
    seen = []

    def run(*words, status=0):
        result = box.run(*words, "--json", status=status)
        seen.extend([result.stdout, result.stderr])
        return json.loads(result.stdout)

    run("wait")
    (found,) = box.servers()
    assert (found["state"], found["port"], found["launcher"]["kind"]) == ("ready", box.port, kind)
    assert "fired up" in box.run("logs").stdout

    run("profile", "import", "llm", "--from=local")
    assert [problem for problem in run("check", "llm")["problems"] if problem["severity"] == "error"] == []
    assert "is not a flag" in box.run("check", "llm", "--set=no-such-flag=1", status=1).stdout
    assert "does not exist" in box.run("check", "llm", "--set=model-path=/nowhere/model", status=1).stdout

    edits = ["max-running-requests=5", f"env.{VARIABLE}=INFO", f"env.NOTE={AWKWARD}", f"owned-by={AWKWARD}"]
    edits.append('env.PATH={ expand = "/first:$PATH" }')
    second = run("up", "llm", *(f"--set={edit}" for edit in edits), "--replace", "--yes")
    assert (second["state"], second["flags"]["max_running_requests"]) == ("ready", 5)
    assert not is_alive(found["pid"])
    env = procs.environ(second["pid"])
    assert (env[VARIABLE], env["NOTE"]) == ("INFO", AWKWARD)
    assert env["PATH"].startswith("/first:/")
    assert {AWKWARD, KEY} <= set(procs.argv(second["pid"]))
    differences = {one["name"] for one in run("diff", "local/1", "local/2")["differences"]}
    assert {"max_running_requests", VARIABLE} <= differences
    assert run("bench", "--requests=2", "--max-tokens=8")["levels"][0]["errors"] == 0

    failed = run("up", "llm", "--set=faults=crash", "--yes", status=1)
    assert (failed["state"], failed["cause"]) == ("failed", "oom_weights")
    back = failed["rolled_back"]
    assert (back["state"], back["flags"]["max_running_requests"], back["port"]) == ("ready", 5, box.port)
    assert procs.environ(back["pid"])["NOTE"] == AWKWARD
    assert run("diff", "local/2", "local/4")["differences"] == []
    assert [server["run"] for server in box.servers()] == [4]
    assert box.run("logs").stdout.count("fired up") == 1

    assert run("down", "--yes")["state"] == "stopped"
    wait_for(lambda: procs.port_holder(box.port) is None)
    assert not is_alive(back["pid"])
    assert KEY not in "".join(seen)
