"""Where a launch's programs run and its paths have their meaning."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from servedeck.backends.agent.background import run_command
from servedeck.backends.agent.installs.programs import find_program, find_python


@dataclass(frozen=True)
class Lookup:
    """What a site has for a command."""

    program: str | None
    python: str | None
    missing: list[str] = field(default_factory=list)
    """Of the paths that were asked about."""


class Site:
    """The node itself. A container has a subclass."""

    is_container = False
    image = ""
    """The digest of a container's image."""
    why_unavailable = ""
    """Why nothing can be run or looked at here yet."""

    def __init__(self, env: dict[str, str] | None = None, cwd: str = "~") -> None:
        self.env = dict(os.environ) if env is None else env
        """What a program inherits."""
        self.cwd = cwd

    @property
    def home(self) -> str:
        return os.path.expanduser("~")

    def folder(self, cwd: str) -> str:
        folder = cwd or self.cwd
        return self.home + folder[1:] if folder == "~" or folder.startswith("~/") else os.path.expanduser(folder)

    def node_path(self, path: str) -> str | None:
        """Where the node has a file of the site. None for one that only the site can see."""
        return path

    def run(self, argv: list[str], timeout: float, env: dict[str, str], cwd: str) -> tuple[int | None, str]:
        return run_command(argv, timeout, env, cwd)

    def look_up(self, name: str, python: str, env: dict[str, str], cwd: str, paths: list[str]) -> Lookup | None:
        """`python` is wanted in place of the program's own. None where the site cannot be looked at."""
        program = find_program(name, env, cwd)
        interpreter = None
        if python:
            interpreter = find_program(python, env, cwd)
        elif program:
            interpreter = find_python(program, env, cwd)
        return Lookup(program, interpreter, [path for path in paths if not os.path.exists(path)])


NODE = Site({})
"""For what needs no variables of its own."""
