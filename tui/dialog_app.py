"""An app that has a theme, and asks its questions in dialogs, one at a time."""

import asyncio
import contextlib
import traceback
from collections.abc import Awaitable, Sequence

from textual.app import App
from textual.filter import LineFilter

from servedeck.tui.dialogs.base import Dialog
from servedeck.tui.dialogs.choice import ChoiceDialog
from servedeck.tui.dialogs.input import Advise, Complete, InputDialog
from servedeck.tui.dialogs.text import TOGGLE_KEY, Draw, TextDialog
from servedeck.tui.render.look import Look
from servedeck.tui.render.text import wrapped
from servedeck.tui.themes import COLOURLESS_THEME, AsciiFilter, theme_of

COMING_DIALOG_S = 3
"""How long keys wait for a dialog. A node that does not answer must not take the keyboard with it."""
_ASCII_FILTER = AsciiFilter()


class DialogApp(App[None]):
    ENABLE_COMMAND_PALETTE = False  # it has a key of its own, since terminals in editors take ctrl+p

    def __init__(self, look: Look, simulated: bool) -> None:
        self.look = look
        self._simulated = simulated
        super().__init__(ansi_color=not look.colour)
        self.animation_level = "none"
        self.drawing_errors: dict[str, str] = {}
        """The message for each error in drawing, by where it was raised, so that each is reported once."""
        self._dialog_turn = asyncio.Lock()
        self._coming_dialog: asyncio.Event | None = None
        """Set once the dialog of `start_dialog` has opened, or the work that was to open it has ended."""
        self.apply_theme(look)

    def apply_theme(self, look: Look) -> None:
        self.look = look
        theme = theme_of(look)
        self.register_theme(theme)
        self.theme = theme.name if look.colour else COLOURLESS_THEME

    def get_line_filters(self) -> Sequence[LineFilter]:
        filters = super().get_line_filters()
        return filters if self.look.unicode else [*filters, _ASCII_FILTER]

    def note_drawing_error(self, error: Exception) -> str:
        """Saves a crash report, and returns the message to show in place of what could not be drawn."""
        from servedeck.tui.reports import drawing_error_message

        place = traceback.extract_tb(error.__traceback__)[-1]
        key = f"{type(error).__name__} in {place.name}, line {place.lineno}"
        if key not in self.drawing_errors:
            self.drawing_errors[key] = drawing_error_message(error)
        return self.drawing_errors[key]

    async def answer_to(self, dialog: Dialog) -> str | None:
        """Call it from a worker."""
        async with self._dialog_turn:
            if self._coming_dialog:
                self._coming_dialog.set()
            return await self.push_screen_wait(dialog)

    def start_dialog(self, work: Awaitable[None]) -> None:
        """For work that asks a node before it opens its dialog. Keys that are typed meanwhile wait for the dialog."""
        coming = self._coming_dialog = asyncio.Event()

        async def run() -> None:
            try:
                await work
            finally:
                coming.set()

        self.run_worker(run(), exit_on_error=False)

    async def wait_for_coming_dialog(self) -> None:
        if self._coming_dialog:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(COMING_DIALOG_S):
                    await self._coming_dialog.wait()
            self._coming_dialog = None

    async def show(self, title: str, draw: Draw, keys: dict[str, str] | None = None) -> str | None:
        """`keys` gives each key's label. Returns the key that was pressed, or None if the dialog was just closed."""
        return await self.answer_to(TextDialog(self._marked(title), draw, keys or {}, guarded=False))

    async def confirm(
        self, title: str, content: Draw | str, keys: dict[str, str], toggles: Sequence[str] = (TOGGLE_KEY,)
    ) -> str | None:
        """As `show`, but a key that is typed too early confirms nothing."""
        draw = content if callable(content) else lambda width: wrapped(content, width)
        return await self.answer_to(TextDialog(self._marked(title), draw, keys, guarded=True, toggles=toggles))

    def _marked(self, title: str) -> str:
        return f"{title} (SIMULATED)" if self._simulated else title

    async def ask_text(
        self,
        title: str,
        value: str = "",
        advise: Advise | None = None,
        complete: Complete | None = None,
        secret: bool = False,
    ) -> str | None:
        return await self.answer_to(InputDialog(title, value, advise, complete, secret))

    async def choose(self, title: str, choices: dict[str, str]) -> str | None:
        return await self.answer_to(ChoiceDialog(title, choices))

    # The transports' questions. They come from plain tasks, and a dialog must be awaited in a worker.

    async def trust_host(self, host: str, fingerprint: str) -> bool:
        text = (
            f"This host's key is not known:\n{fingerprint}\nTrust it only if that "
            "is the fingerprint that its owner gave you."
        )
        question = self.confirm(f"Trust {host}?", text, {"y": "trust and remember"})
        return bool(await self.run_worker(question).wait())

    async def ask(self, host: str, prompt: str, secret: bool) -> str | None:
        question = self.ask_text(f"Log in to {host}", advise=lambda _, width: wrapped(prompt, width), secret=secret)
        return await self.run_worker(question).wait()
