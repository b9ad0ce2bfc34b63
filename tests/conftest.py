import contextlib
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from servedeck.backends.nodes.fleet import Fleet
from tests.support.box import Box
from tests.support.containers import Containers
from tests.support.memory.cluster import Cluster
from tests.support.systemd import Systemd
from tests.support.tmux import Tmux

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def box(tmp_path):
    with contextlib.closing(Box(tmp_path)) as made:
        yield made


@pytest.fixture
async def cluster(tmp_path, monkeypatch):
    """Nodes in memory, and the profile `llm`."""
    monkeypatch.setenv("SERVEDECK_USER", "ops")
    made = Cluster(tmp_path)
    made.profile()
    yield made
    await made.close()


@pytest.fixture
def tmux(box):
    with contextlib.closing(Tmux(box)) as made:
        yield made


@pytest.fixture
def containers(box):
    with contextlib.closing(Containers(box)) as made:
        made.open()
        yield made


@pytest.fixture
def systemd(box):
    with contextlib.closing(Systemd(box)) as made:
        yield made


@pytest.fixture
async def open_fleet(box, monkeypatch):
    """Opens the box's nodes from this process, as the box is set up by then."""
    fleets = []

    def opened(**options):
        for name in set(os.environ) - {"PYTEST_CURRENT_TEST", "SERVEDECK_REQUIRE_RIGS"}:
            monkeypatch.delenv(name)
        for name, value in box.env.items():
            monkeypatch.setenv(name, value)
        fleets.append(Fleet(**options))
        return fleets[-1]

    yield opened
    for fleet in fleets:
        await fleet.close()
