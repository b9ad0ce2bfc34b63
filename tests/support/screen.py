"""What a Textual app has on its screen, as its widgets have rendered it."""

import io

from rich.console import Console
from rich.segment import Segments
from textual.errors import NoWidget
from textual.strip import Strip


def _painted_in_order(widget):
    yield widget
    for child in widget.displayed_children:
        yield from _painted_in_order(child)
    if widget.show_vertical_scrollbar:
        yield widget.vertical_scrollbar


def strips_of(screen):
    """Of a dialog, without what lies behind it."""
    width, height = screen.size
    rows = [Strip.blank(width) for _ in range(height)]
    for widget in _painted_in_order(screen):
        try:
            geometry = screen.find_widget(widget)
        except NoWidget:
            continue
        visible = geometry.visible_region.intersection(screen.size.region)
        if visible and widget.visible and widget is not screen:
            strips = widget.render_lines(visible.translate(-geometry.region.offset))
            for y, strip in zip(visible.line_range, strips, strict=False):
                middle = strip.adjust_cell_length(visible.width)
                rows[y] = Strip.join([rows[y].crop(0, visible.x), middle, rows[y].crop(visible.right, width)])
    return rows


def text_of(screen):
    return "\n".join(strip.text.rstrip() for strip in strips_of(screen))


def ansi_of(screen):
    """In 256 colours, as tmux gets it. `cat` shows it."""
    console = Console(
        file=io.StringIO(), force_terminal=True, color_system="256", no_color=False, width=screen.size.width
    )
    for strip in strips_of(screen):
        plain = Strip(
            [segment._replace(style=segment.style and segment.style.clear_meta_and_links()) for segment in strip]
        )
        console.print(Segments(plain.simplify()), crop=False)
        console.line()
    return console.file.getvalue()
