"""A list that follows its end until the operator moves up."""

from collections.abc import Sequence

from textual.actions import SkipAction

from servedeck.tui.render.text import Line
from servedeck.tui.widgets.row_list import RowList

ROWS_ABOVE_JUMP = 6


class LogView(RowList):
    heading_rows = 0

    def __init__(self) -> None:
        super().__init__("Log", id="log")
        self.is_following = True

    def show_rows(self, count: int, lines: Sequence[Line]) -> None:
        self.row_keys = range(count)
        self.shows_cursor = not self.is_following
        self.cursor = max(0, count - 1 if self.is_following else min(self.cursor, count - 1))
        self.show(lambda width: lines)
        if self.is_following:
            self.reveal_cursor()

    def jump_to(self, row: int) -> None:
        self.is_following = False
        self.highlight(row)
        self.scroll_to(y=max(0, row - ROWS_ABOVE_JUMP), animate=False, force=True)
        self.reveal_cursor()

    def move_to(self, row: int) -> None:
        self.is_following = row >= len(self.row_keys)
        super().move_to(row)

    def _scrolled_by_mouse(self) -> None:
        """The highlight stays in sight, since keys act on it."""
        top = self.scroll_offset.y
        self.is_following = self.is_vertical_scroll_end
        self.cursor = max(top, min(self.cursor, top + self.page_rows - 1))
        self.post_message(self.Moved())

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        is_by_mouse = self.is_mouse_over and not (
            self.scroll_offset.y <= self.cursor < self.scroll_offset.y + self.page_rows
        )
        if is_by_mouse:
            self._scrolled_by_mouse()

    def action_scroll_end(self) -> None:
        raise SkipAction()  # the pane's own key
