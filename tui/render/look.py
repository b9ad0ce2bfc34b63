"""How style names look: dark, light, or with letters in place of colour."""

import functools
from dataclasses import dataclass

from rich.style import Style

# By style name. "" is plain text; "ground", "raised" and "selected" are backgrounds; "area", "upper" and "use" are the
# charts' series; and those from "weights" on are what GPU memory is used for.
# From the 256-colour table, which is what tmux has by default.
DARK = {
    "": "#d0d0d0",
    "ground": "#121212",
    "raised": "#262626",
    "selected": "#3a3a3a",
    "dim": "#8a8a8a",
    "rule": "#4e4e4e",
    "title": "#d0d0d0",
    "strong": "#eeeeee",
    "accent": "#5fafd7",
    "area": "#005f87",
    "upper": "#d787d7",
    "use": "#5fd7af",
    "good": "#87d787",
    "warn": "#ffaf5f",
    "bad": "#ff5f5f",
    "weights": "#5f87d7",
    "kv": "#5fd7af",
    "graphs": "#d787d7",
    "server": "#8787af",
    "other": "#d7875f",
    "free": "#303030",
}
LIGHT = {
    "": "#262626",
    "ground": "#ffffff",
    "raised": "#eeeeee",
    "selected": "#dadada",
    "dim": "#6c6c6c",
    "rule": "#bcbcbc",
    "title": "#262626",
    "strong": "#121212",
    "accent": "#005faf",
    "area": "#87afd7",
    "upper": "#af5faf",
    "use": "#00875f",
    "good": "#008700",
    "warn": "#af5f00",
    "bad": "#d70000",
    "weights": "#5f87d7",
    "kv": "#00af87",
    "graphs": "#af5faf",
    "server": "#8787af",
    "other": "#d7875f",
    "free": "#e4e4e4",
}
LETTERS = {"weights": "W", "kv": "K", "graphs": "g", "server": "s", "other": "o", "free": "."}
"""What a memory bar is drawn with where there is no colour."""
_BOLD = ("title", "bad", "key", "strong")
_TERMINAL_COLOURS = {
    "accent": "cyan",
    "key": "cyan",
    "good": "green",
    "warn": "yellow",
    "bad": "red",
    "weights": "blue",
    "kv": "green",
    "graphs": "magenta",
    "server": "cyan",
    "other": "yellow",
}
_ASCII_FOR = {
    "-": "─╌▔",
    "|": "│▏▎▊",
    "+": "╭╮╰╯┌┐└┘┤┬┴┼✓",
    "#": "━▇█▆",
    "o": "▄▅○",
    ".": "·▃",
    "_": "▁▂",
    "~": "…±",
    ">": "›▸→",
    "<": "←",
    "x": "✗×",
    "^": "▲",
    "v": "▼",
    '"': "“”",
    " ": "°",
    "*": "●★☆" + "".join(map(chr, range(0x2801, 0x2900))),
}
_ASCII = {ord(glyph): letter for letter, glyphs in _ASCII_FOR.items() for glyph in glyphs}


def in_ascii(text: str) -> str:
    return text if text.isascii() else text.translate(_ASCII).encode("ascii", "replace").decode()


@dataclass(frozen=True)
class Look:
    """What a terminal can show, and which theme the operator wants."""

    colour: bool = True
    unicode: bool = True
    light: bool = False

    @property
    def colours(self) -> dict[str, str]:
        return LIGHT if self.light else DARK

    def glyphs(self, text: str, style: str) -> str:
        if not (self.colour and self.unicode) and (letter := LETTERS.get(style.partition("+")[0])):
            return letter * len(text)
        return text if self.unicode else in_ascii(text)

    def style(self, name: str, ground: str | None) -> Style:
        """`ground` names the background. With none, the terminal's own colours are used.

        After a `+`, a name can give a background, or `badge`, which makes its own colour the background.
        """
        return _style(self, name, ground)


@functools.cache
def _style(look: Look, full_name: str, ground: str | None) -> Style:
    """To rich, None means "as inherited", where False would turn an attribute off."""
    name, _, mark = full_name.partition("+")
    bold = name in _BOLD or None
    if not look.colour:
        return Style(bold=bold, reverse=mark in ("selected", "badge") or None)
    if ground is None:
        return Style(color=_TERMINAL_COLOURS.get(name), bold=bold, dim=name in ("dim", "rule", "free") or None)
    colours = look.colours
    colour = colours["accent" if name == "key" else name]
    if mark == "badge":
        return Style(color=colours["ground"], bgcolor=colour, bold=True)
    return Style(color=colour, bgcolor=colours[mark or ground], bold=bold)
