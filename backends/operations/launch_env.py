"""The variables that an engine gets through its command, and the GPUs that a container is given."""

import contextlib
import os
import re
import shlex
from dataclasses import dataclass, replace

from servedeck.backends.operations.install import Install
from servedeck.backends.operations.launchers import listed_gpus
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.profiles.run_options import container_command, values_of

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_PLAIN_PREFIXES = ("env", "nohup", "nice", "numactl", "taskset", "setsid", "stdbuf", "ionice", "chrt", "time")
"""Programs that run the rest of their command line with the variables that they were given."""
_ASSIGNMENT = re.compile(r"(?:--env=|--setenv=|-[eE])?([A-Za-z_]\w*)=(.*)", re.DOTALL)
_UNSETS = re.compile(r"-[iu].*|--unset.*|--ignore-environment")


@dataclass(frozen=True)
class LaunchEnv:
    """What the engine's own process would find."""

    variables: dict[str, str]
    assumption: str = ""
    """What had to be assumed of the command. Empty where the variables are certain."""
    container_gpus: list[str] | None = None
    """The numbers or UUIDs of the GPUs in its container. None where it can reach all."""
    in_container: bool = False


def launch_env(spec: ServerSpec, install: Install) -> LaunchEnv:
    env = _through_command(spec, install)
    if spec.launcher and spec.launcher.is_container:
        in_container = _in_container(spec.container_options, env.variables)
        return replace(in_container, assumption=env.assumption or in_container.assumption)
    return env


def _through_command(spec: ServerSpec, install: Install) -> LaunchEnv:
    inherited = install.inspection.env
    if spec.is_direct:
        return LaunchEnv(inherited)
    prefix = _words_before_engine(spec)
    program = os.path.basename(spec.command[0])
    if _runs_container(spec.command):
        return _in_container(
            spec.container_options, {**install.wrapper_env, **_passed_on(prefix, inherited), **_assigned(prefix)}
        )
    if prefix and program == "systemd-run":
        if "--scope" in prefix:
            return LaunchEnv({**inherited, **_assigned(prefix)})
        variables = {**install.wrapper_env, **_passed_on(prefix, inherited), **_assigned(prefix)}
        return LaunchEnv(variables, "the unit gets no other variables than its command shows")
    if prefix and _is_plain(prefix):
        return LaunchEnv({**inherited, **_assigned(prefix)})
    assigned = _assigned(_with_script_words(spec.command))
    variables = {**inherited, **install.wrapper_env, **assigned}
    name = _wrapper_name(spec.command)
    if VISIBLE_DEVICES in install.wrapper_env:  # it may look for free ones each time
        return LaunchEnv(variables, f"{name} chooses the same GPUs as in its last run")
    if install.wrapper_is_proven:
        return LaunchEnv(variables)
    if install.wrapper_env or install.knows_all_flags:
        return LaunchEnv(variables, f"{name} sets the same flags and variables as in its last run")
    if assigned:
        return LaunchEnv(variables, f"{name} sets no other GPUs, flags or variables than its command shows")
    return LaunchEnv(variables, f"{name} sets no GPUs, flags or variables of its own")


def _with_script_words(command: list[str]) -> list[str]:
    """The command with the script of `sh -c` split into words, less those that only a shell could expand."""
    words = []
    for before, word in zip(["", *command], command, strict=False):
        if not re.fullmatch(r"-[a-z]*c", before):
            words.append(word)
            continue
        lexer = shlex.shlex(word, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        with contextlib.suppress(ValueError):
            words += [part for part in lexer if "$" not in part and "`" not in part]
    return words


def _wrapper_name(command: list[str]) -> str:
    program, *arguments = map(os.path.basename, command)
    runs_script = program in ("sh", "bash", "dash", "zsh") and arguments and not arguments[0].startswith("-")
    return arguments[0] if runs_script else program


def _words_before_engine(spec: ServerSpec) -> list[str]:
    """Empty where the command hides the engine, as a script does."""
    for start in range(len(spec.command)):
        if spec.engine.program.entry.match("\0".join(spec.command[start:]) + "\0"):
            return spec.command[:start]
    return spec.command if _runs_container(spec.command) else []  # an image's entry point can be the engine


def _runs_container(words: list[str]) -> bool:
    run = container_command(words)
    return run is not None and run.verb == "run"


def _is_plain(prefix: list[str]) -> bool:
    if any(_UNSETS.fullmatch(word) for word in prefix):
        return False
    programs = [word for word in prefix if not (re.match(r"-|\d", word) or _ASSIGNMENT.fullmatch(word))]
    return all(os.path.basename(word) in _PLAIN_PREFIXES for word in programs)


def _assigned(words: list[str]) -> dict[str, str]:
    return {found[1]: found[2] for found in map(_ASSIGNMENT.fullmatch, words) if found}


def _values_of(words: list[str], *options: str) -> list[str]:
    values = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if name in options:
            values.append(value if equals else following)
    return values


def _passed_on(words: list[str], inherited: dict[str, str]) -> dict[str, str]:
    """The caller's variables that are passed by name alone, as in `-e NAME`."""
    names = _values_of(words, "-e", "--env", "-E", "--setenv")
    return {name: inherited[name] for name in names if name in inherited}


def _in_container(words: list[str], variables: dict[str, str]) -> LaunchEnv:
    assumption = ""
    if values_of(words, "env-file") or "--env-host" in words:
        assumption = "the container gets no other variables than its command shows"
    requests = listed_gpus(words, variables)
    if not requests or "--privileged" in words:
        return LaunchEnv(variables, assumption or "the container sees every GPU", in_container=True)
    return LaunchEnv(variables, assumption, None if "all" in requests else requests, in_container=True)
