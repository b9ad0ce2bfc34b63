"""An app that wears a look and asks its questions in dialogs, one at a time."""

import asyncio
from typing import Any

from textual.app import App
from textual.theme import Theme

from servedeck.tui.dialogs import ChoiceDialog, Dialog, InputDialog, TextDialog
from servedeck.tui.host import Draw
from servedeck.tui.render.look import Look
from servedeck.tui.render.text import wrapped


def _theme(look: Look) -> Theme:
    colours = look.colours
    return Theme(
        "servedeck-light" if look.light else "servedeck",
        primary=colours["accent"],
        foreground=colours[""],
        background=colours["ground"],
        surface=colours["raised"],
        dark=not look.light,
    )


class DialogApp(App[None]):
    CSS_PATH = "console.tcss"
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, look: Look, simulated: bool) -> None:
        self.look, self._simulated = look, simulated
        super().__init__(ansi_color=not look.colour)
        self._dialog_turn = asyncio.Lock()

    def wear(self, look: Look) -> None:
        self.look = look
        self.register_theme(_theme(self.look))
        self.theme = _theme(self.look).name if self.look.colour else "ansi-dark"

    async def _dialog(self, dialog: Dialog) -> str | None:
        async with self._dialog_turn:
            self.push_screen(dialog)
            return await dialog.answer

    async def show(
        self, title: str, draw: Draw, keys: dict[str, str] | None = None, guarded: bool = False
    ) -> str | None:
        title += " (SIMULATED)" * self._simulated
        return await self._dialog(TextDialog(title, lambda: self.look, draw, keys or {}, guarded))

    async def ask_text(self, title: str, value: str = "", **options: Any) -> str | None:
        return await self._dialog(InputDialog(title, lambda: self.look, value, **options))

    async def choose(self, title: str, choices: dict[str, str]) -> str | None:
        return await self._dialog(ChoiceDialog(title, lambda: self.look, choices))

    async def trust_host(self, host: str, fingerprint: str) -> bool:
        text = (
            f"This host's key is not known:\n{fingerprint}\nTrust it only if that "
            "is the fingerprint that its owner gave you."
        )
        return bool(
            await self.show(
                f"Trust {host}?", lambda width: wrapped(text, width), {"y": "trust and remember"}, guarded=True
            )
        )

    async def ask(self, host: str, prompt: str, secret: bool) -> str | None:
        with self._context():  # a key's passphrase is asked for from outside the app's own tasks
            return await self.ask_text(
                f"Log in to {host}", advise=lambda _, width: wrapped(prompt, width), secret=secret
            )
