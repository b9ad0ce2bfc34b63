"""Textual's themes for our looks, and the filter that draws everything in ASCII."""

from rich.segment import Segment
from textual.color import Color
from textual.filter import LineFilter
from textual.theme import Theme

from servedeck.tui.render.look import Look, in_ascii

COLOURLESS_THEME = "ansi-dark"


def theme_of(look: Look) -> Theme:
    colours = look.colours
    return Theme(
        "servedeck-light" if look.light else "servedeck",
        primary=colours["accent"],
        accent=colours["accent"],
        success=colours["good"],
        warning=colours["warn"],
        error=colours["bad"],
        foreground=colours[""],
        background=colours["ground"],
        surface=colours["raised"],
        panel=colours["selected"],
        dark=not look.light,
        variables={
            "border": colours["accent"],
            "border-blurred": colours["rule"],
            "text-muted": colours["dim"],
            "scrollbar": colours["rule"],
            "scrollbar-hover": colours["dim"],
            "scrollbar-active": colours["accent"],
            "scrollbar-background": colours["ground"],
            "scrollbar-background-hover": colours["ground"],
            "scrollbar-background-active": colours["ground"],
            "screen-selection-background": colours["accent"],
            "screen-selection-foreground": colours["ground"],
        },
    )


class AsciiFilter(LineFilter):
    """Reaches Textual's own borders and scrollbars too."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(_as_wide_in_ascii(segment), segment.style) for segment in segments]


def _as_wide_in_ascii(segment: Segment) -> str:
    return in_ascii(segment.text).ljust(segment.cell_length)[: segment.cell_length]
