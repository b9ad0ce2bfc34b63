"""A log that fills its disk, and a disk that is full. The disk is a small tmpfs, mounted for the agent alone."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import rigs
from tests.support.box import is_alive
from tests.support.waiting import wait_for

DISK_MB = 120


@pytest.fixture
def disk(box):
    """Makes the node's state folder a file system of its own, and returns the path to it from outside."""
    holder, folder = box.small_disk(DISK_MB)
    enter = [rigs.program("nsenter"), f"--mount=/proc/{holder.pid}/ns/mnt"]
    box.configure(nodes={"local": {"command": enter, "state_dir": str(folder)}})
    return Path(f"/proc/{holder.pid}/root{folder}")


def hints(box):
    return " ".join(box.servers()[0]["hints"])


@pytest.mark.outside_ci
def test_our_own_log_is_warned_of_and_freed_before_it_fills_the_disk(box, disk, tmux):
    box.profile(flags={"faults": "flood"})
    box.up()
    (log,) = disk.glob("machines/*/runs/1/log")
    tmux.open()
    tmux.see("Its log grows by")
    wait_for(lambda: "Just before that, its middle is freed" in hints(box))
    wait_for(lambda: log.stat().st_size > 400e6, 120)  # a write that had failed would have left it shorter
    text = box.run("logs").stdout
    assert "server_args" in text and "MB of the log are missing here]" in text


def test_a_users_own_log_is_warned_of_and_never_cut(box):
    box.by_hand("--faults", "flood")
    wait_for(lambda: "servedeck never cuts it" in hints(box))
    box.run("down", "--yes")
    status = (box.root / "hand.log").stat()
    assert status.st_blocks * 512 >= status.st_size
    (box.root / "hand.log").unlink()


def test_a_disk_that_fills_during_a_launch_is_named_and_the_launch_is_ready_once_it_has_room(box, disk):
    gate = box.root / "gate"
    box.profile(flags={"gate": str(gate), "requests-file": str(box.write("asked", ""))})
    box.up(options=["--detach"])
    wait_for(lambda: box.servers()[0]["phase"] == "weights")
    subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=1M"], capture_output=True)
    gate.touch()
    wait_for(lambda: "completions" in (box.root / "asked").read_text())
    named = box.json("status")["nodes"][0].get("disk_note")
    (disk / "filler").unlink()
    assert box.json("wait", "--timeout=30")["state"] == "ready"
    assert "is full" in named and box.json("status")["nodes"][0]["disk_note"] is None


def test_a_server_that_dies_on_a_full_disk_is_not_ready_and_its_end_is_recorded_later(box, disk):
    box.profile()
    pid = box.up()["pid"]
    (status,) = disk.glob("machines/*/runs/1/status.json")
    subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=1M"], capture_output=True)
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not is_alive(pid))
    assert [server["state"] for server in box.servers()] == ["failed"]
    (disk / "filler").unlink()
    wait_for(lambda: json.loads(status.read_text()).get("exit") == -signal.SIGKILL)
