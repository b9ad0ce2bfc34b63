"""How style names look: dark, light, or with letters in place of colour."""

import functools
from dataclasses import dataclass

from rich.style import Style

# From the 256-colour table, which is what tmux has by default.
DARK = {
    "": "#d0d0d0",
    "ground": "#121212",
    "raised": "#262626",
    "selected": "#3a3a3a",
    "dim": "#8a8a8a",
    "rule": "#4e4e4e",
    "title": "#d0d0d0",
    "accent": "#5fafd7",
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
    "accent": "#005faf",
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
_BOLD = ("title", "bad", "key", "strong")
_ASCII = str.maketrans("─│━╌…·›✓✗▸●→×▁▂▃▄▅▆▇█", "-|#.~.>+x>*>x__..oo##")


@dataclass(frozen=True)
class Look:
    colour: bool = True
    unicode: bool = True
    light: bool = False

    @property
    def colours(self) -> dict[str, str]:
        return LIGHT if self.light else DARK

    def glyphs(self, text: str, style: str) -> str:
        if not (self.colour and self.unicode) and (letter := LETTERS.get(style.partition("+")[0])):
            return letter * len(text)
        return text if self.unicode else text.translate(_ASCII).encode("ascii", "replace").decode()

    def style(self, name: str, ground: str | None) -> Style:
        """`ground` names the background. With none, the terminal's own colours are used."""
        return _style(self, name, ground)


_TERMINAL = {
    "accent": "cyan",
    "key": "cyan",
    "good": "green",
    "warn": "yellow",
    "bad": "red",
    "weights": "blue",
    "kv": "green",
}
_TERMINAL |= {"graphs": "magenta", "server": "cyan", "other": "yellow"}


@functools.cache
def _style(look: Look, full_name: str, ground: str | None) -> Style:
    name, _, marked = full_name.partition("+")
    bold, faint = name in _BOLD or None, name in ("dim", "rule", "free") or None
    if not look.colour:
        return Style(bold=bold, reverse=bool(marked) or None)
    if ground is None:
        return Style(color=_TERMINAL.get(name), bold=bold, dim=faint)
    colours = look.colours
    return Style(
        color=colours.get("accent" if name == "key" else name, colours[""]),
        bgcolor=colours[marked or ground],
        bold=bold,
    )
