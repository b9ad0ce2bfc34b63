"""The words of a launch. A secret travels as a reference, which only the node resolves."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Union


@dataclass(frozen=True)
class SecretReference:
    """With no `env`, `file` or `value`, it is the value that an earlier run on the node had."""

    name: str
    """A flag's name, or `env.NAME`."""
    env: str | None = None
    file: str | None = None
    value: str | None = field(default=None, repr=False)
    prefix: str = ""
    """What stands before the secret in the same word."""


Word = Union[str, SecretReference]
