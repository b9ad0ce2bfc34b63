"""The words of a launch. A secret travels as a reference, which only the node resolves."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Union


@dataclass(frozen=True)
class SecretReference:
    """Where a secret comes from. With no `env`, `file` or `value`, it is taken from an earlier run on the node."""

    name: str
    """A flag's name, or `env.NAME`."""
    env: str | None = None
    file: str | None = None
    value: str | None = field(default=None, repr=False)
    prefix: str = ""
    """What stands before the secret in the same word."""


_VARIABLE = re.compile(r"\$\$|\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)\}", re.ASCII)


@dataclass(frozen=True)
class Expansion:
    """A variable's value that names other variables, as `/x:$PATH` does. `$$` is a dollar sign."""

    text: str

    def pieces(self) -> list[tuple[str, str]]:
        """Each stretch of plain text, with the name of the variable that follows it, if one does."""
        pieces = []
        position = 0
        for found in _VARIABLE.finditer(self.text):
            name = found[1] or found[2] or ""
            pieces.append((self.text[position : found.start()] + ("" if name else "$"), name))
            position = found.end()
        return [*pieces, (self.text[position:], "")]

    def value_of(self, name: str, inherited: dict[str, str]) -> str:
        """An empty entry in a search path would mean the working folder, so an unset variable leaves none."""
        value = "".join(text + inherited.get(variable, "") for text, variable in self.pieces())
        return ":".join(filter(None, value.split(":"))) if name.endswith("PATH") else value


Word = Union[str, SecretReference]
Variable = Union[str, SecretReference, Expansion]
