"""The --export option."""

import os
from collections.abc import Callable
from pathlib import Path

import click

from servedeck.backends.operations.exports import check_destination
from servedeck.tui.cli.shared_options import F


def export_option_for(formats: tuple[str, ...], name: str = "--export", help: str = "") -> Callable[[F], F]:
    def checked(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
        """A file that cannot be written is refused before the work, not after it."""
        if path is None:
            return None
        folder = Path(os.path.realpath(path)).parent
        if path.suffix not in formats or not os.path.isdir(path.parent):
            raise click.BadParameter(f"name a file in an existing folder that ends in {', '.join(formats)}")
        check_destination(path)
        if not os.access(folder, os.W_OK):
            raise click.BadParameter(f"cannot write in {folder}")
        return path

    return click.option(
        name,
        type=click.Path(dir_okay=False, path_type=Path),
        callback=checked,
        help=help or f"Also write a {', '.join(formats[:-1])} or {formats[-1]} file.",
    )
