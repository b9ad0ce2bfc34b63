"""Refuses to launch or import a server whose command line or container settings cannot be reproduced."""

from collections.abc import Sequence

from servedeck.backends.operations.importing import why_not_importable
from servedeck.backends.protocol.engines import is_title
from servedeck.backends.protocol.records import RunRecord
from servedeck.profiles.errors import InputError, RefusedError


def require_command(argv: Sequence[str]) -> None:
    if is_title(argv):
        raise InputError(
            f"It has renamed its process to {argv[0].strip()}, so its command and flags cannot be read.",
            "Import the script that started it with `servedeck profile import NAME --file`, or write a profile.",
        )


def require_importable(record: RunRecord) -> None:
    require_command(record.argv)
    if refusal := why_not_importable(record):
        raise RefusedError(refusal)
