"""What all dialogs share."""

import asyncio
from typing import TYPE_CHECKING

from textual import events
from textual.binding import Binding
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Input

from servedeck.tui.widgets.text_view import content_of

if TYPE_CHECKING:
    from servedeck.tui.dialog_app import DialogApp


class Dialog(ModalScreen[str | None]):
    """Its result is None where it was cancelled."""

    BINDINGS = [Binding("escape,ctrl+c", "cancel", "cancel", priority=True)]
    app: "DialogApp"

    def __init__(self, heading: str) -> None:
        super().__init__()
        self.heading = heading
        self._is_open = asyncio.Event()

    def frame(self) -> Vertical:
        box = Vertical(classes="dialog")
        box.border_title = content_of([(self.heading, "title")], self.app.look)
        return box

    def first_focus(self) -> Widget | None:
        return next((widget for widget in self.query(Widget) if widget.can_focus), None)

    def on_mount(self) -> None:
        self.set_focus(self.first_focus())
        self._is_open.set()

    async def wait_until_ready(self) -> None:
        """Holds the next key back until the dialog can take it."""
        await self._is_open.wait()

    def redraw(self) -> None:
        """Called on every update, for a dialog whose content depends on the nodes."""

    def close(self, result: str | None) -> None:
        if self.app.screen is self:
            self.dismiss(result)

    def action_cancel(self) -> None:
        self.close(None)


class Field(Input):
    def __init__(self, value: str = "", placeholder: str = "", password: bool = False) -> None:
        super().__init__(value, placeholder, password=password, compact=True)
        self.cursor_blink = False

    def on_mount(self) -> None:
        self.select_all()

    async def on_event(self, event: events.Event) -> None:
        """Keeps every line of a pasted command, where Input would take only the first."""
        if isinstance(event, events.Paste):
            event.text = event.text.replace("\r", "\n").replace("\\\n", " ").strip().replace("\n", "; ")
        await super().on_event(event)
