"""Writes a launch as a line for a POSIX shell."""

import itertools
import shlex

from servedeck.backends.protocol.words import Word
from servedeck.profiles.model import VARIABLE_NAME
from servedeck.profiles.text import visible
from servedeck.profiles.values import snake


def command_line(cwd: str, env: dict[str, Word], argv: list[Word]) -> str:
    """A secret appears as the variable to set."""
    assignments = [f"{name}={_shell_word(value)}" for name, value in env.items()]
    line = " ".join([*assignments, *map(_shell_word, argv)])
    return f"cd {_shell_word(cwd)} && {line}" if cwd else line


def _is_printable(character: str) -> bool:
    return visible(character) == character and character != "\t"  # a pasted tab would start a completion


def _shell_quote(text: str) -> str:
    """What a terminal would act on is written by printf, since not every POSIX shell has $'...'."""
    pieces = []
    for printable, characters in itertools.groupby(text, _is_printable):
        piece = "".join(characters)
        if printable:
            pieces.append(shlex.quote(piece))
        else:
            octal = "".join(f"\\{byte:03o}" for byte in piece.encode(errors="surrogateescape"))
            pieces.append(f"\"$(printf '{octal}')\"")
    return "".join(pieces) or "''"


def _shell_word(word: Word) -> str:
    if isinstance(word, str):
        return f"~/{_shell_quote(word[2:])}" if word.startswith("~/") and len(word) > 2 else _shell_quote(word)
    if word.file is not None:
        return f'"$(cat {_shell_word(word.file)})"'
    prefix = _shell_quote(word.prefix) if word.prefix else ""
    name = word.env or snake(word.name.removeprefix("env.")).upper()
    if VARIABLE_NAME.fullmatch(name):
        return f'{prefix}"${name}"'
    return f'{prefix}"$(printenv {_shell_quote(name)})"'
