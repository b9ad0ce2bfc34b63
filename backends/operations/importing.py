"""Profiles from what people already have. Nothing is executed, and what cannot be resolved is named."""

import itertools
import json
import posixpath
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.protocol.masking import (
    ENGINE_MASK,
    MASK,
    is_secret_flag,
    is_secret_variable,
    mask_command,
    mask_text,
    split_argv,
)
from servedeck.backends.protocol.report import Report
from servedeck.backends.protocol.variables import ENGINE_VARIABLES
from servedeck.backends.protocol.words import Word
from servedeck.profiles.errors import InputError
from servedeck.profiles.files import SAVE_AS_UTF8, nesting_error, pasting_advice, read_text
from servedeck.profiles.model import VARIABLE_NAME, Profile, Role
from servedeck.profiles.shell import ShellCommand, read_commands
from servedeck.profiles.text import visible
from servedeck.profiles.values import KEEP, flag_name, is_reference, is_too_deep, snake

Json = dict[str, Any]
Part = TypeVar("Part", bound=Role)


@dataclass(frozen=True)
class Imported:
    profile: Profile
    notes: tuple[str, ...] = ()


def without_secrets(part: Part) -> Part:
    """The profile with each secret that it spells out replaced by "keep the one on the node"."""

    def hide(value: Any, secret: bool) -> Any:
        # A table or a list can hold a signed URL or a key as well as plain text can.
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        masked = MASK in mask_text(text) or value == ENGINE_MASK
        return KEEP if (secret or masked) and value is not False and not is_reference(value) else value

    update: Json = {
        "command": split_argv(part.command)[0],
        "flags": {name: hide(value, is_secret_flag(name)) for name, value in part.flags.items()},
        "env": {name: hide(value, is_secret_variable(name, str(value))) for name, value in part.env.items()},
    }
    if isinstance(part, Profile):
        update["roles"] = {name: without_secrets(role) for name, role in part.roles.items()}
        update["stop_command"] = mask_command(part.stop_command)
        update["log_command"] = mask_command(part.log_command)
    return part.model_copy(update=update)


def _imported(keys: Json, notes: list[str], node_has_secrets: bool = False) -> Imported:
    try:
        profile = without_secrets(Profile.model_validate(keys))
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors(include_input=False)]
        raise InputError("It cannot be made into a profile: " + "; ".join(problems)) from None
    kept = [name for name, value in {**profile.flags, **profile.env}.items() if value == KEEP]
    if kept:
        if node_has_secrets:
            where = "The node keeps their values for this profile. To launch it elsewhere,"
        else:
            where = "Unless a server on its port has had them,"
        notes.append(
            f"Not copied, since they may be secrets: {', '.join(kept)}. "
            f'{where} write each as text, {{ env = "NAME" }} or {{ file = "/path" }}.'
        )
    if any(MASK in word for word in (*profile.command, *profile.stop_command, *profile.log_command)):
        advice = "The node keeps it for this profile." if node_has_secrets else "Move it to [env], or write it again."
        notes.append(f"A secret in a command was not copied. {advice}")
    return Imported(profile, tuple(map(mask_text, notes)))


def _beyond_login(record: Json, login_env: dict[str, str]) -> dict[str, str]:
    """The variables of a run that a launch from this login would not get by itself."""
    beyond = {}
    for name, value in (record.get("env") or {}).items():
        is_inherited = record.get("hidden", {}).get(name) == "login" if value == MASK else login_env.get(name) == value
        if VARIABLE_NAME.fullmatch(name) and not is_inherited:
            beyond[name] = value
    return beyond


