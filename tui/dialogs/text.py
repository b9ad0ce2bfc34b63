"""A dialog that shows lines and waits for a key."""

import math
import time
from collections.abc import Callable, Sequence

from textual import events
from textual.app import ComposeResult

from servedeck.tui.dialogs.base import Dialog
from servedeck.tui.render.text import Line
from servedeck.tui.widgets.key_bar import Hint, KeyBar
from servedeck.tui.widgets.text_view import TextView

Draw = Callable[[int], list[Line]]
GUARD_S = 0.5
"""On a shared keyboard, a key meant for something else must not confirm a plan that has just appeared."""
TOGGLE_KEY = "r"
_MOVING_KEYS = ("j", "k", "up", "down", "pageup", "pagedown", "home", "end")


class TextDialog(Dialog):
    """Its result is the one of `keys` that was pressed.

    A guarded one ignores those keys for `GUARD_S` after it opens, and again after any stray key.
    """

    def __init__(
        self, heading: str, draw: Draw, keys: dict[str, str], guarded: bool, toggles: Sequence[str] = ()
    ) -> None:
        super().__init__(heading)
        self.keys = keys
        self.guarded = guarded
        self.toggles = toggles
        """Keys that confirm nothing: the plan is changed and shown again. So they need not wait."""
        self.armed_at = math.inf  # until it is on screen
        self._text = TextView(id="text", focusable=True)
        self._draw = draw

    def compose(self) -> ComposeResult:
        with self.frame():
            yield self._text
            yield KeyBar()

    def on_mount(self) -> None:
        self._text.show(self._draw)
        leaving = Hint("escape", "cancel" if self.guarded else "close", is_essential=True)
        self.query_one(KeyBar).show_hints(*(Hint(key, label) for key, label in self.keys.items()), leaving)
        self.armed_at = time.monotonic() + GUARD_S

    @property
    def is_armed(self) -> bool:
        return time.monotonic() >= self.armed_at

    def on_key(self, event: events.Key) -> None:
        key = event.key
        if key in self.keys:
            if self.is_armed or not self.guarded or key in self.toggles:
                self.close(key)
        elif key == "q" or (key == "n" and self.guarded):
            self.close(None)
        elif key not in _MOVING_KEYS:  # somebody is typing, or pasting into a terminal that does not mark a paste
            self.armed_at = time.monotonic() + GUARD_S
        if key not in _MOVING_KEYS:
            event.stop()


class QuitDialog(TextDialog):
    """It is confirmed by q or ctrl+c, so that pressing either twice always quits."""

    def __init__(self, draw: Draw, offers_edits: bool) -> None:
        keys = {"q": "quit", "e": "show the edits"} if offers_edits else {"q": "quit"}
        super().__init__("Quit?", draw, keys, guarded=False)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "cancel"

    def on_key(self, event: events.Key) -> None:
        if event.key in ("escape", "n", "ctrl+c"):
            event.stop()
            self.close("q" if event.key == "ctrl+c" else None)
