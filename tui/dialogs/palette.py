"""Textual's command palette, with the keys of the pane in view."""

import asyncio
import contextlib
import functools
from typing import TYPE_CHECKING, cast

from textual.command import CommandPalette, DiscoveryHit, Hit, Hits, Provider
from textual.content import Content
from textual.widgets import Input
from textual.worker import WorkerError

from servedeck.tui.keymap import PANES, keys_on
from servedeck.tui.widgets.text_view import content_of

if TYPE_CHECKING:
    from servedeck.tui.main_screen import MainScreen


class KeyCommands(Provider):
    def _hits(self) -> list[DiscoveryHit]:
        """Choosing a command is the same as pressing its key."""
        screen = cast("MainScreen", self.screen)
        readonly = screen.session.fleet.readonly
        keys = [key for key in keys_on(screen.pane_name) if not (readonly and key.changes) and not key.priority]
        commands: dict[str, tuple[str, str]] = {}
        for key in keys:
            commands.setdefault(key.help, (key.key, key.name))  # of two keys for one command, the first is listed
        commands |= {f"Show the {pane} pane": (str(number), str(number)) for number, pane in enumerate(PANES)}
        return [
            DiscoveryHit(self._label(name, text), functools.partial(screen.app.keyboard.put_first, pressed), text)
            for text, (pressed, name) in commands.items()
        ]

    def _label(self, key: str, text: str) -> Content:
        return content_of([(f"{key:<7}", "key"), (text, "")], cast("MainScreen", self.screen).app.look)

    async def discover(self) -> Hits:
        for hit in self._hits():
            yield hit

    async def search(self, query: str) -> Hits:
        """The commands that contain every typed word. An earlier place in the text counts for more."""
        words = query.lower().split()
        for hit in self._hits():
            text = (hit.text or "").lower()
            if words and all(word in text for word in words):
                yield Hit(1 / (1 + text.index(words[0])), hit.display, hit.command, hit.text)


class Palette(CommandPalette):
    def __init__(self) -> None:
        super().__init__([KeyCommands], placeholder="Type to search the commands")
        self._is_open = asyncio.Event()

    def on_mount(self) -> None:
        field = self.query_one(Input)
        field.cursor_blink = False
        self.set_focus(field)
        self.call_later(self._is_open.set)

    async def wait_until_ready(self) -> None:
        """In a burst of keys, enter must meet the list that the keys before it have made."""
        await self._is_open.wait()
        for worker in [worker for worker in self.workers if worker.node is self]:
            with contextlib.suppress(WorkerError):
                await worker.wait()
