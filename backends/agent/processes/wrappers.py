"""The programs between an owner's first process and an engine, and how to pass other flags through them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Iterable

from servedeck.backends.agent.installs.programs import SHELLS
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.processes.procs import Process
from servedeck.backends.protocol.engines import EngineTraits

_WRAPPERS = (
    *("tini", "tini-static", "docker-init", "dumb-init", "catatonit", "podman-init", "init"),
    *("uv", "uvx", "conda", "mamba", "micromamba", "poetry", "pixi", "timeout", "time", "sudo", "runuser", "nsys"),
)
"""Programs that run one command and wait for it."""
_INTERACTIVE_PROGRAMS = re.compile(r"tmux|screen|SCREEN|sshd|login|jupyter|code-server|node$|fish|tcsh|Runner\.")
_REST_OF_COMMAND = re.compile(
    r"""(?:'[^']*'|"(?:[^"\\]|\\.)*"|\\.|\$\([^)]*\)|(?!\s\d*>|\s\#)[^'"\\;&|<>)\n])*""", re.DOTALL
)


def chain_to(pid: int, root: int) -> list[Process] | None:
    """The ancestors of a process, up to and including `root`. None if it does not descend from `root`."""
    if pid == root:
        return []
    ancestors = procs.ancestors(pid)
    ids = [ancestor.pid for ancestor in ancestors]
    return ancestors[: ids.index(root) + 1] if root in ids else None


def has_other_engine(pid: int, root: int, engine_pids: Iterable[int]) -> bool:
    """Whether another engine runs below the same `root`."""
    return any(other != pid and chain_to(other, root) is not None for other in engine_pids)


def _shell_argv(process: Process) -> list[str] | None:
    argv = procs.argv(process.pid)
    return argv if argv and os.path.basename(argv[0]).lstrip("-") in (*SHELLS, "ash") else None


def is_interactive(process: Process) -> bool:
    """Whether people start commands in this process, as in tmux, Jupyter or a shell that has no script."""
    argv = _shell_argv(process)
    if argv is not None:
        return all(word.startswith("-") for word in argv[1:])
    return bool(_INTERACTIVE_PROGRAMS.match(process.name))


def is_own_command(pid: int, chain: list[Process]) -> bool:
    """Whether the last process of the chain exists to run this one.

    A process that was started separately and then orphaned also hangs below it, but has another session.
    """
    process = procs.process(pid)
    if process is None or any(map(is_interactive, chain)):
        return False
    if not all(_shell_argv(link) or link.name in _WRAPPERS for link in chain):
        return False
    line = [process, *chain]
    return all(
        child.session == parent.session or _was_told_to_run(parent, child) for child, parent in zip(line, line[1:])
    )


def _was_told_to_run(parent: Process, child: Process) -> bool:
    """dumb-init and sudo give their command a session of its own."""
    words = procs.argv(child.pid)[1:]
    return parent.name in _WRAPPERS and bool(words) and procs.argv(parent.pid)[-len(words) :] == words


@dataclass(frozen=True)
class SplitCommand:
    """A command, and the engine's flags that follow it. Other flags can be appended in their place."""

    command: list[str]
    words: list[str]
    skipped_wrapper: str = ""
    """The name of a wrapper that passes no flags on. `command` is then the engine's own, without it."""


def _engine_words(argv: list[str], engine: EngineTraits) -> tuple[int, int] | None:
    """Where the engine's own command begins and ends."""
    for start in range(len(argv)):
        entry = re.match(engine.process, "\0".join(argv[start:]) + "\0")
        if entry:
            return start, start + entry[0].count("\0")
    return None


def engine_argv_in(argv: list[str], engine: EngineTraits) -> list[str] | None:
    """The engine's part of a command, for a launch that has no process to read. A script is only split at spaces."""
    for words in (argv, " ".join(argv).split()):
        found = _engine_words(words, engine)
        if found:
            return words[found[0] :]
    return None


def command_for(first_argv: list[str], engine_argv: list[str], engine: EngineTraits) -> SplitCommand:
    """`first_argv` is the command that the owner runs, and `engine_argv` what became of it."""
    _, end = _engine_words(engine_argv, engine) or (0, 1)
    own_command, words = engine_argv[:end], engine_argv[end:]
    shown = _engine_words(first_argv, engine)
    if shown and first_argv[shown[1] :] == words:
        return SplitCommand(first_argv[: shown[1]], words)
    with_script = _passing_flags_on(first_argv, os.path.basename(own_command[-1]))
    if with_script:
        return SplitCommand(with_script, words)
    shared = 0
    while shared < min(len(words), len(first_argv) - 1) and words[-1 - shared] == first_argv[-1 - shared]:
        shared += 1
    if shared and (shared == len(words) or first_argv[-shared].startswith("-")):
        return SplitCommand(first_argv[:-shared], first_argv[-shared:])
    return SplitCommand(own_command, words, skipped_wrapper=os.path.basename(first_argv[0]))


def _passing_flags_on(argv: list[str], last_word: str) -> list[str] | None:
    """`sh -c 'SET-UP && ENGINE FLAGS'` with "$@" in place of the flags, so that its set-up is kept."""
    scripts = [number for number in range(2, len(argv)) if re.fullmatch(r"-[a-z]*c", argv[number - 1])]
    if not scripts:
        return None
    script = argv[scripts[0]]
    calls = list(re.finditer(rf"(?<![\w.-]){re.escape(last_word)}(?=\s|$)", script))
    if len(calls) != 1:
        return None
    flags = _REST_OF_COMMAND.match(script, calls[0].end())
    assert flags
    rest = script[flags.end() :]
    return [*argv[: scripts[0]], f'{script[: flags.start()]} "$@" {rest.lstrip(" ")}'.rstrip(), "sh"]
