"""The launch that every reader produces, and the source that it reads."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from servedeck.profiles.importing.notes import Note


@dataclass(frozen=True)
class Launch:
    """A command that may start a server. Its texts can hold the marks of `unknowns.py`."""

    line: int
    words: list[str]
    """The command line, less what has been moved to `command`."""
    command: list[str] = field(default_factory=list)
    """The words before the engine's flags."""
    env: dict[str, str] = field(default_factory=dict)
    cwd: str = ""
    engine: str = ""
    """Empty unless an engine's own command was seen."""
    image: str = ""
    launcher: dict[str, Any] = field(default_factory=dict)
    """The keys of a profile's `[launcher]`."""
    in_container: bool = False
    follows_entry_point: bool = False
    """Whether the words are arguments for the entry point of the image or the service."""
    name: str = ""
    """What the file calls it, if anything."""
    is_alternative: bool = False
    """Whether it is in a branch that the script is not expected to take."""
    passed_if_set: frozenset[str] = frozenset()
    """Variables that are passed to a container by name alone, so that it lacks them if the host does."""
    loses_redirection: bool = False
    """Whether the script redirects its output to a file, which the profile will not do."""
    notes: tuple[Note, ...] = ()

    def noting(self, *notes: Note) -> Self:
        """A copy with further notes."""
        return replace(self, notes=(*self.notes, *notes))


@dataclass(frozen=True)
class EngineCommand:
    """Where an engine's own command stands among some words."""

    engine: str
    start: int
    end: int
    is_binary: bool = False
    """True if it is not a Python package, and so is not looked for in a virtual environment."""


@dataclass(frozen=True)
class Source:
    """The file that is being read, and what its readers share."""

    path: Path | None
    """Absolute. Pasted and piped text has none."""
    find_engine: Callable[[list[str]], EngineCommand | None]
    holds_secret: Callable[[str], bool]
    settings: set[tuple[str, str]] = field(default_factory=set)
    """Each variable that the file sets, with its value, so that a secret is known wherever it ends up."""

    @property
    def folder(self) -> str:
        return str(self.path.parent) if self.path else ""
