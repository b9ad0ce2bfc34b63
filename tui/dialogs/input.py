"""A dialog that takes a line of text."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.widgets import Input

from servedeck.profiles.errors import ServedeckError
from servedeck.tui.dialogs.base import Dialog, Field
from servedeck.tui.render.text import Line, wrapped
from servedeck.tui.widgets.key_bar import Hint, KeyBar
from servedeck.tui.widgets.text_view import TextView

Advise = Callable[[str, int], list[Line]]
"""Gives the lines under the field, and raises for text that cannot be taken."""


@dataclass(frozen=True)
class Completion:
    text: str
    candidates: tuple[str, ...] = ()
    """What could follow, if that is not yet clear."""


Complete = Callable[[str], Awaitable[Completion]]


def completed(typed: str, candidates: list[str]) -> Completion:
    """As a shell does it: as far as all candidates agree."""
    if len(candidates) < 2:
        return Completion(candidates[0] if candidates else typed)
    names = tuple(candidate[candidate.rstrip("/").rfind("/") + 1 :] for candidate in candidates)
    return Completion(os.path.commonprefix(candidates), names)  # noqa: RUF071 (letter by letter)


class InputDialog(Dialog):
    BINDINGS = [Binding("tab", "complete", "complete", priority=True)]

    def __init__(
        self, heading: str, value: str, advise: Advise | None, complete: Complete | None, secret: bool
    ) -> None:
        super().__init__(heading)
        self.field = Field(value, password=secret)
        self._advise = advise
        self._complete = complete
        self._completion = Completion("")
        self._advice = TextView(id="advice")
        self._advice.display = advise is not None

    def compose(self) -> ComposeResult:
        with self.frame():
            yield self.field
            yield self._advice
            yield KeyBar()

    def on_mount(self) -> None:
        completing = [Hint("tab", "complete")] if self._complete else []
        self.query_one(KeyBar).show_hints(Hint("enter", "accept"), *completing, Hint("escape", "cancel"))
        self.redraw()

    def _advice_lines(self, width: int) -> list[Line]:
        if self._completion.candidates and self._completion.text == self.field.value:
            return wrapped("  ".join(self._completion.candidates), width, "accent")
        try:
            return self._advise(self.field.value, width) if self._advise else []
        except ServedeckError as error:
            return wrapped(str(error), width, "bad")

    @on(Input.Changed)
    def redraw(self) -> None:
        self._advice.show(self._advice_lines)

    def on_input_submitted(self) -> None:
        try:
            if self._advise:
                self._advise(self.field.value, self.size.width)
        except ServedeckError:
            self._completion = Completion("")
            self.redraw()
        else:
            self.close(self.field.value)

    async def action_complete(self) -> None:
        if self._complete:
            self._completion = await self._complete(self.field.value)
            self.field.value = self._completion.text
            self.field.action_end()
            self.redraw()
