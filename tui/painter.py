"""Escape sequences for just the cells that changed. Textual would send each changed line again from its start."""

import functools
import itertools

from rich.color import ColorSystem
from rich.style import Style

from servedeck.tui.render.look import Look
from servedeck.tui.render.text import Line

Codes = tuple[str, str, str]
"""The terminal's attributes, foreground and background."""
BRIDGE = 6
"""Unchanged cells that are cheaper to send again than to jump over."""
_SYSTEMS = {"truecolor": ColorSystem.TRUECOLOR, "256": ColorSystem.EIGHT_BIT}


@functools.cache
def _codes(style: Style, system: str | None) -> Codes:
    colours = [
        ";".join(colour.downgrade(_SYSTEMS.get(system or "", ColorSystem.STANDARD)).get_ansi_codes(ahead))
        if colour
        else ""
        for colour, ahead in ((style.color, True), (style.bgcolor, False))
    ]
    return "0" + ";1" * bool(style.bold) + ";7" * bool(style.reverse), colours[0], colours[1]


def _runs(changed: list[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    for x in changed:
        if runs and x - runs[-1][1] <= BRIDGE:
            runs[-1][1] = x + 1
        else:
            runs.append([x, x + 1])
    return runs


class Painter:
    def __init__(self, look: Look, ground: str, system: str | None, width: int) -> None:
        self.look, self.ground, self.system, self.width = look, ground, system, width
        self.output: list[str] = []
        self.pen: Codes = ("", "", "")

    def change(self, y: int, old: Line, new: Line) -> None:
        """Both lines are fitted to the width."""
        (old_text, old_styles), (text, styles) = self._cells(old), self._cells(new)
        # With a wide or a combining character, a place in the text is not a column.
        aligned = len(text) == len(old_text) == self.width and _is_narrow(text) and _is_narrow(old_text)
        changed = [x for x in range(len(text)) if not aligned or text[x] != old_text[x] or styles[x] != old_styles[x]]
        for start, end in _runs(changed):
            self.output.append(f"\x1b[{y + 1};{start + 1}H")
            for style, same in itertools.groupby(styles[start:end]):
                count = len(list(same))
                self._write(text[start : start + count], style)
                start += count

    def _cells(self, line: Line) -> tuple[str, list[str]]:
        text, styles = "", []
        for raw, style in line:
            drawn = self.look.glyphs(raw, style)
            text += drawn
            styles += [style] * len(drawn)
        return text, styles

    def _write(self, text: str, style: str) -> None:
        wanted = _codes(self.look.style(style, self.ground), self.system)
        needed = wanted if wanted[0] != self.pen[0] else [w for w, p in zip(wanted, self.pen, strict=True) if w != p]
        self.output.append(f"\x1b[{';'.join(filter(None, needed))}m{text}" if needed else text)
        self.pen = wanted

    def finish(self) -> str:
        return "".join(self.output) + "\x1b[m" if self.output else ""


def _is_narrow(text: str) -> bool:
    return text.isascii() or max(text) < "\u2e80"
