"""A user who may use Docker, and to whom a container's processes are closed, as root's are.

That user's agent has no scope, since it could not read one. It lists every server here, so commands name a port.
"""

import os
import shlex
import shutil

import pytest

from servedeck.backends.agent.processes import procs
from tests.support import owners
from tests.support.box import is_alive, kill_all
from tests.support.owners import KEY

USER_ID = 12345


@pytest.fixture
def as_user(box, containers):
    home = containers.folder / "home"
    (home / "bin").mkdir(parents=True)
    shutil.copy(os.path.realpath(containers.real_docker), home / "bin" / "docker")
    os.chown(home, USER_ID, USER_ID)
    containers.socket.chmod(0o666)
    variables = [f"HOME={home}", f"TMPDIR={home}", f"PATH={home}/bin:/bin", f"DOCKER_HOST=unix://{containers.socket}"]
    become = ["setpriv", f"--reuid={USER_ID}", f"--regid={USER_ID}", "--clear-groups", "env", "-i", "-C", "/"]
    box.configure(nodes={"user": {"command": [*become, *variables]}})
    yield ["user", f"--port={box.port}"]
    kill_all(pid for pid in procs.pids() if (procs.environ(pid) or {}).get("HOME") == str(home))


def start_in_its_own(box, containers):
    containers.by_hand(containers.scripted, "--api-key", KEY, options=["--env=MY_SETTING=some-text"])


def start_in_a_development_container(box, containers):
    owners.development_container(box, containers)
    command = shlex.join([*containers.scripted.command, "--port", str(box.port), "--api-key", KEY])
    containers.podman("exec", "--detach", "dev", "sh", "-c", f"MY_SETTING=some-text exec {command} > /tmp/log 2>&1")


@pytest.mark.parametrize("start", [start_in_its_own, start_in_a_development_container])
def test_a_server_is_asked_imported_restarted_and_rolled_back(box, containers, as_user, start):
    start(box, containers)
    first = owners.listening(box)
    assert box.json("wait", *as_user)["note"] is None
    assert box.json("bench", *as_user, "--requests=1", "--max-tokens=4")["levels"][0]["errors"] == 0
    box.run("profile", "import", "llm", "--from", *as_user)
    second = box.up("max-running-requests=3", options=["--replace"])
    assert (second["note"], second["flags"]["max_running_requests"]) == (None, 3) and not is_alive(first)
    back = box.up("faults=crash", status=1)["rolled_back"]
    assert back["state"] == "ready" and procs.environ(back["pid"])["MY_SETTING"] == "some-text"
    box.run("down", *as_user, "--yes")
    assert not is_alive(back["pid"])
