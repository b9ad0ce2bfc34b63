"""Profiles from launch files and pasted text. Nothing is executed, and what cannot be carried over is named."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.operations.import_config import from_config
from servedeck.backends.operations.import_engines import (
    UnknownEngineError,
    engine_shown_by,
    find_engine,
    has_flags,
    with_engine,
)
from servedeck.backends.operations.import_profile import holds_secret, model_of, profile_of
from servedeck.backends.operations.importing import Imported
from servedeck.backends.protocol.masking import mask_text
from servedeck.profiles.errors import InputError
from servedeck.profiles.files import read_text
from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.launch import Launch, Source
from servedeck.profiles.importing.notes import NOT_INCLUDED, Note, Severity, as_sentences
from servedeck.profiles.importing.pasted import code_blocks

MOST_NAMED = 30


class SeveralServersError(InputError):
    """The text starts several servers, and none of them was picked."""

    def __init__(self, problem: str, choices: dict[str, str]) -> None:
        named = [f"  {name}  {what}" for name, what in choices.items()]
        more = [f"  and {len(named) - MOST_NAMED:,} more"] if len(named) > MOST_NAMED else []
        super().__init__(problem, "\n".join(["Choose one with --pick:", *named[:MOST_NAMED], *more]))
        self.choices = choices


def from_file(path: Path, engine: str | None = None, pick: str | None = None) -> Imported:
    text = read_text(path)
    is_piped = path.parts[1:2] in (("dev",), ("proc",)) or not path.is_file()
    try:
        return from_text(text, engine, pick, None if is_piped else Path(os.path.abspath(path)))
    except SeveralServersError as error:
        raise SeveralServersError(f"{path}: {error.problem}", error.choices) from None
    except InputError as error:
        raise type(error)(f"{path}: {error.problem}", error.next_step) from None


def from_text(text: str, engine: str | None = None, pick: str | None = None, path: Path | None = None) -> Imported:
    """`engine` names the engine behind a wrapper that hides it. An engine's own command in the text overrides it."""
    from servedeck.profiles.importing.kinds import read_launches  # with it come YAML and the shell

    if engine is not None and engine not in ENGINES:
        raise InputError(f"There is no engine {engine}.", f"Choose from {', '.join(ENGINES)}.")
    source = Source(path, find_engine, holds_secret)
    blocks = code_blocks(text)
    launches = []
    errors = []
    for block in blocks:
        try:
            found = read_launches(block, source)
        except RecursionError:
            raise InputError("It is nested too deeply.") from None
        except InputError as error:
            errors.append(InputError(mask_text(error.problem), error.next_step))
            continue  # a page also shows output and other languages
        if found is None and len(blocks) == 1:
            return from_config(block, engine)
        launches += found or []
    if errors and not any(map(engine_shown_by, launches)):
        raise errors[0]
    unread = [Note(Severity.LEFT_OUT, 0, f"Another block could not be read: {error.problem}") for error in errors[:3]]
    return profile_of(_chosen(launches, engine, pick, source).noting(*unread), source)


def _chosen(launches: list[Launch], engine: str | None, pick: str | None, source: Source) -> Launch:
    launches = _without_repeats(launches)
    servers = [launch for launch in launches if engine_shown_by(launch) or (launch.name and launch.name == pick)]
    servers = servers or [launch for launch in launches if has_flags(launch)]
    servers = servers or [launch for launch in launches if launch.words]
    unread = as_sentences(note for launch in launches[:1] for note in launch.notes if note.text == NOT_INCLUDED)
    not_found = mask_text(unknowns.shown(" ".join(["No engine's command was found in it.", *unread])))
    if not servers:
        known = ", ".join(f"`{' '.join(one.program.command)}`" for one in ENGINES.values())
        raise InputError(not_found, f"It knows {known} and `sglang serve`.")
    server = _picked(servers, pick, source)
    name = server.engine or engine or engine_shown_by(server)
    if not name:
        advice = "If it calls a wrapper script, name the engine with --engine."
        raise UnknownEngineError(not_found, advice)
    return with_engine(server, name)


def _without_repeats(launches: list[Launch]) -> list[Launch]:
    """Drops repeats. A script may have the same launch twice, as for the foreground and the background."""
    distinct: dict[str, Launch] = {}
    for launch in launches:
        key = repr(replace(launch, line=0, notes=(), is_alternative=False))
        if key not in distinct or (distinct[key].is_alternative and not launch.is_alternative):
            distinct[key] = launch
    return list(distinct.values())


def _picked(servers: list[Launch], pick: str | None, source: Source) -> Launch:
    uses = Counter(server.name for server in servers)
    is_named = all(name and count == 1 for name, count in uses.items())
    by_name = {server.name if is_named else str(number): server for number, server in enumerate(servers, 1)}
    expected = [server for server in servers if not server.is_alternative] or servers
    if pick is not None and pick in by_name:
        return by_name[pick]
    if pick is None and len(expected) == 1:
        text = "Other branches launch it in other ways; take one with --pick"
        others = {name: server for name, server in by_name.items() if server is not expected[0]}
        return expected[0].noting(*(Note(Severity.GUESSED, other.line, text, name) for name, other in others.items()))
    choices = {name: f"line {server.line}: {model_of(server, source)}" for name, server in by_name.items()}
    problem = f"It starts {len(servers):,} servers." if pick is None else f"It has no server {pick}."
    raise SeveralServersError(problem, choices)
