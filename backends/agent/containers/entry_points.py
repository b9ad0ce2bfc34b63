"""Splits a command between an image's entry point and the words that follow it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.launchers import takes_flags


@dataclass(frozen=True)
class EntryPointSplit:
    """A command as a container gets it: an entry point, and the words that are passed to that."""

    entry_point: list[str]
    words: list[str]
    replaces_entry_point: bool = False

    @property
    def argv(self) -> list[str]:
        return [*self.entry_point, *self.words]


def is_engine(argv: list[str], engine: EngineTraits) -> bool:
    return bool(re.match(engine.process, "\0".join(argv) + "\0"))


def split_command(
    argv: list[str], entry_point: list[str] | None, entry_words: int, engine: EngineTraits
) -> EntryPointSplit:
    """`entry_point` is None if the profile clears it. The first `entry_words` of `argv` are a placeholder for it."""
    whole = EntryPointSplit(argv[:1], argv[1:], replaces_entry_point=True)
    if entry_point is None:
        return whole
    if entry_words and takes_flags(entry_point):
        return EntryPointSplit(entry_point, _flags_for(entry_point, argv[entry_words:], engine))
    if argv[: len(entry_point)] == entry_point:
        return EntryPointSplit(entry_point, argv[len(entry_point) :])
    if " " in argv[0]:  # a script, for an entry point that is a shell
        return EntryPointSplit(entry_point, argv)
    takes_no_command = is_engine(entry_point, engine) or bool(re.fullmatch(r"-l?c|(.*/)?(ba)?sh", entry_point[-1]))
    return whole if takes_no_command else EntryPointSplit(entry_point, argv)


def _flags_for(entry_point: list[str], words: list[str], engine: EngineTraits) -> list[str]:
    """Older images of vLLM start a module that takes the model only after its flag."""
    has_bare_model = bool(words) and not words[0].startswith("-")
    if has_bare_model and is_engine(entry_point, engine) and entry_point[-1] != "serve":
        return [f"--{engine.model_flags['model'][0]}", *words]
    return words