def from_record(record: Json, node: str, login_env: dict[str, str], exact: bool = False) -> Imported:
    """A run as it was requested. With `exact`, also the engine's variables that it inherited from its login."""
    lost = [name for name, source in record.get("hidden", {}).items() if source == "lost"]
    env = {name: value for name, value in _beyond_login(record, login_env).items() if name not in lost}
    if "profile" in record:
        inherited = {name: value for name, value in env.items() if ENGINE_VARIABLES.fullmatch(name)}
        keys = dict(record["profile"])
        keys["env"] = {**(inherited if exact and not keys.get("roles") else {}), **keys["env"]}
        return _imported(keys, [], node_has_secrets=True)
    engine = ENGINES[record["engine"]]
    command, words = engine.program.split(record["argv"])
    flags, stray = engine.flags.syntax.parse(words)
    notes = [f"The words {shlex.join(stray)} belong to no flag."] if stray else []
    if record.get("env") is None:
        notes.append("Its environment belongs to another user and could not be read.")
    if lost:
        notes.append(f"Left out, since their hidden values ended with the server: {', '.join(lost)}.")
    own = {name: value for name, value in (record.get("env") or {}).items() if ENGINE_VARIABLES.fullmatch(name)}
    keys = {
        "engine": engine.name,
        "command": [record.get("program") or command[0], *command[1:]],
        "nodes": [] if node == "local" else [node],
        "cwd": record.get("cwd") or "",
        "flags": flags,
        "env": {**own, **env},
    }
    return _imported(keys, notes, node_has_secrets=True)


def from_log(report: Report, catalog: Catalog | None) -> Imported:
    if not report.flags:
        raise InputError("The log has no argument dump.", "Give a log that includes the start of the launch.")
    notes = ["A log shows values, not who chose them, and neither the command nor the variables."]
    notes += ["No installed engine gave its defaults, so only the well-known flags were kept."] * (
        not catalog and not report.given
    )
    return _imported({"engine": report.engine, "flags": ENGINES[report.engine].flags.reproduce(report, catalog)}, notes)


def _launch_in(command: ShellCommand) -> Engine | None:
    line = ["\0".join(command.argv[start:]) + "\0" for start in range(min(len(command.argv), 60))]
    found = (engine for engine in ENGINES.values() if any(engine.program.entry.match(rest) for rest in line))
    return (
        next(found, None) if command.argv[0] not in ("echo", "pkill", "pgrep", "killall", "printf", "which") else None
    )


def from_shell(text: str) -> Imported:
    launches = [(command, engine) for command in read_commands(text) if (engine := _launch_in(command))]
    if not launches:
        known = ", ".join(f"`{' '.join(engine.program.command)}`" for engine in ENGINES.values())
        raise InputError("No engine's command was found in it.", f"It knows {known} and `sglang serve`.")
    found, engine = launches[-1]
    command, words = engine.program.split(found.argv)
    flags, stray = engine.flags.syntax.parse(words)
    notes = [f"{problem}." for problem in found.unresolved]
    notes += [f"It starts {len(launches)} servers; this is the last."] * (len(launches) > 1)
    notes += [f"The words {shlex.join(stray)} belong to no flag."] * bool(stray)
    if found.virtualenv and "/" not in command[0]:
        command[0] = posixpath.join(found.virtualenv, "bin", command[0])
        command[0] = posixpath.relpath(command[0], found.cwd or ".") if command[0][0] not in "/~" else command[0]
    # An unresolved variable that holds a secret is exactly what a reference is for.
    references = {
        n: {"env": m[1]}
        for n, v in flags.items()
        if is_secret_flag(n) and (m := re.fullmatch(r"\$\{?(\w+)\}?", str(v)))
    }
    env = {
        name: {"env": m[1]} if (m := re.fullmatch(r"\$\{?(\w+)\}?", value)) else value
        for name, value in found.env.items()
    }
    return _imported(
        {"engine": engine.name, "command": command, "cwd": found.cwd, "flags": flags | references, "env": env}, notes
    )


