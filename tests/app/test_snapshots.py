"""Every pane and dialog as it is rendered, in colour, from a fixed past and a fixed clock.

`cat` shows a snapshot. SERVEDECK_UPDATE_SNAPSHOTS=1 rewrites them: look at each before committing it.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from rich.text import Text
from textual.strip import Strip
from textual.widgets import OptionList

from servedeck.backends.nodes.node import Node
from servedeck.tui.keymap import PANES
from servedeck.tui.render.look import Look
from servedeck.tui.widgets.text_view import TextView
from tests.support import still_cluster
from tests.support.screen import ansi_of
from tests.support.waiting import until

SNAPSHOTS = Path(__file__).with_name("snapshots")
SIZES = [(80, 23), (160, 47)]


@dataclass(frozen=True)
class Shot:
    name: str
    keys: tuple[str, ...]
    """From the shot before."""
    wait_for: str


SHOTS = [
    Shot("live-serving", ("1",), "a request"),
    Shot("live-zoomed", ("z",), "Memory by purpose"),
    Shot("live-starting", ("z", "]"), "GRAPHS"),
    Shot("live-failed", ("]",), "Fixes"),
    Shot("log", ("l",), "paused"),
    Shot("servers", ("]", "0"), "small"),
    Shot("profile", ("2",), "tp-size"),
    Shot("runs", ("4",), "mem-fraction-static"),
    Shot("bench", ("5",), "(the profile)"),
    Shot("probe", ("6",), "Variants"),
    Shot("history", ("7",), "Run 2, "),
    Shot("dialog-help", ("1", "?"), "Live pane"),
    Shot("dialog-palette", ("escape", ":", *"save"), "Save the profile"),
    Shot("dialog-connect", ("escape", "C"), "base URL"),
    Shot("dialog-hold", ("escape", "H", *"eval run"), "Why must it stay up"),
    Shot("dialog-save-as", ("escape", "W", *"my llm", "enter"), "my llm"),
    Shot("dialog-alerts", ("escape", "!"), "Alerts"),
    Shot("dialog-stop", ("escape", "X"), "Stop llm"),
    Shot("dialog-choice", ("escape", "o"), "example"),
    Shot("dialog-diff", ("escape", "d"), "against"),
    Shot("dialog-input", ("escape", "2", "a", *"mem"), "mem-fraction-static"),
    Shot("dialog-plan", ("tab", *"0.9", "enter", "R"), "0.88 → 0.9"),
    Shot("dialog-quit", ("escape", "q"), "would be lost"),
]


@pytest.fixture
async def still_console(cluster, memory_console, monkeypatch):
    monkeypatch.setattr(Node, "_age_s", lambda node: 0 if node.snapshot.time else None)
    await still_cluster.set_up(cluster)
    return lambda size, **options: memory_console("local", "a", "b", size=size, **options)


async def warm_up(operator, cluster):
    """Leaves the serving run in view, with a minute of traffic behind it."""
    session = operator.app.session
    await session.fleet.connect_all(["local", "a", "b"])
    await operator.press("1")
    session.show(session.fleet.node("local"))
    await operator.press("1")
    await until(lambda: session.server.recent and session.archive.is_loaded)
    cluster.local.advance(60)
    await session.node.until(lambda state: state.now == cluster.local.now)


async def steady_screen(operator):
    """Once nothing is being loaded, and another frame changes nothing."""
    app = operator.app
    earlier = None
    while True:
        app.jobs.clear_message()
        app.update_now()
        await operator.pilot.pause()
        screen = ansi_of(app.screen)
        if screen == earlier and "reading the engine" not in screen:
            return screen
        earlier = screen


def recorded(name):
    return (SNAPSHOTS / f"{name}.ansi").read_text()


def differs(name, screen):
    if os.environ.get("SERVEDECK_UPDATE_SNAPSHOTS"):
        (SNAPSHOTS / f"{name}.ansi").write_text(screen)
    if screen != recorded(name):
        print(f"{name} should be\n{recorded(name)}and is\n{screen}")
    return screen != recorded(name)


@pytest.mark.parametrize("size", SIZES, ids=["80", "160"])
async def test_each_screen_is_as_recorded(still_console, cluster, size):
    async with still_console(size) as operator:
        await warm_up(operator, cluster)
        changed = []
        for shot in SHOTS:
            await operator.press(*shot.keys)
            await operator.see(shot.wait_for)
            screen = await steady_screen(operator)
            if differs(f"{shot.name}-{size[0]}", screen):
                changed.append(shot.name)
        assert not changed


async def test_a_blank_renderer_fails_every_snapshot(still_console, cluster, monkeypatch):
    for kind in (TextView, OptionList):  # the palette has only Textual's own widgets
        monkeypatch.setattr(kind, "render_line", lambda view, y: Strip.blank(view.size.width))
    async with still_console(SIZES[0]) as operator:
        await warm_up(operator, cluster)
        for shot in SHOTS:
            await operator.press(*shot.keys)
            if shot.name.startswith("dialog"):
                await until(lambda: operator.in_dialog)
            assert await steady_screen(operator) != recorded(f"{shot.name}-80"), shot.name


@pytest.mark.parametrize(
    ("name", "look", "size"),
    [("light", Look(light=True), SIZES[1]), ("ascii", Look(unicode=False), SIZES[1]), ("tiny", Look(), (40, 10))],
)
async def test_the_other_looks_and_the_smallest_size(still_console, cluster, name, look, size):
    async with still_console(size, look=look) as operator:
        await warm_up(operator, cluster)
        await operator.see("READY")
        screen = await steady_screen(operator)
    assert screen.isascii() == (name == "ascii")
    assert not differs(f"live-serving-{name}", screen)


def test_the_large_serving_snapshot_has_every_panel_side_by_side():
    """So that a broken layout is not accepted along with an intended change."""
    rows = Text.from_ansi(recorded("live-serving-160")).plain.splitlines()
    titles = [re.findall(r"╭─ (.+?) ─", row) for row in rows]
    assert ["Decode", "First token", "Between tokens", "Requests", "KV cache"] in titles
    assert ["Decode tokens a second", "Time to first token", "Flags"] in titles
    assert ["Warnings", "Activity on local"] in titles


def test_every_pane_has_a_snapshot():
    assert {shot.name.partition("-")[0] for shot in SHOTS} == {"dialog", *(pane.lower() for pane in PANES)}
