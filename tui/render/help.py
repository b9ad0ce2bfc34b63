"""The help screen."""

from collections.abc import Sequence

from servedeck.tui.keymap import EVERYWHERE, OF_PANE, PANES, Key, PaneName
from servedeck.tui.render.text import Line, rule, wrapped


def _key_lines(name: str, text: str, width: int) -> list[Line]:
    return wrapped(text, width, lead=(f" {name:<7}", "key"))


def _section(title: str, keys: Sequence[Key], readonly: bool, width: int) -> list[Line]:
    offered = [key for key in keys if not (readonly and key.changes)]
    rows = [row for key in offered for row in _key_lines(key.name, key.help, width)]
    return [rule(title, width), *rows, []] if rows else []


def help_lines(current: PaneName, readonly: bool, width: int) -> list[Line]:
    """The keys of the pane in view come first."""
    rows = _section(f"{current} pane", OF_PANE[current], readonly, width)
    rows += [
        rule("Moving", width),
        *_key_lines(f"0-{len(PANES) - 1}", f"Show a pane: {', '.join(PANES)}", width),
        *_key_lines("j k", "Move; also the arrows, the page keys and the mouse wheel", width),
        *_key_lines("mouse", "Click tabs, rows and keys; drag over text to copy it", width),
        [],
    ]
    rows += _section("Everywhere", EVERYWHERE, readonly, width)
    for pane in PANES:
        if pane != current:
            rows += _section(f"{pane} pane", OF_PANE[pane], readonly, width)
    return rows[:-1]
