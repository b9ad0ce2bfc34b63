"""Takes keys one at a time: over a slow link they come in bunches, and each must meet the screen that the last left."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from textual import events
from textual.app import App

from servedeck.tui.dialogs import Dialog, InputDialog

Typed = events.Key | events.Paste
PATIENCE_S = 15
"""For a dialog to open and take a key. After that the key is lost, so a busy machine must not reach it."""
HOPS = 4
"""Turns of the event loop that an action may take to open its dialog, or to use the answer."""

ALT_DIGITS = dict(zip("¡™£¢∞§", "123456", strict=True))
"""Textual reports alt with a digit as the character that a Mac would type."""


def key_of(event: events.Key) -> str:
    """A key's name in the table of actions."""
    key = event.character if event.character and event.is_printable and event.key != "space" else event.key
    return key[6:].upper() if key.startswith("shift+") and len(key) == 7 else {"ctrl+c": "q"}.get(key, key)


class Keyboard:
    def __init__(
        self, app: App[Any], to_pane: Callable[[Typed], None], to_dialog: Callable[[Typed], Awaitable[None]]
    ) -> None:
        self.app, self.to_pane, self.to_dialog = app, to_pane, to_dialog
        self.typed: asyncio.Queue[Typed] = asyncio.Queue()

    def put(self, event: Typed) -> None:
        """tmux turns escape and a quick next key into alt with that key."""
        if isinstance(event, events.Key):
            digit = None if isinstance(self.app.screen, InputDialog) else ALT_DIGITS.get(event.character or "")
            if digit or event.key.startswith("alt+"):
                self.typed.put_nowait(events.Key("escape", None))
                event = events.Key(digit or event.key.removeprefix("alt+"), digit or event.character)
        self.typed.put_nowait(event)

    async def deliver(self) -> None:
        while True:
            event, screen = await self.typed.get(), self.app.screen
            if isinstance(screen, Dialog):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._through(screen, event), PATIENCE_S)
            else:
                self.to_pane(event)
            for _ in range(HOPS):
                await asyncio.sleep(0)
            self.typed.task_done()

    async def _through(self, dialog: Dialog, event: Typed) -> None:
        """Returns once the key has bubbled all the way, or has closed the dialog."""
        await dialog.opened.wait()
        await self.to_dialog(event)
        for widget in (dialog.focused or dialog).ancestors_with_self:
            if dialog.answer.done():
                return
            reached: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
            if widget.call_later(reached.set_result, None):
                await asyncio.wait([reached, dialog.answer], return_when=asyncio.FIRST_COMPLETED)
