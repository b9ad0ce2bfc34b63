"""The console under Textual's pilot, on the demo's simulated nodes or on a node in memory."""

import contextlib
from dataclasses import replace

import pytest

from servedeck.backends.demo.scenes import SCENES
from servedeck.backends.demo.world import World
from servedeck.tui.app import Console
from servedeck.tui.dialogs import Dialog, TextDialog
from servedeck.tui.lines_view import LinesView
from servedeck.tui.render.text import as_text
from tests.support import rigs
from tests.support.box import free_port
from tests.support.waiting import until


class Operator:
    def __init__(self, app, pilot):
        self.app, self.pilot = app, pilot

    def screen(self):
        """The dialog in front, or else the pane."""
        assert self.app.crash is None, repr(self.app.crash)
        views = self.app.screen.query(LinesView)
        return "\n".join([getattr(self.app.screen, "heading", ""), *(as_text(view.lines) for view in views)])

    async def press(self, *keys):
        await self.pilot.press(*keys)
        await self.app.keyboard.typed.join()

    async def see(self, *texts, absent="\0"):
        def shown():
            text = " ".join(self.screen().split())
            return all(wanted in text for wanted in texts) and absent not in text

        await until(shown, explain=lambda: f"{texts}\n{self.screen()}")

    async def confirm(self, title, key="y"):
        await until(lambda: isinstance(self.app.screen, TextDialog) and self.app.screen.is_armed, explain=self.screen)
        await self.see(title)
        await self.press(key)

    @property
    def in_dialog(self):
        return isinstance(self.app.screen, Dialog)


@pytest.fixture
def console(monkeypatch):
    """Opens the demo's scene of that name, with launches at a twentieth of their length."""
    rigs.require_linux()
    monkeypatch.delenv("TMUX", raising=False)
    monkeypatch.setattr("servedeck.backends.demo.world._free_port", free_port)  # no other worker has these

    @contextlib.asynccontextmanager
    async def opened(name, size=(80, 23), readonly=False):
        scene = next(scene for scene in SCENES if scene.profile == name)
        if scene.template.engine == "vllm":  # a stop would wait for its simulated users until the deadline
            scene = replace(scene, nodes={node: replace(card, users=0) for node, card in scene.nodes.items()})
        with World(0.05, [scene]) as world:
            world.fleet.readonly = readonly
            app = Console(world.fleet, world.fleet.expand([]), opening=world.open_scenes)
            async with app.run_test(size=size) as pilot:
                yield Operator(app, pilot)
            assert app.crash is None

    return opened


@pytest.fixture
def memory_console(cluster, monkeypatch):
    """Opens the cluster's node `local`. A dialog takes its answer at once."""
    monkeypatch.delenv("TMUX", raising=False)
    monkeypatch.setattr("servedeck.tui.dialogs.GUARD_S", 0)

    @contextlib.asynccontextmanager
    async def opened(readonly=False):
        app = Console(cluster.open_fleet(readonly), ["local"])
        async with app.run_test(size=(120, 40)) as pilot:
            yield Operator(app, pilot)
        assert app.crash is None

    return opened
