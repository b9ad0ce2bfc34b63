"""The --export option of the measuring commands."""

import os
from pathlib import Path

import click

from servedeck.backends.measure.export import FORMATS, check_destination


def _checked(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """Before the measurement, not after it."""
    if path is None:
        return None
    folder = Path(os.path.realpath(path)).parent
    if path.suffix not in FORMATS or not os.path.isdir(path.parent):
        raise click.BadParameter(f"name a file in an existing folder that ends in {', '.join(FORMATS)}")
    check_destination(path)
    if not os.access(folder, os.W_OK):
        raise click.BadParameter(f"cannot write in {folder}")
    return path


export_option = click.option(
    "--export",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_checked,
    help="Also write a .json, .csv or .md file.",
)
