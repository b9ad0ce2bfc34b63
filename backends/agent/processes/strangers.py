"""The command line of a process on a GPU that is no server's, as it may leave the node."""

from __future__ import annotations

from typing import Iterable

from servedeck.backends.agent.processes import procs
from servedeck.backends.protocol import masking

MOST_CHARACTERS = 300


def command_of(pid: int, known_secrets: Iterable[masking.Mask]) -> str | None:
    """It is masked before it is cut, since half of a secret would not be recognised."""
    words = procs.argv(pid)[:MOST_CHARACTERS]
    env = procs.environ(pid) or {}
    own_secrets = [value for name, value in env.items() if masking.is_secret_variable(name, value)]
    masked = " ".join(masking.mask_any_program(words))
    command = " ".join(masking.mask_text(masked, [*own_secrets, *known_secrets]).split())
    if len(command) > MOST_CHARACTERS:
        return command[: MOST_CHARACTERS - 1] + "…"
    return command or None
