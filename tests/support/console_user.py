"""Somebody at a console that runs under Textual's pilot. They read the screen as its widgets have rendered it."""

import asyncio
import contextlib
import re

from textual import events
from textual.keys import key_to_character

from servedeck.tui.dialogs.text import TextDialog
from servedeck.tui.keymap import BY_ACTION
from tests.support.screen import text_of
from tests.support.waiting import until

_BORDERS = re.compile("[─│╭╮╰╯]")
_NAMES = {key.name: key.key for key in BY_ACTION.values() if len(key.name) == 1} | {" ": "space"}


class Operator:
    def __init__(self, app, pilot):
        self.app = app
        self.pilot = pilot

    def screen(self):
        assert self.app.crash is None, repr(self.app.crash)
        return text_of(self.app.screen)

    def words(self):
        """Without borders, and with wrapped lines joined."""
        return " ".join(_BORDERS.sub(" ", self.screen()).split())

    async def press(self, *keys):
        """In one burst, as they come over a slow link."""
        for key in keys:
            character = " " if key == "space" else key_to_character(key)
            self.app.post_message(events.Key(_NAMES.get(key, key), character))
        await self.settle()

    async def settle(self):
        await self.pilot.pause(0)
        await until(lambda: self.app.keyboard.is_idle.is_set() or self.app.crash, explain=self.screen)
        await self.pilot.pause(0)  # for the layout that the last key has asked for

    async def see(self, *texts, absent="\0"):
        def is_shown():
            words = self.words()
            return all(wanted in words for wanted in texts) and absent not in words

        await until(is_shown, explain=lambda: f"{texts}, and not {absent!r}\n{self.screen()}")

    async def confirm(self, title, key="y"):
        await until(lambda: isinstance(self.app.screen, TextDialog) and self.app.screen.is_armed, explain=self.screen)
        await self.see(title)
        await self.press(key)

    async def freeze(self):
        """Returns once no drawing is left over from before."""
        await self.press("f")
        await self.see("FROZEN")
        is_drawn = asyncio.Event()
        self.app.main.call_after_refresh(is_drawn.set)
        await until(is_drawn.is_set)

    async def let_fail(self, run):
        """Returns once the console has had its update for that, which a frozen screen does not draw."""
        run.fail()
        await self.app.session.node.until(lambda state: state.server(run.id).state == "failed")
        self.app.post_message(self.app.UpdateDue())
        await self.settle()

    async def place_of(self, text):
        await until(lambda: text in self.screen(), explain=self.screen)
        return next((line.index(text), y) for y, line in enumerate(self.screen().splitlines()) if text in line)

    async def click(self, text, times=1):
        await self.pilot.click(offset=await self.place_of(text), times=times)
        await self.settle()

    @property
    def in_dialog(self):
        return self.app.screen is not self.app.main


@contextlib.asynccontextmanager
async def operating(app, size):
    async with app.run_test(size=size) as pilot:
        yield Operator(app, pilot)
    if app.crash:
        raise app.crash
    assert not app.drawing_errors
