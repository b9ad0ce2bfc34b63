"""Where a launch's programs run and its paths are resolved: on the node, or in a container."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from servedeck.backends.agent.background import run_command
from servedeck.backends.agent.installs.programs import find_program, find_python


@dataclass(frozen=True)
class Lookup:
    """The program and the Python that a site has for a command."""

    program: str | None
    python: str | None
    missing: list[str] = field(default_factory=list)
    """Those of the given paths that do not exist."""


class Site:
    """The node itself. A container has a subclass."""

    is_container = False
    image = ""
    """The digest of a container's image."""
    why_unavailable = ""
    """Why nothing can be run or examined here yet."""

    def __init__(self, env: dict[str, str] | None = None, cwd: str = "~") -> None:
        self.env = dict(os.environ) if env is None else env
        """The variables that a program inherits."""
        self.cwd = cwd

    @property
    def home(self) -> str:
        return os.path.expanduser("~")

    def folder(self, cwd: str) -> str:
        folder = cwd or self.cwd
        return self.home + folder[1:] if folder == "~" or folder.startswith("~/") else os.path.expanduser(folder)

    def node_path(self, path: str) -> str | None:
        """The path on the node of one of the site's files. None if only the site can see that file."""
        return path

    def run(self, argv: list[str], timeout: float, env: dict[str, str], cwd: str) -> tuple[int | None, str]:
        return run_command(argv, timeout, env, cwd)

    def look_up(self, name: str, python: str, env: dict[str, str], cwd: str, paths: list[str]) -> Lookup | None:
        """Finds a program and its interpreter, and checks `paths`.

        `python`, if given, is looked up in place of the program's own interpreter. Returns None if the site cannot be
        examined.
        """
        program = find_program(name, env, cwd)
        interpreter = None
        if python:
            interpreter = find_program(python, env, cwd)
        elif program:
            interpreter = find_python(program, env, cwd)
        return Lookup(program, interpreter, [path for path in paths if not os.path.exists(path)])


NODE = Site({})
"""The node, for callers that do not use the site's variables."""
