"""Splits a command that no shell reads, as Compose and llama-swap do."""

import shlex

from servedeck.profiles.errors import InputError

LONGEST_COMMAND = 128 << 10


def check_length(length: int, line: int) -> None:
    if length > LONGEST_COMMAND:
        raise InputError(f"line {line}: the command is longer than {LONGEST_COMMAND >> 10} KiB.")


def split_command(text: str, line: int) -> list[str]:
    """A backslash at the end of a line means nothing here, though people write it out of habit."""
    check_length(len(text), line)
    try:
        words = shlex.split(text.replace("\u00a0", " ").removesuffix("\\"))
    except ValueError:
        raise InputError(f"line {line}: a quote is never closed.") from None
    # Such a backslash escapes the space or line break after it, which becomes a word or sticks to the next flag.
    words = [word for word in words if not word.isspace()]
    return [word.lstrip() if word.lstrip().startswith("-") else word for word in words]
