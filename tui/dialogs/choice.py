"""A dialog that offers a list, which typing narrows."""

from textual.app import ComposeResult
from textual.binding import Binding
from textual.fuzzy import Matcher
from textual.widgets import Input, OptionList
from textual.widgets.option_list import Option

from servedeck.tui.dialogs.base import Dialog, Field
from servedeck.tui.widgets.key_bar import Hint, KeyBar
from servedeck.tui.widgets.text_view import content_of


class ChoiceDialog(Dialog):
    """Its result is the chosen entry's key."""

    BINDINGS = [Binding("down", "next_choice", show=False), Binding("up", "previous_choice", show=False)]

    def __init__(self, heading: str, choices: dict[str, str]) -> None:
        super().__init__(heading)
        self._choices = choices
        self._list = OptionList(compact=True)
        self._list.can_focus = False

    def compose(self) -> ComposeResult:
        with self.frame():
            yield Field(placeholder="Type to filter")
            yield self._list
            yield KeyBar()

    def on_mount(self) -> None:
        self.query_one(KeyBar).show_hints(Hint("enter", "choose"), Hint("escape", "cancel"))
        self._offer("")

    def _offer(self, typed: str) -> None:
        """Entries that hold the text as it was typed come before those that only have its letters."""
        matcher = Matcher(typed)
        exact = [key for key, text in self._choices.items() if typed.lower() in text.lower()]
        scores = {key: matcher.match(text) for key, text in self._choices.items() if key not in exact}
        loose = sorted((key for key in scores if scores[key]), key=lambda key: -scores[key])
        look = self.app.look
        self._list.set_options(Option(content_of([(self._choices[key], "")], look), key) for key in exact + loose)
        self._list.highlighted = 0 if exact or loose else None

    def on_input_changed(self, event: Input.Changed) -> None:
        self._offer(event.value)

    def on_input_submitted(self) -> None:
        if self._list.highlighted_option:
            self.close(self._list.highlighted_option.id)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.close(event.option.id)

    def action_next_choice(self) -> None:
        self._list.action_cursor_down()

    def action_previous_choice(self) -> None:
        self._list.action_cursor_up()
