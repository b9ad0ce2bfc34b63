"""A headline figure in large digits."""

import functools

from rich.segment import Segment
from rich.style import Style
from textual.renderables.digits import Digits

from servedeck.tui.render.headlines import Headline
from servedeck.tui.render.text import Line, dim
from servedeck.tui.widgets.text_view import TextView


@functools.lru_cache(maxsize=64)
def _large(number: str) -> list[str]:
    segments = Digits(number).render(Style(bold=True))
    return [segment.text for segment in segments if isinstance(segment, Segment) and segment.text != "\n"]


class Tile(TextView):
    def __init__(self) -> None:
        super().__init__("Figure")

    def show_headline(self, headline: Headline) -> None:
        self.set_titles(headline.title)
        self.show(self._headline_lines, headline)

    def _headline_lines(self, headline: Headline, width: int) -> list[Line]:
        is_large = self.app.look.unicode and Digits.get_width(headline.number) + len(headline.unit) + 2 <= width
        top, middle, bottom = _large(headline.number) if is_large else ("", "", headline.number)
        style = headline.style or "accent"
        return [
            [(f" {top}", style)],
            [(f" {middle}", style)],
            [(f" {bottom}", style), dim(f" {headline.unit}")],
            *([(f" {text}", caption_style)] for text, caption_style in headline.captions),
        ]
