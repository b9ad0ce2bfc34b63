"""Which of a found server's variables a new launch must be given."""

from __future__ import annotations

import os
import re

from servedeck.backends.protocol.variables import LOGIN_VARIABLES

_SET_ON_PURPOSE = re.compile(r"XDG_(CACHE|CONFIG|DATA|STATE)_HOME|LC_\w+|USER")
"""Login variables that count as set on purpose. systemd sets USER itself, so a unit's is dropped earlier."""


def own_variables(env: dict[str, str], inherited: dict[str, str]) -> list[str]:
    """The names of the variables that somebody set for a server, as against those that it got automatically."""

    def is_automatic(name: str, value: str) -> bool:
        if name == "HOME":
            return value in ("/", "/root", os.path.expanduser("~"))
        if name in ("HOSTNAME", "container"):
            return True
        return bool(LOGIN_VARIABLES.fullmatch(name)) and not _SET_ON_PURPOSE.fullmatch(name)

    return [name for name, value in env.items() if inherited.get(name) != value and not is_automatic(name, value)]
