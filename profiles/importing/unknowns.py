"""Values that a file does not give.

Each travels inside ordinary text as a mark, which survives being joined, split and read as a script again. A mark is
hexadecimal digits between two surrogates, which no decoded text holds.
"""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, cast

Kind = Literal["variable", "optional", "file", "other"]
MARK = re.compile("\ud800([0-9a-f]*)\ud801")
MARK_CHARACTERS = re.compile("[\ud800-\udc7f]")
_PLACEHOLDER = re.compile(r"<[A-Z][A-Z\d_]{2,40}>|\{\{ [\w.| ]{1,60} \}\}")
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


@dataclass(frozen=True)
class Unknown:
    """A variable from outside the file (`optional` if it may be unset), a file's content, or anything else."""

    kind: Kind
    name: str
    """The variable's name, the file's path, or how to show the other thing."""
    line: int

    @property
    def mark(self) -> str:
        return "\ud800" + f"{self.kind} {self.line} {self.name}".encode(errors="surrogatepass").hex() + "\ud801"

    @property
    def is_outside(self) -> bool:
        """Whether it is a variable or an argument that whoever runs the file may have given."""
        return self.kind in ("variable", "optional")

    @property
    def is_inherited(self) -> bool:
        """Whether it is a variable that the node can fill in from its own environment."""
        return self.is_home or (self.is_outside and bool(_NAME.fullmatch(self.name)))

    @property
    def is_home(self) -> bool:
        return self.is_outside and self.name in ("HOME", "~")

    @property
    def shown(self) -> str:
        if self.kind == "file":
            return f"$(cat {self.name})"
        if self.is_home:
            return "$HOME"
        return f"${self.name}" if self.is_outside else self.name


def variable(name: str, line: int) -> str:
    """The mark for a variable that the file does not set."""
    return Unknown("variable", name, line).mark


def other(shown: str, line: int) -> str:
    """The mark for any other unknown value. `shown` is how messages write it."""
    return Unknown("other", shown, line).mark


def with_placeholders_marked(text: str, line: int) -> str:
    """Marks the placeholders of samples and templates as unknown: `<MODEL_DIR>` and `{{ model }}`."""
    return _PLACEHOLDER.sub(lambda found: other(found[0], line), text)


def _read(match: re.Match[str]) -> Unknown:
    kind, line, name = bytes.fromhex(match[1]).decode(errors="surrogatepass").split(" ", 2)
    return Unknown(cast(Kind, kind), name, int(line))


def within(text: str) -> list[Unknown]:
    """All unknown values in a text."""
    return [_read(match) for match in MARK.finditer(text)]


def only_unknown(text: str) -> Unknown | None:
    """The unknown value that makes up the whole text, if there is one."""
    match = MARK.fullmatch(text)
    return _read(match) if match else None


def replaced(text: str, replacement: Callable[[Unknown], str]) -> str:
    return MARK.sub(lambda match: replacement(_read(match)), text)


def with_tilde(text: str) -> str:
    """A leading home folder as `~`, which the node resolves."""
    first = MARK.match(text)
    if first and _read(first).is_home and text[first.end() :][:1] in ("", "/"):
        return "~" + text[first.end() :]
    return text


def shown(text: str) -> str:
    """The text for people to read, with each mark written out, as in `$MODEL`."""
    return replaced(with_tilde(text), lambda unknown: unknown.shown)


def joined_path(folder: str, path: str) -> str:
    """`path` as seen from `folder`. One that begins with an unknown is taken to be absolute."""
    joined = path if MARK.match(path) or path.startswith("~") else posixpath.join(folder, path)
    if first := MARK.match(joined):  # `..` must not remove it
        rest = joined[first.end() :]
        return joined if ".." in rest or not rest else first[0] + posixpath.normpath(rest).rstrip("/")
    return posixpath.normpath(joined)


def is_absolute(path: str) -> bool:
    return path.startswith(("/", "~")) or bool(MARK.match(path))
