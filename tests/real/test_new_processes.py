"""A server's new processes are found, without reading the whole process table for everybody else's."""

import contextlib

import pytest

from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.servers.tracker import Servers
from servedeck.backends.agent.store.records import Records
from servedeck.backends.engines.registry import ENGINES
from tests.support.waiting import wait_for

# Reading the pipe holds a child of the server back until the test lets it start a process of its own.
FORKS_LATER = "mkfifo go; (read line < go; sleep 600 & echo $! > child; wait) & exec {} > hand.log 2>&1"


@pytest.fixture
def servers(box, monkeypatch):
    monkeypatch.setenv(procs.SCOPE_VARIABLE, box.env[procs.SCOPE_VARIABLE])
    box.by_hand(shell=FORKS_LATER)
    box.run("wait")
    records = Records(str(box.root / "local/state/servedeck"))
    with contextlib.closing(Servers({"sglang": ENGINES["sglang"].traits}, records, Gpus(), readonly=True)) as made:
        (server,) = made.refresh().values()
        assert server.status.ready_at
        yield made


def test_a_process_that_a_ready_server_starts_is_its_own(box, servers):
    (box.root / "go").write_text("now\n")
    child = box.root / "child"
    pid = int(wait_for(lambda: child.exists() and child.read_text()))
    (server,) = servers.refresh().values()
    assert pid in server.processes


def test_another_programs_process_is_read_alone(box, servers, monkeypatch):
    stranger = box.spawn(["sleep", "600"])
    monkeypatch.setattr(procs, "table", lambda: pytest.fail("the whole process table was read"))
    (server,) = servers.refresh().values()
    assert server.alive and stranger.pid not in server.processes
