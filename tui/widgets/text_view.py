"""The widget that lines are drawn with. It repaints only what has changed, and its text can be selected."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVarTuple

from rich.segment import Segment
from textual.binding import Binding
from textual.content import Content
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.selection import Selection
from textual.strip import Strip
from textual.style import Style

from servedeck.tui.render.look import Look
from servedeck.tui.render.text import Line, as_text, fit, length, wrapped
from servedeck.tui.widgets.reused_lines import ReusesLines

if TYPE_CHECKING:
    from servedeck.tui.dialog_app import DialogApp

State = TypeVarTuple("State")
SCROLLBAR_WIDTH = 1
"""This much is always kept free, so that text does not move when a scrollbar appears."""


def content_of(spans: Line, look: Look) -> Content:
    """For Textual's own widgets, which would read a `str` as markup."""
    parts = []
    for text, name in fit(spans, length(spans)):
        style = Style.from_rich_style(look.style(name, "ground"))
        parts.append(Content.styled(look.glyphs(text, name), Style(foreground=style.foreground, bold=bool(style.bold))))
    return Content("").join(parts)


def _changed_width(old: Line, new: Line) -> int:
    """Up to the last part that differs. Textual sends a line from its start, so figures that change come first."""
    same = 0
    while same < min(len(old), len(new)) and old[-1 - same] == new[-1 - same]:
        same += 1
    return length(new[: len(new) - same])


class TextView(ScrollView, ReusesLines, can_focus=False):
    """With a title it is a bordered panel."""

    BINDINGS = [Binding("j", "scroll_down", show=False), Binding("k", "scroll_up", show=False)]
    app: "DialogApp"
    ground = "ground"
    heading_rows = 0
    """How many of the first lines stay in place when it scrolls."""

    def __init__(self, title: str = "", id: str | None = None, focusable: bool = False) -> None:
        super().__init__(id=id, classes="panel" if title else None)
        self.can_focus = focusable
        self.auto_links = False
        self.lines: Sequence[Line] = []
        self._draw: Callable[..., Sequence[Line]] = lambda width: []
        self._drawn_from: tuple[Any, ...] = ()
        self._is_painting = False
        self._laid_out_width = 0
        self._drawn_size: Size | None = None
        self._painted: dict[int, tuple[Line, Line]] = {}
        """By row on screen: the line, and the same fitted to the width."""
        self._titles: tuple[object, ...] = ()
        if title:
            self.border_title = Content(title)

    def show(self, draw: Callable[[*State, int], Sequence[Line]], *state: *State) -> None:
        """`draw` gets the state and a width. With the same state as before, nothing is drawn again."""
        if state and draw == self._draw and state == self._drawn_from:
            return
        self._draw = draw
        self._drawn_from = state
        self.redraw()

    def set_titles(self, title: str, subtitle: Line | None = None) -> None:
        look = self.app.look
        if (title, subtitle, look) != self._titles:
            self._titles = (title, subtitle, look)
            self.border_title = content_of([(title, "title")], look)
            self.border_subtitle = content_of(subtitle, look) if subtitle else ""

    def draw_lines(self, width: int) -> Sequence[Line]:
        return self._draw(*self._drawn_from, width)

    def _lines_or_error(self, width: int) -> Sequence[Line]:
        try:
            return self.draw_lines(max(1, width - SCROLLBAR_WIDTH))
        except Exception as error:  # a fault in one panel must not end the console
            return wrapped(self.app.note_drawing_error(error), width, "bad")

    def redraw(self) -> None:
        """A hidden view is drawn when it gets its room. One without lines has no height, and must ask for it."""
        size = self.size
        if size.width or (self._laid_out_width and not self.lines):
            self._draw_at(size)
            self.repaint_changes()
        elif self._drawn_size is not None:
            self._drawn_size = None
            self.refresh(layout=True)

    def _draw_at(self, size: Size) -> None:
        if size != self._drawn_size:
            self._painted.clear()
        self.lines = self._lines_or_error(size.width or self._laid_out_width)
        self._drawn_size = size
        self.virtual_size = Size(0, len(self.lines))

    def repaint_changes(self) -> None:
        width = self.size.width
        regions = []
        top = self.scroll_offset.y
        for y, (old, old_fitted) in self._painted.items():
            new = self.line_at(y if y < self.heading_rows else y + top)
            if new != old:
                regions.append(Region(0, y, max(1, _changed_width(old_fitted, fit(new, width))), 1))
        if regions:
            self.refresh(*regions)

    def render_anew(self, crop: Region) -> list[Strip]:
        """The Resize event comes only after the first frame at a new size."""
        if self._drawn_size != self.size:
            self._draw_at(self.size)
        self._is_painting = True
        try:
            return super().render_anew(crop)
        finally:
            self._is_painting = False

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        self._laid_out_width = width
        return len(self._lines_or_error(width))

    def watch_show_vertical_scrollbar(self, is_shown: bool) -> None:
        """Textual moves the thumb only while it is shown, and a list can scroll before that."""
        if is_shown:
            self.vertical_scrollbar.position = self.scroll_y

    def index_of_row(self, y: int) -> int:
        return y if y < self.heading_rows else y + self.scroll_offset.y

    def line_at(self, index: int) -> Line:
        return self.lines[index] if index < len(self.lines) else []

    def render_line(self, y: int) -> Strip:
        look = self.app.look
        width = self.size.width
        index = self.index_of_row(y)
        line = self.line_at(index)
        fitted = fit(line, width)
        if self._is_painting:
            self._painted[y] = (line, fitted)
        if self.text_selection and (span := self.text_selection.get_span(index)):
            fitted = _with_selection(fitted, *span)
        segments = [Segment(look.glyphs(text, name), look.style(name, self.ground)) for text, name in fitted if text]
        strip = Strip(segments, width).simplify()
        # Textual asks for a line by itself to find the text under the mouse. Only then are the costly offsets needed.
        return strip if self._is_painting else strip.apply_offsets(0, index)

    def get_selection(self, selection: Selection) -> tuple[str, str] | None:
        first = selection.start.y if selection.start else 0
        last = selection.end.y if selection.end else len(self.lines) - 1
        rows = []
        for index in range(first, min(last + 1, len(self.lines))):
            start, end = selection.get_span(index) or (0, 0)
            spans = self.lines[index]
            text = as_text([fit(spans, length(spans))])
            rows.append(text[start:] if end == -1 else text[start:end])
        return "\n".join(rows), "\n"

    def selection_updated(self, selection: Selection | None) -> None:
        self.refresh()


class TailView(TextView):
    """Shows as many of its last lines as there is room for."""

    def draw_lines(self, width: int) -> Sequence[Line]:
        return super().draw_lines(width)[-max(1, self.size.height) :]


def _with_selection(spans: Line, start: int, end: int) -> Line:
    """`start` and `end` count characters, and an end of -1 is the line's."""
    marked = []
    position = 0
    for text, style in spans:
        first = max(0, start - position)
        last = len(text) if end == -1 else max(first, end - position)
        marked += [(text[:first], style), (text[first:last], "accent+badge"), (text[last:], style)]
        position += len(text)
    return marked
