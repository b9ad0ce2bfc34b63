"""The widget that all live figures are drawn with. It repaints only what changed."""

from collections.abc import Callable

from rich.segment import Segment
from textual import events
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from servedeck.tui.painter import Painter
from servedeck.tui.render.look import Look
from servedeck.tui.render.text import Line, fit, padded


class LinesView(Widget):
    ALLOW_SELECT = False

    def __init__(
        self, draw: Callable[[int, int], list[Line]], look: Callable[[], Look], ground: str = "ground"
    ) -> None:
        super().__init__()
        self.draw, self.look, self.ground = draw, look, ground
        self.lines: list[Line] = []
        self._fitted: list[Line] = []
        self._shape: tuple[object, ...] = ()

    def on_resize(self, event: events.Resize) -> None:
        self.redraw()

    def redraw(self, write: Callable[[str], None] | None = None) -> None:
        """`write` goes straight to the terminal, and is given only while this view fills it."""
        (width, height), look = self.size, self.look()
        if not width:
            return
        before, self.lines = self.lines, padded(self.draw(width, height), height)
        if self._shape != (width, height, look):
            self._shape, self._fitted = (width, height, look), [fit(line, width) for line in self.lines]
            self.refresh()
            return
        painter = Painter(look, self.ground, self.app.console.color_system, width)
        for y, (old, new) in enumerate(zip(before, self.lines, strict=True)):
            if old != new:
                drawn, self._fitted[y] = self._fitted[y], fit(new, width)
                if write:
                    painter.change(y, drawn, self._fitted[y])
                else:
                    self.refresh(Region(0, y, width, 1))
        if write and (changes := painter.finish()):
            write(changes)

    def render_line(self, y: int) -> Strip:
        if y >= len(self._fitted):
            return Strip.blank(self.size.width)
        look = self.look()
        spans = [
            Segment(look.glyphs(text, style), look.style(style, self.ground)) for text, style in self._fitted[y] if text
        ]
        return Strip(spans).simplify()

    def render_lines(self, crop: Region) -> list[Strip]:
        """It has no border or padding, so Textual's per-line styling can be skipped."""
        return [self.render_line(y).crop(crop.x, crop.right) for y in crop.line_range]
