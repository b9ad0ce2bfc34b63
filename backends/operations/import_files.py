"""Profiles from shell scripts and engines' config files. Nothing is executed, and what cannot be resolved is named."""

import posixpath
import re
from pathlib import Path
from typing import Any

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.operations.importing import Imported, stray_words_note, to_profile
from servedeck.backends.protocol.masking import is_secret_flag
from servedeck.profiles.errors import InputError
from servedeck.profiles.files import SAVE_AS_UTF8, nesting_error, pasting_advice, read_text
from servedeck.profiles.shell import ShellCommand, read_commands
from servedeck.profiles.values import Flags, flag_name, is_too_deep, snake

MOST_WRAPPER_WORDS = 60
_NEVER_LAUNCH = ("echo", "pkill", "pgrep", "killall", "printf", "which")
_NO_WRAPPER = (*_NEVER_LAUNCH, "cat", "curl", "grep", "kill", "mkdir", "nvidia-smi", "sleep", "tail", "tee", "wait")
_UNRESOLVED_VARIABLE = re.compile(r"\$\{?(\w+)\}?")


class UnknownEngineError(InputError):
    """The text has a command, but does not show which engine that starts."""


def from_file(path: Path, engine_name: str | None = None) -> Imported:
    text = read_text(path)
    if path.suffix in (".yaml", ".yml") or _looks_like_yaml(text):
        return from_yaml(text, path, engine_name)
    try:
        return from_shell(text, engine_name)
    except UnknownEngineError as error:
        raise UnknownEngineError(
            f"{path}: {error.problem}", "If it calls a wrapper script, name the engine with --engine."
        ) from None
    except InputError as error:
        raise InputError(f"{path}: {error.problem}", error.next_step) from None


def _looks_like_yaml(text: str) -> bool:
    for line in text.splitlines():
        if line.strip() and not line.startswith(("#", "---")):
            return bool(re.match(r"[\w-]+:(\s|$)", line))
    return False


def from_shell(text: str, engine: str | None = None) -> Imported:
    """`engine` names the one behind a wrapper that hides it. An engine's own command in the text comes first."""
    commands = read_commands(text)
    launches = [(command, found) for command in commands if (found := _engine_launched_by(command))]
    if launches:
        notes = [f"It starts {len(launches)} servers; this is the last."] if len(launches) > 1 else []
        return _from_launch(*launches[-1], notes)
    wrapper = _likely_wrapper(commands)
    known = ", ".join(f"`{' '.join(one.program.command)}`" for one in ENGINES.values())
    problem = "No engine's command was found in it."
    advice = f"It knows {known} and `sglang serve`."
    if wrapper is None:
        raise InputError(problem, advice)
    if engine is None:
        raise UnknownEngineError(problem, f"{advice} If it calls a wrapper script, name the engine.")
    if engine not in ENGINES:
        raise InputError(f"There is no engine {engine}.", f"Choose from {', '.join(ENGINES)}.")
    note = f"{wrapper.argv[0]} is taken to start {ENGINES[engine].title}, and to pass its flags on."
    return _from_launch(wrapper, ENGINES[engine], [note])


def _likely_wrapper(commands: list[ShellCommand]) -> ShellCommand | None:
    """The command with the most long flags, and of those the last."""
    candidates = [command for command in commands if posixpath.basename(command.argv[0]) not in _NO_WRAPPER]
    return max(reversed(candidates), key=_long_flag_count, default=None)


def _long_flag_count(command: ShellCommand) -> int:
    return sum(word.startswith("--") for word in command.argv)


def _from_launch(launch: ShellCommand, engine: Engine, own_notes: list[str]) -> Imported:
    command, words = engine.program.split(launch.argv)
    if not command:
        raise InputError("It has flags, but no command before them.")
    flags, stray = engine.flags.syntax.parse(words)
    notes = [*(f"{problem}." for problem in launch.unresolved), *own_notes]
    if stray:
        notes.append(stray_words_note(stray))
    document = {
        "engine": engine.name,
        "command": [_program_path(command[0], launch), *command[1:]],
        "cwd": launch.cwd,
        "flags": flags | {name: _as_reference(value, launch) for name, value in flags.items() if is_secret_flag(name)},
        "env": {name: _as_reference(value, launch) for name, value in launch.env.items()},
    }
    return to_profile(document, notes)


def _engine_launched_by(command: ShellCommand) -> Engine | None:
    if command.argv[0] in _NEVER_LAUNCH:
        return None
    starts = range(min(len(command.argv), MOST_WRAPPER_WORDS))
    tails = ["\0".join(command.argv[start:]) + "\0" for start in starts]
    for engine in ENGINES.values():
        if any(engine.program.entry.match(tail) for tail in tails):
            return engine
    return None


def _program_path(program: str, launch: ShellCommand) -> str:
    """A bare name is looked for in the virtual environment that the script activates."""
    if not launch.virtualenv or "/" in program:
        return program
    path = posixpath.join(launch.virtualenv, "bin", program)
    return path if path.startswith(("/", "~")) else posixpath.relpath(path, launch.cwd or ".")


def _as_reference(value: Any, launch: ShellCommand) -> Any:
    """A variable that the script does not set is left for the node to resolve. In single quotes, it is only text."""
    variable = _UNRESOLVED_VARIABLE.fullmatch(str(value))
    return {"env": variable[1]} if variable and value in launch.unknown_values else value


def from_yaml(text: str, path: Path, engine_name: str | None) -> Imported:
    document = read_yaml(text, path)
    flags = {name: value for name, value in document.items() if value is not None}
    notes = [f"{name} has no value, and was left out." for name in document if name not in flags]
    return to_profile({"engine": engine_name or _guess_engine(flags, path), "flags": flags}, notes)


def _guess_engine(flags: Flags, path: Path) -> str:
    scores = {}
    for engine in ENGINES.values():
        if telltale := engine.flags.telltale_flags:
            scores[engine.name] = sum(1 for name in flags if telltale.fullmatch(snake(name)))
    ranked = sorted(scores, key=lambda name: (scores[name], name))
    if scores[ranked[-1]] == scores[ranked[-2]]:
        choices = " or ".join(f"--engine {name}" for name in ranked)
        raise InputError(f"{path}: its keys do not show which engine it is for.", f"Add {choices}.")
    return ranked[-1]


def read_yaml(text: str, path: Path | str) -> Flags:
    """An engine's file of flags. A key with no value is None."""
    import yaml

    # PyYAML refuses a byte that is not UTF-8 even in a comment, where it does no harm.
    readable = text.encode(errors="surrogateescape").decode(errors="replace")
    try:
        document = yaml.safe_load(readable)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else 0
        advice = _first_pasting_advice(text.split("\n")[: line + 1])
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


def _first_pasting_advice(lines: list[str]) -> str:
    for line in lines:
        if advice := pasting_advice(line):
            return advice
    return ""
