"""What takes a second Unix user or a network namespace."""

import os
import shutil
import tempfile

import pytest

from tests.support import rigs
from tests.support.box import Box, is_alive

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="it takes root")


@pytest.fixture
def box():
    """In a folder that another user can enter."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        made = Box(folder)
        yield made
        made.close()


def test_the_lock_and_the_activity_line_hold_between_users(box, tmux):
    rigs.require(shutil.which("python3", path="/usr/bin"), "a python3 that any user can run")
    become = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "env", f"XDG_STATE_HOME={box.root}/other"]
    box.configure(nodes={"other": {"command": become, "python": "/usr/bin/python3"}})
    gate = box.root / "may-exit"
    box.profile(flags={"exit-gate": str(gate)})
    pid = box.up()["pid"]
    stop = box.start("down", "--yes")
    next(line for line in stop.stderr if "TERM to" in line)
    refused = box.run("up", "llm", "--on=other", "--yes", "--force", "--replace", status=4)
    assert "locked by ops (in progress: stopped llm)" in refused.stderr and is_alive(pid)
    gate.touch()
    assert stop.wait() == 0
    tmux.open("other")
    tmux.see("ops stopped llm")


def test_nodes_that_cannot_reach_each_other_are_told_so(box):
    box.add_node("a", {"GLOO_SOCKET_IFNAME": "lo"}, address="127.0.0.1")
    box.add_node("b", {"GLOO_SOCKET_IFNAME": "lo"})
    box.config["nodes"]["b"]["command"].insert(0, "--net")
    box.config["nodes"]["b"]["command"].insert(0, "unshare")
    box.configure()
    result = box.json("probe", "a", "b", f"--python={rigs.torch_python()}", "--timeout=15", status=1)
    assert "The nodes may not reach each other" in result["error"]
    box.wait_until_empty()
