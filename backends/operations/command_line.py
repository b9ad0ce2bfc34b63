"""Writes a launch as a line for a POSIX shell."""

import itertools
import shlex

from servedeck.backends.operations.server_specs import with_references
from servedeck.backends.operations.setups import as_on_live_server
from servedeck.backends.protocol.launchers import LauncherSettings, with_gpus
from servedeck.backends.protocol.masking import MASK
from servedeck.backends.protocol.records import RunRecord
from servedeck.backends.protocol.variables import ENGINE_VARIABLES
from servedeck.backends.protocol.words import Expansion, SecretReference, Variable, Word
from servedeck.backends.runs.run import Run
from servedeck.profiles.model import VARIABLE_NAME
from servedeck.profiles.run_options import without
from servedeck.profiles.text import visible
from servedeck.profiles.values import snake


def command_line(cwd: str, env: dict[str, Variable], argv: list[Word], launcher: LauncherSettings | None = None) -> str:
    """A secret appears as a variable to set. For systemd, this is the command that runs inside the unit."""
    if launcher and launcher.is_container:
        return _container_line(cwd, env, argv, launcher)
    assignments = [f"{name}={_shell_word(value)}" for name, value in env.items()]
    line = " ".join([*assignments, *map(_shell_word, argv)])
    return f"cd {_shell_word(cwd)} && {line}" if cwd else line


def _container_line(cwd: str, env: dict[str, Variable], argv: list[Word], launcher: LauncherSettings) -> str:
    """A `run` or `exec` line. An `expand` value uses the image's variables, so a shell in the container fills it in."""
    words = [launcher.kind, "exec" if launcher.is_guest else "run"]
    options = without(with_gpus(launcher.options, launcher.kind, launcher.gpus), "entrypoint")
    if launcher.service:
        project = [f"--project-name={launcher.project}"] if launcher.project else []
        files = [f"--file={path}" for path in launcher.files]
        words = ["docker", "compose", *map(_shell_option, [*project, *files, *launcher.options]), "run"]
        options = ["--rm", "--service-ports"]
    if launcher.name:
        options.insert(0, f"--name={launcher.name}")
    if cwd:
        options.append(f"--workdir={cwd}")
    words += map(_shell_option, options)
    expansions = {name: value for name, value in env.items() if isinstance(value, Expansion)}
    words += [f"--env={name}={_shell_word(value)}" for name, value in env.items() if name not in expansions]
    if expansions:
        exports = " ".join(f"{name}={_shell_word(value)}" for name, value in expansions.items())
        argv = ["sh", "-c", f'{exports} exec "$@"', "sh", *argv]
    # The images of vLLM and llama.cpp have the server as their entry point, and SGLang's has a command.
    takes_flags = launcher.entry_words and "-m" not in argv[: launcher.entry_words] and not expansions
    if not (launcher.is_guest or takes_flags):
        words.append("--entrypoint=")
    command = argv[launcher.entry_words :] if takes_flags else argv
    return " ".join(
        [*words, _shell_word(launcher.image or launcher.container or launcher.service), *map(_shell_word, command)]
    )


def _shell_option(option: str) -> str:
    name, equals, value = option.partition("=")
    if value.startswith("~/"):
        return f'{name}="$HOME"/{_shell_quote(value[2:])}'
    return f"{name}={_shell_quote(value)}" if equals else name


def _variables_of(record: RunRecord, program: str) -> dict[str, Variable]:
    """The profile's variables, and the inherited ones that affect the engine or which program is found."""
    variables: dict[str, Variable] = {}
    in_container = record.launcher is not None and record.launcher.is_container
    for name, value in (record.env or {}).items():
        is_own = name in record.profile_env or bool(record.found_launch and name in record.found_launch.variables)
        is_needed = ENGINE_VARIABLES.fullmatch(name) or (name == "PATH" and "/" not in program)
        if is_own or (is_needed and not in_container and not name.lower().endswith("_proxy")):
            variables[name] = SecretReference(f"env.{name}") if value == MASK else value
    return variables


def command_of_run(run: Run) -> str:
    """A line that repeats the run in a fresh shell. It stops with an error if a secret's variable is not set."""
    record = as_on_live_server(run.record)
    program = record.program or record.argv[0]
    env = _variables_of(record, program)
    argv = with_references(record.launched_argv)
    secrets = [_variable_for(word) for word in (*env.values(), *argv) if isinstance(word, SecretReference)]
    required = [f'"${{{name}:?}}"' for name in dict.fromkeys(secrets) if VARIABLE_NAME.fullmatch(name)]
    line = command_line(record.cwd or "", env, argv, record.launcher)
    return f": {' '.join(required)} && {line}" if required else line


def _variable_for(secret: SecretReference) -> str:
    return secret.env or snake(secret.name.removeprefix("env.")).upper()


def _is_printable(character: str) -> bool:
    return visible(character) == character and character != "\t"  # a pasted tab would start a completion


def _shell_quote(text: str) -> str:
    """Quotes a word. Control characters go through printf, since not every POSIX shell has $'...'."""
    pieces = []
    for printable, characters in itertools.groupby(text, _is_printable):
        piece = "".join(characters)
        if printable:
            pieces.append(shlex.quote(piece))
        else:
            octal = "".join(f"\\{byte:03o}" for byte in piece.encode(errors="surrogateescape"))
            pieces.append(f"\"$(printf '{octal}')\"")
    return "".join(pieces) or "''"


def _shell_expansion(expansion: Expansion) -> str:
    word = ""
    for text, name in expansion.pieces():
        if text:
            word += _shell_quote(text)
        if name:
            word += f'"${{{name}}}"'
    return word


def _shell_word(word: Variable) -> str:
    if isinstance(word, Expansion):
        return _shell_expansion(word)
    if isinstance(word, str):
        return f"~/{_shell_quote(word[2:])}" if word.startswith("~/") and len(word) > 2 else _shell_quote(word)
    if word.file is not None:
        return f'"$(cat {_shell_word(word.file)})"'
    prefix = _shell_quote(word.prefix) if word.prefix else ""
    name = _variable_for(word)
    if VARIABLE_NAME.fullmatch(name):
        return f'{prefix}"${name}"'
    return f'{prefix}"$(printenv {_shell_quote(name)})"'
