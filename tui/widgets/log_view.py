"""A list that follows its end until the operator moves up."""

from collections.abc import Sequence

from textual import events, on
from textual.actions import SkipAction
from textual.scrollbar import ScrollTo, ScrollUp

from servedeck.tui.render.text import Line, fit
from servedeck.tui.widgets.row_list import RowList
from servedeck.tui.widgets.text_view import SCROLLBAR_WIDTH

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

    def line_at(self, index: int) -> Line:
        """A long line ends in a mark that the scrollbar must not cover."""
        return fit(super().line_at(index), self.size.width - SCROLLBAR_WIDTH)

    def jump_to(self, row: int) -> None:
        self.is_following = False
        self.highlight(row)
        self._show_context()
        self.call_after_refresh(self._show_context)  # the rows may not be laid out yet

    def _show_context(self) -> None:
        above = min(ROWS_ABOVE_JUMP, self.page_rows // 2)
        self.scroll_to(y=max(0, self.cursor - above), animate=False, force=True)

    def move_to(self, row: int) -> None:
        """A key moves on from what is in sight, where the mouse has scrolled away from the highlight."""
        top = self.scroll_offset.y
        if abs(row - self.cursor) == 1 and not top <= self.cursor < top + self.page_rows:
            row = max(top, min(self.cursor, top + self.page_rows - 1))
        self.is_following = row >= len(self.row_keys)
        super().move_to(row)

    @on(events.MouseScrollUp)
    @on(ScrollUp)
    def _pause(self) -> None:
        if self.max_scroll_y:
            self.is_following = False
            self.post_message(self.Moved())

    @on(ScrollTo)
    def _follow_if_dragged_to_the_end(self, message: ScrollTo) -> None:
        self.is_following = (message.y or 0) >= self.max_scroll_y
        self.post_message(self.Moved())

    def on_mouse_scroll_down(self) -> None:
        if self.is_vertical_scroll_end:
            self.is_following = True
            self.post_message(self.Moved())

    def action_scroll_end(self) -> None:
        raise SkipAction()  # the pane's own key
