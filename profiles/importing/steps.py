"""What the other commands of a script mean for its launch."""

import re

from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.notes import Note, Severity
from servedeck.profiles.importing.prefixes import program_of
from servedeck.profiles.importing.shell.branches import Command

STEPS_LEFT_OUT = "Steps before the launch that the profile does not repeat"
_HARMLESS = (
    *("echo", "printf", "cat", "date", "hostname", "pwd", "dirname", "basename", "realpath", "readlink", "ls", "id"),
    *("which", "command", "type", "hash", "grep", "awk", "cut", "tr", "wc", "head", "tail", "tee", "sort", "seq"),
    *("sleep", "wait", "read", "mapfile", "readarray", "getopts", "let", "false", "exec", "printenv", "whoami"),
    *("nproc", "uname", "pgrep", "ps", "lsof", "ss", "clear", "tput", "jq", "free", "df", "disown", "nvidia-smi"),
)
_NEVER_LAUNCH = (
    *("pkill", "killall", "kill", "curl", "wget", "mkdir", "cp", "mv", "ln", "rm", "chmod", "install", "sed", "find"),
    *("make", "cmake", "ninja", "git", "systemctl", "journalctl", "pip", "pip3", "ldd", "man", "logger", "unset"),
    *("source", ".", "module", "export", "ulimit", "touch", "kubectl", "apt", "apt-get"),
)
_SETS_VARIABLES = ("source", ".", "module", "ml", "export", "declare", "unset", "spack")
_WITH_SUBCOMMAND = re.compile(r"pip3?|uv|apt(-get)?|docker|podman|conda|(micro)?mamba|ray|git|module|hf|systemctl")


def cannot_launch(words: list[str]) -> bool:
    """Whether the program starts no server, even if an engine's name is among its words."""
    program = program_of(words)
    return program in _HARMLESS or program in _NEVER_LAUNCH or "--help" in words


def is_step(command: Command) -> bool:
    """Whether it may change something that the server depends on."""
    program = program_of(command.argv)
    writes_file = command.node.output_file is not None and program == "cat"
    sets_gpus = program == "nvidia-smi" and any(word in ("-pl", "-pm", "-lgc", "-ac") for word in command.argv)
    return program not in _HARMLESS or writes_file or sets_gpus or (program == "exec" and bool(command.argv[1:]))


def step_note(command: Command) -> Note:
    """The note for a step that is left out.

    It names little more than the program, since the arguments may be secret.
    """
    argv = command.argv[1:] if command.argv[0] == "sudo" and command.argv[1:] else command.argv
    program = program_of(argv) or "."
    is_activation = "".join(argv[1:2]).endswith("activate")
    named = [program]
    if program in ("source", ".", "unset") or _WITH_SUBCOMMAND.fullmatch(program):
        named += argv[1 : 3 if is_activation else 2]
    subject = f"`{' '.join(map(unknowns.shown, named))[:80]}`"
    if program in _SETS_VARIABLES or is_activation:
        return Note(
            Severity.GUESSED,
            command.node.line,
            "Steps that were not followed, so the server's variables may differ",
            subject,
        )
    return Note(Severity.LEFT_OUT, command.node.line, STEPS_LEFT_OUT, subject)
