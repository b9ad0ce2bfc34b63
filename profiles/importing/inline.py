"""A script inside a command, as in `bash -c "..."` or `tmux new "..."`."""

import posixpath
import re
import shlex
from dataclasses import dataclass

from servedeck.profiles.importing.launch import Source
from servedeck.profiles.importing.prefixes import program_of
from servedeck.profiles.importing.shell.nodes import Simple

SHELLS = ("bash", "sh", "dash", "zsh", "ash")
RUNNERS = ("tmux", "screen", "ssh", "su", "sbatch", "salloc")
"""Programs that only decide where a command runs. servedeck does that itself, so they are left out."""


@dataclass(frozen=True)
class InlineScript:
    """A script that stands in a command's words or on its standard input."""

    lead: list[str]
    """The words in front of it."""
    text: str
    arguments: list[str]
    """The script's arguments, starting with `$0`."""
    is_argument: bool = True
    """Whether a shell gets it as the argument of `-c`."""

    @property
    def has_wrapper(self) -> bool:
        return program_of(self.lead) not in (*SHELLS, *RUNNERS)

    @property
    def is_login(self) -> bool:
        return self.is_argument and any(re.fullmatch(r"-[a-z]*l[a-z]*|--login", word) for word in self.lead[-3:])

    def with_flags_passed(self, node: Simple, command: list[str], left_out: list[Simple]) -> list[str] | None:
        """The shell's command line, with the launch in the script changed to take its flags as arguments."""
        before = self._part(0, node.start, left_out)
        after = self._part(node.end, len(self.text), left_out)
        if not self.is_argument or program_of(self.lead) in RUNNERS or re.search(r"\bshift\b|\bset --", before):
            return None
        if self.arguments[1:] and re.search(r"\$\{?[1-9@*#]", before):
            return None
        launch = f'{shlex.join(command)} "$@"'
        script = before + (launch + after.rstrip() if after.strip() else f"exec {launch}")
        return [*self.lead, script.strip(), *(self.arguments[:1] or ["bash"])]

    def _part(self, start: int, end: int, left_out: list[Simple]) -> str:
        """A part of the text, with `true` in place of each step that is left out, so that `&&` and `||` stay valid."""
        pieces = []
        for step in sorted(left_out, key=lambda step: step.start):
            if start <= step.start < end:
                pieces += [self.text[start : step.start], "true"]
                start = step.end
        return "".join([*pieces, self.text[start:end]])


def mentions_launch(text: str, source: Source) -> bool:
    words = re.split(r"""[\s;&|()'"\\=]+""", text)
    return len(words) > 1 and (source.find_engine(words) is not None or "docker" in words or "podman" in words)


def inline_script(words: list[str], stdin: str | None, source: Source) -> InlineScript | None:
    for position, word in enumerate(words):
        if posixpath.basename(word) in SHELLS and (start := _script_position(words, position + 1)):
            return InlineScript(words[:start], words[start], words[start + 1 :])
    is_runner = program_of(words) in RUNNERS
    if is_runner:
        for position, word in enumerate(words):
            if mentions_launch(word, source):
                return InlineScript(words[:position], word.removeprefix("--wrap="), [], is_argument=False)
    if stdin is not None and (is_runner or any(posixpath.basename(word) in SHELLS for word in words[-2:])):
        return InlineScript(words, stdin, [], is_argument=False)
    return None


def _script_position(words: list[str], position: int) -> int:
    """The index of the script after a shell's options, which start at `position`. 0 if `-c` is not among them."""
    has_script = False
    end = min(len(words), position + 10)
    while position < end and re.fullmatch(r"[-+][\w-]+", words[position]):
        has_script = has_script or bool(re.fullmatch(r"-[a-z]*c[a-z]*", words[position]))
        position += 2 if re.fullmatch(r"[-+][a-z]*o", words[position]) else 1
    return position if has_script and position < len(words) else 0
