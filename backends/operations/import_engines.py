"""Which engine an imported command starts, and where its flags begin."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import replace

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.registry import ENGINES
from servedeck.profiles.errors import InputError
from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.launch import EngineCommand, Launch
from servedeck.profiles.importing.notes import Note, Severity
from servedeck.profiles.values import flag_name, snake

_MOST_ENTRY_WORDS = 8
_INTERPRETER = re.compile(r"python[\d.]*|(ba|z|da)?sh|uv|uvx|conda|sudo")
_PROGRAM = re.compile(r"[\w.-]+|.*\.(sh|py)|\./[^/]*|.*/s?bin/[^/]*")
"""Matches a first word that is a program, and not a model."""


class UnknownEngineError(InputError):
    """The text has a command or flags, but does not show which engine they are for."""


def find_engine(words: list[str]) -> EngineCommand | None:
    for start in range(len(words)):
        tail = "\0".join(words[start : start + _MOST_ENTRY_WORDS]) + "\0"
        for engine in ENGINES.values():
            if entry := engine.program.entry.match(tail):
                end = start + entry[0].count("\0")
                # Behind another program, one word alone may be the name of a file or a service.
                if start == 0 or end - start > 1 or "".join(words[end : end + 1]).startswith("-"):
                    return EngineCommand(engine.name, start, end, not engine.program.package)
    return None


def has_flags(launch: Launch) -> bool:
    return any(re.match("--?[A-Za-z]", word) for word in launch.words)


def engine_of_flags(names: Iterable[str]) -> str:
    """The engine that knows the most of these flags. Empty for a tie."""
    flags = [flag_name(name) for name in names]
    scores = {engine.name: sum(_is_telltale(engine, flag) for flag in flags) for engine in ENGINES.values()}
    best, second, *_ = sorted(scores, key=lambda name: -scores[name])
    return best if scores[best] > scores[second] else ""


def _is_telltale(engine: Engine, flag: str) -> bool:
    if engine.flags.telltale_flags:
        return bool(engine.flags.telltale_flags.fullmatch(snake(flag)))
    return engine.flags.field(flag) in engine.flags.key_flags


def _engine_of_image(image: str) -> str:
    """The engine in an image's name. The last part of the name counts before its owner's."""
    path = re.sub(r"[:@][^/]*$", "", unknowns.MARK.sub("", image))
    for part in reversed(path.lower().split("/")):
        for engine in ENGINES.values():
            is_its_program = engine.program.command == (part,)
            if is_its_program or engine.name in re.sub("[._-]", "", part):
                return engine.name
    return ""


def _goes_to_entry_point(launch: Launch) -> bool:
    first = "".join(launch.words[:1])
    return launch.follows_entry_point and (first.startswith("-") or first == "serve" or not _PROGRAM.fullmatch(first))


def engine_shown_by(launch: Launch) -> str:
    """The engine that its command names; else, for a container, its image or flags; else its program's name."""
    if launch.engine:
        return launch.engine
    if _goes_to_entry_point(launch):
        flags = [word.partition("=")[0] for word in launch.words if word.startswith("-")]
        return _engine_of_image(launch.image) or engine_of_flags(flags)
    if not has_flags(launch):
        return ""
    program = posixpath.basename(launch.words[0])
    binaries = {engine.program.command[0]: name for name, engine in ENGINES.items() if not engine.program.package}
    renamed = [name for binary, name in binaries.items() if program.startswith(binary)]
    return renamed[0] if renamed else _engine_of_image(launch.image)


def with_engine(launch: Launch, engine: str) -> Launch:
    """Sets the launch's engine, and splits its words into the command and the flags."""
    if launch.engine:
        return launch
    words = launch.words
    title = ENGINES[engine].title
    if _goes_to_entry_point(launch):
        end = 1 if words[:1] == ["serve"] else 0
        is_plain = _engine_of_image(launch.image) == engine
        text = "" if is_plain else f"The image's entry point is taken to start {title}."
        if not words:
            text = f"It gives {title} no flags. Any that the image or a script in it adds are not in the profile."
        if not (launch.launcher or launch.in_container):
            words = words[end:]  # the engine's usual command stands in for the entry point
            end = 0
    elif words[0].startswith("-"):
        raise InputError("It has flags, but no command before them.")
    else:
        dash = "--" if _INTERPRETER.fullmatch(posixpath.basename(words[0])) else "-"
        end = next((position for position, word in enumerate(words) if word.startswith(dash)), len(words))
        text = f"{unknowns.shown(words[0])} is taken to start {title}, and to pass its flags on."
    split = replace(launch, engine=engine, command=[*launch.command, *words[:end]], words=words[end:])
    return split.noting(Note(Severity.GUESSED, launch.line, text)) if text else split
