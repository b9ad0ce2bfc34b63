"""How an engine is started, and how its process is recognised."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from servedeck.backends.engines.catalog import CatalogSource
from servedeck.backends.protocol.engines import Settings

PYTHON = r"(?:[^\x00]*/)?python[\d.]*t?\x00(?:-[a-ln-zA-Z]+\x00)*"
"""The start of a Python command line in /proc, where NUL ends each word."""
FOLDER = r"(?:[^\x00]*/)?"
SCRIPT = rf"(?:{PYTHON})?{FOLDER}"
"""What comes before the name of a package's script, as it is typed or as /proc shows it."""


def serving_pattern(*commands: str, prints_and_exits: str = "") -> re.Pattern[str]:
    """A pattern for any of these commands, unless a flag such as --help makes it print something and exit."""
    flags = "|".join(filter(None, [r"-h|--help(?:=[^\x00]*)?|--version", prints_and_exits]))
    return re.compile(rf"(?:{'|'.join(commands)})(?!(?:[^\x00]*\x00)*?(?:{flags})\x00)")


@dataclass(frozen=True)
class CommandVariant:
    """What one of an engine's commands does differently from its usual one."""

    pattern: str = ""
    """Matches that command's words, joined by NUL as in /proc."""
    default_port: int | None = None
    default_host: str = ""
    takes_positional: bool = True
    implies: Settings = field(default_factory=dict)
    """Settings that follow from the command itself, with no flag."""
    catalog: CatalogSource | None = None
    why_no_catalog: str = ""
    """Why this command's flags cannot be checked."""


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
    """Matches the names of the worker processes that it needs to serve. Linux cuts a name to 15 characters."""
    port_variable: str = ""
    host_variable: str = ""
    key_variable: str = ""
    key_separator: str = ""
    """Separates several API keys in one value. Repeating the flag then adds keys."""
    drains_on_term: bool = False
    """Whether it finishes its requests after SIGTERM."""
    variants: tuple[CommandVariant, ...] = ()
    title: str = ""
    """Matches a server that has replaced its command line with a process title."""

    @property
    def process_pattern(self) -> str:
        return "|".join(filter(None, [self.entry.pattern, self.title]))

    def variant(self, argv: Sequence[str]) -> CommandVariant:
        """The variant of a command or a whole command line, even behind a wrapper such as `numactl`."""
        line = "\0".join(argv) + "\0"
        for variant in self.variants:
            if re.search(rf"(?:^|\x00)(?:{variant.pattern})", line):
                return variant
        return CommandVariant()

    def port_of(self, command: Sequence[str]) -> int:
        """The port that a command listens on if no flag or variable names one."""
        return self.variant(command).default_port or self.default_port

    def host_of(self, command: Sequence[str]) -> str:
        return self.variant(command).default_host or self.default_host

    def completed(self, program: str) -> list[str]:
        """The command that makes a program serve: the program, and `serve` if it needs that subcommand."""
        if self.entry.fullmatch(f"{program}\0serve\0"):
            return [program, "serve"]
        return [program]

    def split(self, argv: list[str], wrapper: Sequence[str] = ()) -> tuple[list[str], list[str]]:
        """Splits a command line into the command and the engine's arguments.

        Words in front of the engine's own command belong to the command. If no engine's command is in it, as with a
        start script, the arguments begin after `wrapper` or at the first long flag.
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
