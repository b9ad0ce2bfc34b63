"""How an engine is started, and how its process is recognised."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

PYTHON = r"(?:[^\x00]*/)?python[\d.]*t?\x00(?:-[a-ln-zA-Z]+\x00)*"
"""The start of a Python command line in /proc, where NUL ends each word."""


@dataclass(frozen=True)
class Program:
    """An engine's command, with the variables that it reads."""

    command: tuple[str, ...]
    entry: re.Pattern[str]
    """Matches the words before the flags, joined by NUL as in /proc."""
    default_port: int
    default_host: str = "127.0.0.1"
    package: str = ""
    worker: str = ""
    """Matches the first 15 characters of the processes that it cannot serve without."""
    port_variable: str = ""
    host_variable: str = ""
    key_variable: str = ""
    key_separator: str = ""
    """Separates several API keys in one value. Repeating the flag then adds keys."""
    drains_on_term: bool = False

    def split(self, argv: list[str], wrapper: Sequence[str] = ()) -> tuple[list[str], list[str]]:
        """A command line as the command and the words after it. Any words before the engine's are its wrapper.

        Behind a `wrapper` that hides the engine, even a short flag or a bare word is known to be the engine's.
        """
        end = self._command_length(argv, wrapper)
        return argv[:end], argv[end:]

    def _command_length(self, argv: list[str], wrapper: Sequence[str]) -> int:
        for start in range(len(argv)):
            entry = self.entry.match("\0".join(argv[start:]) + "\0")
            if entry:
                return start + entry[0].count("\0")
        for index, word in enumerate(argv):
            if word.startswith("--") or (wrapper and index == len(wrapper)):
                return index
        return len(argv)
