"""A list with a highlighted row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from textual import events
from textual.message import Message

from servedeck.tui.render.text import Line, fit, selected
from servedeck.tui.widgets.text_view import TextView


class RowList(TextView):
    """The highlight stays on its row when rows come, go or change places.

    Textual's DataTable repaints all of itself for one changed cell, and its text cannot be selected.
    """

    heading_rows = 1

    @dataclass
    class Moved(Message):
        """The operator has highlighted another row."""

        row_key: Any = None
        """The row that was moved to. The highlight itself may have moved again by the time this is handled."""

    class Opened(Message):
        """The operator has double-clicked the highlighted row."""

    def __init__(self, title: str, id: str | None = None) -> None:
        super().__init__(title, id, focusable=True)
        self.cursor = 0
        self.shows_cursor = True
        self.row_keys: Sequence[Any] = ()

    def set_row_keys(self, keys: Sequence[Any]) -> None:
        """A key identifies each row, so that the highlight can follow it."""
        if keys == self.row_keys:
            return
        highlighted = self.row_keys[self.cursor] if self.row_keys else None
        self.row_keys = keys
        self.highlight(keys.index(highlighted) if highlighted in keys else self.cursor)

    def highlight(self, row: int) -> None:
        row = max(0, min(row, len(self.row_keys) - 1))
        if row != self.cursor:
            self.cursor = row
            self.reveal_cursor()
            self.call_after_refresh(self.reveal_cursor)  # the rows may not be laid out yet
            self.repaint_changes()

    @property
    def page_rows(self) -> int:
        return max(1, self.size.height - self.heading_rows)

    def reveal_cursor(self) -> None:
        top = min(self.cursor, max(self.scroll_offset.y, self.cursor - self.page_rows + 1))
        self.scroll_to(y=top, animate=False, force=True)  # its scrollbar may be yet to come

    def on_resize(self) -> None:
        self.call_after_refresh(self.reveal_cursor)

    def line_at(self, index: int) -> Line:
        line = super().line_at(index)
        if self.shows_cursor and self.row_keys and index - self.heading_rows == self.cursor:
            return selected(fit(line, self.size.width))
        return line

    def move_to(self, row: int) -> None:
        self.highlight(row)
        self.reveal_cursor()
        self.post_message(self.Moved(self.row_keys[self.cursor] if self.row_keys else None))

    def action_scroll_up(self) -> None:
        self.move_to(self.cursor - 1)

    def action_scroll_down(self) -> None:
        self.move_to(self.cursor + 1)

    def action_page_up(self) -> None:
        self.move_to(self.cursor - self.page_rows)

    def action_page_down(self) -> None:
        self.move_to(self.cursor + self.page_rows)

    def action_scroll_home(self) -> None:
        self.move_to(0)

    def action_scroll_end(self) -> None:
        self.move_to(len(self.row_keys))

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is None or offset.y < self.heading_rows or self.text_selection:
            return
        row = self.index_of_row(offset.y) - self.heading_rows
        if row < len(self.row_keys):
            event.prevent_default()  # a double click would select all text
            self.move_to(row)
            if event.chain == 2:
                self.post_message(self.Opened())
