"""A row of keys that can be clicked: the tabs, the footer, and the keys of a dialog."""

from dataclasses import dataclass

from textual import events

from servedeck.tui.keymap import key_name
from servedeck.tui.render.text import Line, dim, length
from servedeck.tui.widgets.text_view import TextView


@dataclass(frozen=True)
class Hint:
    key: str
    label: str
    is_current: bool = False
    is_essential: bool = False
    """Others give way to it where the row is too narrow."""

    @property
    def spans(self) -> Line:
        name = key_name(self.key)
        if self.is_current:
            return [(f" {name} {self.label}".rstrip() + " ", "accent+badge")]
        return [(f" {name}", "key"), dim(f" {self.label}".rstrip() + " ")]


def _fitting(hints: tuple[Hint, ...], width: int) -> list[Hint]:
    room = width - sum(length(hint.spans) for hint in hints if hint.is_essential)
    shown = []
    for hint in hints:
        if hint.is_essential:
            shown.append(hint)
        elif length(hint.spans) <= room:
            room -= length(hint.spans)
            shown.append(hint)
    return shown


class KeyBar(TextView):
    """A click is the same as the key. Unlike Textual's Footer, it keeps help and quit in sight on a narrow screen."""

    ALLOW_SELECT = False

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self._hints_shown: list[Hint] = []

    def show_hints(self, *hints: Hint) -> None:
        self.show(self._hint_lines, hints)

    def _hint_lines(self, hints: tuple[Hint, ...], width: int) -> list[Line]:
        self._hints_shown = _fitting(hints, width + 1)
        return [[span for hint in self._hints_shown for span in hint.spans]]

    def on_click(self, event: events.Click) -> None:
        edge = 0
        for hint in self._hints_shown:
            edge += length(hint.spans)
            if event.x < edge:
                self.app.simulate_key(hint.key)
                return


class Footer(KeyBar):
    ground = "raised"
