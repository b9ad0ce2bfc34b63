"""Dialogs: one that shows lines and waits for a key, one that takes text, and one that offers a list."""

import asyncio
import math
import time
from collections.abc import Callable

from textual import events
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.fuzzy import Matcher
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList
from textual.widgets.option_list import Option

from servedeck.backends.engines.reading.lines import plain
from servedeck.profiles.errors import ServedeckError
from servedeck.tui.lines_view import LinesView
from servedeck.tui.render.look import Look
from servedeck.tui.render.text import Line, dim, ends, line, padded, wrapped

GUARD_S = 0.5
"""On a shared keyboard, a key meant for something else must not confirm a plan that has just appeared."""
TOGGLE_KEY = "r"
"""It confirms nothing: the plan is changed and shown again. So it need not wait."""
MOVES = {"j": 1, "down": 1, "k": -1, "up": -1, "pagedown": 15, "pageup": -15, "end": 10**9, "home": -(10**9)}


def key_hints(keys: dict[str, str]) -> Line:
    return [span for key, label in keys.items() for span in line((f" {key}", "key"), dim(f" {label} "))]


class Dialog(ModalScreen[None]):
    def __init__(self, title: str, look: Callable[[], Look]) -> None:
        super().__init__()
        self.heading, self.look = title, look
        self.opened = asyncio.Event()
        self.answer: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()

    def on_mount(self) -> None:
        for field in self.query(Field):
            self.set_focus(field)
        self.opened.set()

    def frame(self) -> Vertical:
        box = Vertical(classes="dialog" + " ascii" * (not self.look().unicode))
        box.border_title = Content(self.look().glyphs(plain(self.heading), ""))
        return box

    def close(self, result: str | None) -> None:
        if not self.answer.done():
            self.answer.set_result(result)
            self.dismiss()


class TextDialog(Dialog):
    """Its result is the key that was pressed, out of `keys`; None for escape."""

    def __init__(
        self,
        title: str,
        look: Callable[[], Look],
        draw: Callable[[int], list[Line]],
        keys: dict[str, str],
        guarded: bool,
    ) -> None:
        super().__init__(title, look)
        self.draw, self.keys, self.guarded = draw, keys, guarded
        self.top = 0
        self.armed_at = math.inf  # until it is on screen
        self.view = LinesView(self._lines, look, "raised")

    def compose(self) -> ComposeResult:
        with self.frame():
            yield self.view

    def on_mount(self) -> None:
        self.armed_at = time.monotonic() + GUARD_S

    @property
    def is_armed(self) -> bool:
        return time.monotonic() >= self.armed_at

    def _lines(self, width: int, height: int) -> list[Line]:
        rows = self.draw(width - 1)
        wanted = max(3, min(len(rows) + 2, self.size.height - 2))
        if wanted != height:
            self.view.styles.height = wanted
        self.top = max(0, min(self.top, len(rows) - (height - 2)))
        more = [dim(f"j k scroll {self.top + height - 2}/{len(rows)} ")] * (len(rows) > height - 2)
        hints = key_hints({**self.keys, "esc": "cancel" if self.guarded else "close"})
        return [*padded(rows[self.top :], height - 2), [], ends(hints, more, width)]

    def on_screen_resize(self) -> None:
        self.view.redraw()

    def _scroll_by(self, rows: int) -> None:
        self.top += rows
        self.view.redraw()

    def on_mouse_scroll_down(self) -> None:
        self._scroll_by(3)

    def on_mouse_scroll_up(self) -> None:
        self._scroll_by(-3)

    def on_key(self, event: events.Key) -> None:
        event.stop()
        key = event.character if event.is_printable and event.character else event.key
        if key in ("escape", "q", "ctrl+c") or (key == "n" and self.guarded):
            self.close(None)
        elif key in MOVES:
            self._scroll_by(MOVES[key])
        elif key in self.keys and (not self.guarded or self.is_armed or key == TOGGLE_KEY):
            self.close(key)
        elif key not in self.keys:  # somebody is typing, or pasting into a terminal that does not mark a paste
            self.armed_at = time.monotonic() + GUARD_S


class Field(Input):
    def on_mount(self) -> None:
        self.cursor_blink = False

    def _on_paste(self, event: events.Paste) -> None:
        """Keeps every line of a pasted command."""
        event.prevent_default()
        event.stop()
        self.replace(event.text.replace("\r", "\n").replace("\\\n", " ").strip().replace("\n", "; "), *self.selection)


class InputDialog(Dialog):
    """`advise` gives the lines under the field, and raises for text that cannot be taken."""

    def __init__(
        self,
        title: str,
        look: Callable[[], Look],
        value: str = "",
        advise: Callable[[str, int], list[Line]] = lambda text, width: [],
        complete: Callable[[str], str] | None = None,
        secret: bool = False,
        rows: int = 2,
    ) -> None:
        super().__init__(title, look)
        self.advise, self.complete = advise, complete
        self.field = Field(value, password=secret, compact=True)
        self.view = LinesView(self._lines, look, "raised")
        self.view.styles.height = rows + 1

    def compose(self) -> ComposeResult:
        with self.frame():
            yield self.field
            yield self.view

    def _advice(self, width: int) -> tuple[list[Line], bool]:
        try:
            return self.advise(self.field.value, width), True
        except ServedeckError as error:
            return wrapped(str(error), width, "bad"), False

    def _lines(self, width: int, height: int) -> list[Line]:
        hints = {"enter": "accept", **({"tab": "complete"} if self.complete else {}), "esc": "cancel"}
        return [*padded(self._advice(width)[0], height - 1), key_hints(hints)]

    def on_input_changed(self) -> None:
        self.view.redraw()

    def on_key(self, event: events.Key) -> None:
        if event.key in ("escape", "ctrl+c"):
            event.stop()
            self.close(None)
        elif event.key == "enter" and self._advice(80)[1]:
            event.stop()
            self.close(self.field.value)
        elif event.key == "tab" and self.complete:
            event.stop()
            self.field.value = self.complete(self.field.value)
            self.field.action_end()


class ChoiceDialog(Dialog):
    """Typing narrows the list. Its result is the chosen entry's key."""

    def __init__(self, title: str, look: Callable[[], Look], choices: dict[str, str]) -> None:
        super().__init__(title, look)
        self.choices = choices
        self.list = OptionList(compact=True)
        self.list.can_focus = False

    def compose(self) -> ComposeResult:
        with self.frame():
            yield Field(placeholder="type to filter; arrows move; enter chooses; esc cancels", compact=True)
            yield self.list

    def on_mount(self) -> None:
        self._offer("")

    def _offer(self, typed: str) -> None:
        matcher = Matcher(typed)
        scores = {
            key: 1000 * (typed.lower() in text.lower()) + matcher.match(text) if typed else 1
            for key, text in self.choices.items()
        }
        keys = sorted((key for key, score in scores.items() if score), key=lambda key: -scores[key])
        self.list.set_options(Option(Content(self.look().glyphs(plain(self.choices[key]), "")), key) for key in keys)
        self.list.highlighted = 0 if keys else None

    def on_input_changed(self, event: Input.Changed) -> None:
        self._offer(event.value)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.close(event.option.id)

    def on_key(self, event: events.Key) -> None:
        if event.key in ("escape", "ctrl+c"):
            event.stop()
            self.close(None)
        elif event.key == "enter" and self.list.highlighted_option:
            event.stop()
            self.close(self.list.highlighted_option.id)
        elif event.key in ("down", "up"):
            (self.list.action_cursor_down if event.key == "down" else self.list.action_cursor_up)()
