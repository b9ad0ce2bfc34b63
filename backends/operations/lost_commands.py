"""Refuses to launch or to import a server whose command line was gone before it was found."""

from collections.abc import Sequence

from servedeck.backends.protocol.engines import is_title
from servedeck.profiles.errors import InputError


def require_command(argv: Sequence[str]) -> None:
    if is_title(argv):
        raise InputError(
            f"It has renamed its process to {argv[0].strip()}, so its command and flags cannot be read.",
            "Import the script that started it with `servedeck profile import NAME --file`, or write a profile.",
        )
