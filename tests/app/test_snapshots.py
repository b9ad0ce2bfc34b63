"""The main screens as text, from a fixed log and a fixed clock. SERVEDECK_UPDATE_SNAPSHOTS=1 rewrites them."""

import os
from pathlib import Path

import pytest

from servedeck.backends.nodes.fleet import Fleet
from servedeck.tui.app import Console
from servedeck.tui.render.look import Look
from servedeck.tui.render.text import fit
from tests.support.still import node_in


@pytest.mark.parametrize("size", [(80, 23), (160, 47)], ids=["80", "160"])
@pytest.mark.parametrize(
    ("state", "pane"), [("starting", "Live"), ("failed", "Live"), ("ready", "Live"), ("failed", "Log")]
)
async def test_a_screen(tmp_path, state, pane, size):
    fleet = Fleet(tmp_path)
    fleet.nodes["box1"] = node_in(state)
    app = Console(fleet, ["box1"], Look(colour=False))
    async with app.run_test(size=size):
        app.show_pane(pane)
        app.redraw()
        rows = [[app.look.glyphs(*span) for span in fit(row, size[0])] for row in app.view.lines]
    screen = "".join("".join(row).rstrip() + "\n" for row in rows)
    stored = Path(__file__).with_name("snapshots") / f"{pane.lower()}-{state}-{size[0]}.txt"
    if os.environ.get("SERVEDECK_UPDATE_SNAPSHOTS"):
        stored.write_text(screen)
    assert screen == stored.read_text()
