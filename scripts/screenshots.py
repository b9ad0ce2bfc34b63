"""Regenerates screenshots/ from the demo: .venv/bin/python scripts/screenshots.py [FOLDER] [--all]

With --all it adds every other pane and dialog, at both sizes and in each look, for reviewing the design.
"""

import asyncio
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from textual.pilot import Pilot

from servedeck.backends.demo.world import World
from servedeck.tui.app import Console
from servedeck.tui.dialogs import Dialog, TextDialog
from servedeck.tui.render.look import Look
from servedeck.tui.render.text import as_text

SMALL, LARGE = (80, 23), (160, 47)
KEPT = {"launch-80", "launch-160", "serving-160", "failed-80", "plan-80", "profile-80", "log-80", "runs-80"}
KEPT |= {"diff-80", "bench-80", "ab-80", "probe-160"}


class Tour:
    def __init__(self, app: Console, pilot: Pilot[None], folder: Path, everything: bool) -> None:
        self.app, self.pilot, self.folder, self.everything = app, pilot, folder, everything

    async def until(self, condition: str | Callable[[], object]) -> None:
        async with asyncio.timeout(120):
            while not (condition() if callable(condition) else condition in as_text(self.app.view.lines)):
                await asyncio.sleep(0.05)

    async def dialog(self, *keys: str) -> None:
        await self.pilot.press(*keys)
        await self.until(lambda: isinstance(self.app.screen, Dialog))

    async def confirm(self, key: str = "y") -> None:
        screen = self.app.screen
        await self.until(lambda: isinstance(screen, TextDialog) and screen.is_armed)
        await self.pilot.press(key)

    async def shoot(self, name: str) -> None:
        for size in (SMALL, LARGE):
            if self.everything or f"{name}-{size[0]}" in KEPT:
                await self.pilot.resize_terminal(*size)
                self.app.redraw()
                await self.pilot.pause(0.1)
                # Without the web font, the picture loads nothing from elsewhere.
                picture = re.sub(
                    r"@font-face \{.*?\}", "", self.app.export_screenshot(title="servedeck demo"), flags=re.S
                )
                picture = picture.replace("Fira Code, monospace", "DejaVu Sans Mono, Menlo, Consolas, monospace")
                picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1)  # some viewers drop leading spaces
                (self.folder / f"{name}-{size[0]}.svg").write_text(picture, encoding="utf-8")

    def go(self, node: str) -> None:
        self.app.session.show(self.app.session.fleet.node(node))
        self.app.show_pane("Live")
        self.app.redraw()

    async def launch_and_failure(self) -> None:
        await self.until(lambda: re.search(r" [5-8]/12", as_text(self.app.view.lines)))
        await self.shoot("launch")
        await self.until(lambda: self.app.session.server and self.app.session.server.state == "ready")
        self.go("box2")
        await self.until("last good run")
        await self.shoot("failed")
        await self.dialog("d")
        await self.shoot("diff")
        await self.pilot.press("escape", "l")
        await self.shoot("log")
        self.go("box3")
        await self.dialog("R")
        await self.shoot("refused")
        await self.pilot.press("escape", "escape")
        await self.shoot("nodes")
        await self.pilot.press("enter")

    async def editing(self) -> None:
        self.go("box4")
        await self.pilot.press("2")
        await self.until(lambda: "reading" not in as_text(self.app.view.lines))
        await self.pilot.press(*["j"] * 3)
        await self.dialog("e")
        await self.pilot.press("3", "enter", "end", "k")
        await self.shoot("profile")
        await self.dialog("a")
        await self.pilot.press(*"cache")
        await self.shoot("add")
        await self.pilot.press("escape")
        await self.dialog("B")
        await self.shoot("ab-plan")
        await self.confirm()
        await self.until("Provisional")
        await self.shoot("ab")
        self.go("box1")
        await self.shoot("serving")
        await self.pilot.press("2", "home", "j", "j")
        await self.until(lambda: "reading" not in as_text(self.app.view.lines))
        await self.dialog("e")
        await self.pilot.press(*"0.95")
        await self.shoot("edit")
        await self.dialog("enter", "R")
        await self.until(lambda: isinstance(self.app.screen, TextDialog))
        await self.shoot("plan")
        await self.pilot.press("escape", "U", "4")
        await self.shoot("runs")
        for name, key in (("run", "enter"), ("help", "?"), ("palette", ":"), ("profiles", "o")):
            await self.dialog(key)
            await self.shoot(name)
            await self.pilot.press("escape")

    async def measuring(self) -> None:
        await self.pilot.press("b")
        await self.until("sample:")
        await self.dialog("6", "v")
        await self.pilot.press("enter")
        await self.until(lambda: isinstance(self.app.screen, TextDialog))
        await self.confirm("o")
        await self.until(lambda: "Probe box1" in getattr(self.app.screen, "heading", ""))
        await self.confirm()
        await self.until("winner")
        await self.shoot("probe")
        self.go("prefill")
        await self.shoot("pair")
        await self.dialog("5", "enter")
        await self.pilot.press(*"agents", "enter")
        await self.until("suspect at")
        await self.shoot("bench")
        self.go("box5")
        for name, look in (("light", Look(light=True)), ("plain", Look(colour=False, unicode=False))):
            self.app.wear(look)
            await self.shoot(name)


async def main(folder: Path, everything: bool) -> None:
    folder.mkdir(exist_ok=True)
    os.environ["SERVEDECK_USER"] = "ops"
    with World() as world:
        app = Console(world.fleet, world.fleet.expand([]), opening=world.open_scenes)
        async with app.run_test(size=LARGE) as pilot:
            tour = Tour(app, pilot, folder, everything)
            try:
                await tour.launch_and_failure()
                await tour.editing()
                await tour.measuring()
            except TimeoutError:
                sys.exit(f"The demo did not get there ({app.crash!r}):\n{as_text(app.view.lines)}")
            finally:
                if app.crash:
                    raise app.crash


if __name__ == "__main__":
    paths = [word for word in sys.argv[1:] if word != "--all"]
    asyncio.run(main(Path(paths[0]) if paths else Path(__file__).parent.parent / "screenshots", "--all" in sys.argv))
