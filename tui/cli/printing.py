"""A command's output: results on stdout, and progress on stderr."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from servedeck.profiles.text import json_text, visible

if TYPE_CHECKING:
    from servedeck.tui.render.look import Look
    from servedeck.tui.render.text import Line

Draw = Callable[[int], "list[Line]"]


def terminal_look(stream: Any) -> "Look":
    """Read before Textual starts, which takes NO_COLOR out of the environment."""
    from servedeck.tui.render.look import Look

    locale = os.environ.get("LC_ALL") or os.environ.get("LANG") or "UTF-8"
    unicode = "utf" in (stream.encoding or "").lower() and "utf" in locale.lower()
    colour = not os.environ.get("NO_COLOR") and stream.isatty()
    return Look(colour, unicode, os.environ.get("SERVEDECK_THEME") == "light")


def show(draw: Draw, err: bool = False) -> None:
    """Prints styled lines, drawn for the terminal's width."""
    stream = sys.stderr if err else sys.stdout
    look = terminal_look(stream)
    for row in draw(min(140, shutil.get_terminal_size((120, 24)).columns)):
        parts = []
        for text, style in row:
            shown = look.glyphs(visible(text.replace("\n", " ").replace("\t", "    ")), style)
            parts.append(look.style(style, None).render(shown) if look.colour else shown)
        click.echo("".join(parts).rstrip(), err=err)


def say(text: str) -> None:
    """Prints progress or a remark, on stderr."""
    with contextlib.suppress(OSError):  # the terminal may have closed under a restart that must be seen through
        click.echo(visible(text), err=True)


def emit_json(document: dict[str, Any]) -> None:
    click.echo(json_text(document))


def emit(as_json: bool, document: dict[str, Any], draw: Draw) -> None:
    """Prints a command's result, as JSON or as lines."""
    if as_json:
        emit_json(document)
    else:
        show(draw)


class SayIfNew:
    """Says a line only when it differs from the last one with the same key."""

    def __init__(self) -> None:
        self._last: dict[object, str] = {}

    def __call__(self, text: str, key: object = None) -> None:
        if self._last.get(key) != text:
            self._last[key] = text
            say(text)
