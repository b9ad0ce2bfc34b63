"""Spares the work of rendering a widget that has not changed."""

from typing import Self

from textual import containers
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget


class ReusesLines(Widget):
    """Keeps its rendered lines until it is refreshed.

    For one changed cell at the top and one at the bottom, Textual renders every widget between them again.
    That is half of an idle console's work, although it then sends none of it.
    It must not be the first base of a class, since Textual takes the default styles from that one.
    """

    _rendered: tuple[object, list[Strip]] | None = None

    def refresh(self, *regions: Region, repaint: bool = True, layout: bool = False, recompose: bool = False) -> Self:
        self._rendered = None
        return super().refresh(*regions, repaint=repaint, layout=layout, recompose=recompose)

    def notify_style_update(self) -> None:
        self._rendered = None
        super().notify_style_update()

    def render_anew(self, crop: Region) -> list[Strip]:
        return super().render_lines(crop)

    def render_lines(self, crop: Region) -> list[Strip]:
        wanted = (crop, self.outer_size)
        if self._rendered is None or self._rendered[0] != wanted:
            strips = self.render_anew(crop)
            self._rendered = (wanted, strips)
        return self._rendered[1]


class Row(containers.Horizontal, ReusesLines):
    pass


class Column(containers.Vertical, ReusesLines):
    pass
