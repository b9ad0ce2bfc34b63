"""The console under Textual's pilot, on the demo's simulated nodes or on a node in memory."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from servedeck.backends.demo.scenes import SCENES
from servedeck.backends.demo.world import World
from servedeck.backends.operations.restarts import RestartInProgress
from servedeck.tui.app import Console, Options
from tests.support import rigs
from tests.support.box import free_port
from tests.support.console_user import operating


@pytest.fixture(autouse=True)
def own_state_folder(tmp_path, monkeypatch):
    """A console remembers the server that it last showed, and saves reports."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("TMUX", raising=False)


@pytest.fixture
def console(monkeypatch):
    """Opens the demo's scene of that name, with launches at a twentieth of their length."""
    rigs.require_linux()
    monkeypatch.setattr("servedeck.backends.demo.world._free_port", free_port)  # no other worker has these

    @contextlib.asynccontextmanager
    async def opened(name, size=(80, 23), readonly=False, stories=False):
        scene = next(scene for scene in SCENES if scene.profile == name)
        if scene.template.engine == "vllm":  # a stop would wait for its simulated users until the deadline
            scene = replace(scene, nodes={node: replace(card, users=0) for node, card in scene.nodes.items()})
        with World(0.05, [scene]) as world:
            world.fleet.readonly = readonly
            options = Options(opening=world.open_scenes, stories=world.stories if stories else {})
            async with operating(Console(world.fleet, world.fleet.expand([]), options), size) as operator:
                yield operator

    return opened


@pytest.fixture
def memory_console(cluster, monkeypatch):
    """Opens the cluster's nodes, which never grow stale. A dialog takes its answer at once."""
    monkeypatch.setattr("servedeck.tui.dialogs.text.GUARD_S", 0)
    monkeypatch.setattr("servedeck.backends.nodes.state.LATE_S", 3600)

    def opened(*nodes, readonly=False, size=(120, 40), user=None, **options):
        app = Console(cluster.open_fleet(readonly, user), list(nodes) or ["local"], Options(**options))
        return operating(app, size)

    return opened


@pytest.fixture
def may_start(monkeypatch):
    """A confirmed launch waits until this event is set."""
    event = asyncio.Event()
    start_at_once = RestartInProgress.start

    async def start_slowly(*arguments, **options):
        await event.wait()
        await start_at_once(*arguments, **options)

    monkeypatch.setattr(RestartInProgress, "start", start_slowly)
    return event