def read_yaml(text: str, path: Path | str) -> Json:
    """An engine's file of flags. A key with no value is None."""
    import yaml

    # PyYAML refuses a byte that is not UTF-8 even in a comment, where it does no harm.
    readable = text.encode(errors="surrogateescape").decode(errors="replace")
    try:
        document = yaml.safe_load(readable)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else 0
        advice = next(filter(None, map(pasting_advice, text.split("\n")[: line + 1])), "")
        raise InputError(f"{path}:{line + 1}: {getattr(error, 'problem', 'not YAML')}.", advice) from None
    except ValueError as error:
        raise InputError(f"{path}: a date or number cannot be read: {error}.", "Put it in quotes.") from None
    except RecursionError:
        raise nesting_error(path) from None
    if is_too_deep(document):
        raise nesting_error(path)
    if readable != text and "\ufffd" in str(document):
        raise InputError(f"{path}: a value is not UTF-8 text.", SAVE_AS_UTF8)
    if not isinstance(document, dict) or not document:
        raise InputError(f"{path}: an engine's config is a mapping of flag names to values.")
    return {flag_name(str(key)): value for key, value in document.items()}


def from_yaml(text: str, path: Path, engine_name: str | None) -> Imported:
    document = read_yaml(text, path)
    flags = {name: value for name, value in document.items() if value is not None}
    notes = [f"{name} has no value, and was left out." for name in document if name not in flags]
    scores = sorted(
        (sum(bool(engine.flags.telltale_flags.fullmatch(snake(name))) for name in flags), engine.name)
        for engine in ENGINES.values()
        if engine.flags.telltale_flags
    )
    if engine_name is None and scores[-1][0] == scores[-2][0]:
        choices = " or ".join(f"--engine {name}" for _, name in scores)
        raise InputError(f"{path}: its keys do not show which engine it is for.", f"Add {choices}.")
    return _imported({"engine": engine_name or scores[-1][1], "flags": flags}, notes)


def from_file(path: Path, engine_name: str | None = None) -> Imported:
    text = read_text(path)
    first = next((line for line in text.splitlines() if line.strip() and not line.startswith(("#", "---"))), "")
    if path.suffix in (".yaml", ".yml") or re.match(r"[\w-]+:\s", first + " "):
        return from_yaml(text, path, engine_name)
    try:
        return from_shell(text)
    except InputError as error:
        raise InputError(f"{path}: {error.problem}", error.next_step) from None


def _is_printable(character: str) -> bool:
    return visible(character) == character and character != "\t"  # a pasted tab would start a completion


def _shell_quote(text: str) -> str:
    """What a terminal would act on is written by printf, since not every POSIX shell has $'...'."""
    pieces = []
    for printable, characters in itertools.groupby(text, _is_printable):
        piece = "".join(characters)
        if printable:
            pieces.append(shlex.quote(piece))
        else:
            octal = "".join(f"\\{byte:03o}" for byte in piece.encode(errors="surrogateescape"))
            pieces.append(f"\"$(printf '{octal}')\"")
    return "".join(pieces) or "''"


def _shell_word(word: Word) -> str:
    if isinstance(word, str):
        return f"~/{_shell_quote(word[2:])}" if word.startswith("~/") and len(word) > 2 else _shell_quote(word)
    if word.file is not None:
        return f'"$(cat {_shell_word(word.file)})"'
    prefix = _shell_quote(word.prefix) if word.prefix else ""
    name = word.env or snake(word.name.removeprefix("env.")).upper()
    if VARIABLE_NAME.fullmatch(name):
        return f'{prefix}"${name}"'
    return f'{prefix}"$(printenv {_shell_quote(name)})"'


def command_line(cwd: str, env: dict[str, Word], argv: list[Word]) -> str:
    """A line for a POSIX shell. A secret appears as the variable to set."""
    words = [f"{name}={_shell_word(value)}" for name, value in env.items()] + [_shell_word(word) for word in argv]
    return (f"cd {_shell_word(cwd)} && " if cwd else "") + " ".join(words)
