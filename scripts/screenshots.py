"""Regenerates screenshots/ from the demo: .venv/bin/python -m scripts.screenshots [FOLDER] [--all] [--quick]

With --all it adds every other pane and dialog, at both sizes and in both themes, for reviewing the design.
It first lets the demo serve until the charts are full, which takes 15 minutes; --quick does not wait for that.
"""

import asyncio
import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from textual.pilot import Pilot

from servedeck.backends.demo.world import World
from servedeck.tui.app import Console, Options
from servedeck.tui.dialogs.text import TextDialog
from tests.support.screen import text_of

SMALL = (80, 23)
LARGE = (160, 47)
KEPT = {"launch-80", "launch-160", "serving-80", "serving-160", "serving-light-160", "failed-80", "failed-160"}
KEPT |= {"servers-160", "history-160", "connect-80", "plan-80", "profile-80", "log-80", "runs-80", "diff-80"}
KEPT |= {"bench-80", "experiments-80", "experiments-160", "capacity-160", "answers-160", "probe-160"}
TRIALS = ["kv-cache-dtype=fp8_e4m3", "disable-cuda-graph=true", "mem-fraction-static=0.99", "mem-fraction-static=0.7"]
TRIALS_S = 1200


class Tour:
    def __init__(self, app: Console, pilot: Pilot[None], folder: Path, everything: bool) -> None:
        self.app = app
        self.pilot = pilot
        self.folder = folder
        self.everything = everything

    async def until(self, condition: str | Callable[[], object], seconds: float = 120) -> None:
        async with asyncio.timeout(seconds):
            while not (condition() if callable(condition) else re.search(condition, text_of(self.app.screen))):
                await asyncio.sleep(0.1)

    async def press(self, *keys: str, until: str = "") -> None:
        await self.pilot.press(*keys)
        await self.app.keyboard.is_idle.wait()
        await self.until(until)

    async def confirm(self, title: str, key: str = "y") -> None:
        await self.until(title)
        await self.until(lambda: isinstance(self.app.screen, TextDialog) and self.app.screen.is_armed)
        await self.press(key)

    def _write(self, name: str) -> None:
        # Without the web font, the picture loads nothing from elsewhere.
        picture = re.sub(r"@font-face \{.*?\}", "", self.app.export_screenshot(title="servedeck demo"), flags=re.S)
        picture = picture.replace("Fira Code, monospace", "DejaVu Sans Mono, Menlo, Consolas, monospace")
        picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1)  # some viewers drop leading spaces
        (self.folder / f"{name}.svg").write_text(picture, encoding="utf-8")

    async def shoot(self, name: str) -> None:
        for size in (SMALL, LARGE):
            if self.everything or f"{name}-{size[0]}" in KEPT:
                await self.pilot.resize_terminal(*size)
                await self.pilot.pause(0.3)
                await self.until(lambda: "STALE" not in text_of(self.app.screen))  # as on a busy machine
                self._write(f"{name}-{size[0]}")

    async def shoot_light(self, name: str) -> None:
        await self.press("t")
        await self.shoot(f"{name}-light")
        await self.press("t")

    async def go(self, node: str) -> None:
        self.app.session.show(self.app.session.fleet.node(node))
        await self.press("1")

    async def launch_and_failure(self) -> None:
        await self.until(r" [4-8]/12")
        await self.shoot("launch")
        await self.until("READY")
        await self.go("box2")
        await self.until("last good run")
        await self.shoot("failed")
        await self.shoot_light("failed")
        await self.press("d", until="against")
        await self.shoot("diff")
        await self.press("escape", "l")
        await self.shoot("log")
        await self.go("box3")
        await self.press("R", until="ERROR")
        await self.shoot("refused")
        await self.press("escape")

    async def editing(self) -> None:
        await self.go("box4")
        await self.press("2")
        await self.until(lambda: "reading" not in text_of(self.app.screen))
        await self.press("j", "j", "j", "e", "3", "enter", "end", "k")
        await self.shoot("profile")
        await self.press("a", *"cache")
        await self.shoot("add")
        await self.press("escape", "Q")
        await self.go("box1")
        await self.press("2", "home", "j", "j")
        await self.until(lambda: "reading" not in text_of(self.app.screen))
        await self.press("e", *"0.95")
        await self.shoot("edit")
        await self.press("enter", "R", until="Restart giant")
        await self.shoot("plan")
        await self.press("escape", "U", "4")
        await self.shoot("runs")
        for name, key in (("run", "enter"), ("help", "?"), ("palette", ":"), ("profiles", "o")):
            await self.press(key)
            await self.until(lambda: self.app.screen is not self.app.main)
            await self.shoot(name)
            await self.press("escape")

    async def trials(self) -> None:
        await self.go("box4")
        await self.press("2")
        for edit in TRIALS:
            await self.press("a", *edit, "enter", "Q")
        await self.press("B", until="Compare on")
        await self.shoot("trials-plan")
        await self.confirm("Compare on")
        await self.until("trial 3 of .*measuring", TRIALS_S)
        await self.shoot("trials")
        await self.until("B is faster", TRIALS_S)
        await self.shoot("experiments")

    async def serving(self, waits: bool) -> None:
        await self.go("box1")
        while waits and (server := self.app.session.server) and (server.elapsed_s or 0) < 900:
            await asyncio.sleep(5)
        await self.shoot("serving")
        await self.shoot_light("serving")
        await self.press("z")
        await self.shoot("gpus")
        await self.press("z", "0")
        await self.shoot("servers")
        await self.shoot_light("servers")
        await self.press("7", until="recorded")
        await self.press("N", "N")
        await self.shoot("history")
        await self.shoot_light("history")
        await self.go("box5")
        await self.press("C", until="base URL")
        await self.press("enter", *"Say hello", "enter", until="first token")
        await self.shoot("connect")
        await self.press("escape")
        look = self.app.look
        self.app.apply_theme(replace(look, unicode=False))
        await self.shoot("ascii")
        self.app.apply_theme(look)

    async def measuring(self) -> None:
        await self.go("box6")
        await self.press("V", until="Largest differences")
        await self.shoot("answers")
        await self.press("escape")
        await self.press("5", "i", *"Lengths", "enter", until="in tokens")
        await self.press(*"in=500 out=60 spread=30%", "enter", "m", until="Limits")
        await self.press(*"ttft=500ms,tpot=20ms", "enter")
        await self.until("It serves", TRIALS_S)
        await self.press("z")
        await self.shoot("capacity")
        await self.press("z")
        await self.go("box1")
        await self.press("b")
        await self.confirm("in use")
        await self.until("sample:")
        await self.press("6", "v", "enter")
        await self.confirm("busy", "o")
        await self.confirm("Probe box1")
        await self.until("winner")
        await self.shoot("probe")
        await self.go("prefill")
        await self.shoot("pair")
        await self.press("5", "enter", *"agents", "enter", until="suspect at")
        await self.shoot("bench")


async def main(folder: Path, everything: bool, waits: bool) -> None:
    folder.mkdir(exist_ok=True)
    os.environ["SERVEDECK_USER"] = "ops"
    with World() as world:
        app = Console(world.fleet, world.fleet.expand([]), Options(opening=world.open_scenes, stories=world.stories))
        async with app.run_test(size=LARGE) as pilot:
            tour = Tour(app, pilot, folder, everything)
            try:
                await tour.launch_and_failure()
                await tour.editing()
                await tour.trials()
                await tour.serving(waits)
                await tour.measuring()
            except TimeoutError:
                sys.exit(f"The demo did not get there:\n{text_of(app.screen)}")
            finally:
                if app.crash:
                    raise app.crash
                if app.drawing_errors:
                    sys.exit("\n".join(app.drawing_errors.values()))


if __name__ == "__main__":
    paths = [word for word in sys.argv[1:] if not word.startswith("--")]
    target = Path(paths[0]) if paths else Path(__file__).parent.parent / "screenshots"
    asyncio.run(main(target, "--all" in sys.argv, waits="--quick" not in sys.argv))
