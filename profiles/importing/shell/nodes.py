"""The parts of a parsed script."""

from __future__ import annotations

from dataclasses import dataclass, field

from servedeck.profiles.importing.notes import Note


@dataclass(frozen=True)
class Text:
    text: str
    quoted: bool


@dataclass(frozen=True)
class Parameter:
    """`$NAME`, or `${<prefix>NAME[<index>]<operator><operand>}`."""

    name: str
    line: int
    quoted: bool
    prefix: str = ""
    index: Word | None = None
    operator: str = ""
    operand: Word = ()


@dataclass(frozen=True)
class Substitution:
    """`$(...)`."""

    body: Node
    line: int
    quoted: bool


@dataclass(frozen=True)
class Arithmetic:
    """`$((...))`, and `((...))` as a statement."""

    expression: Word
    line: int


Part = Text | Parameter | Substitution | Arithmetic
Word = tuple[Part, ...]


@dataclass(frozen=True)
class Assignment:
    name: str
    index: Word | None
    appends: bool
    value: Word | list[Word]
    """A list is an array."""


@dataclass
class Simple:
    """A command with its words."""

    line: int
    start: int
    end: int
    """With `start`, its place in the script's text."""
    assignments: list[Assignment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    stdin: Word | None = None
    """A here-document or a here-string."""
    stdin_line: int = 0
    output_file: Word | None = None
    writes_to_file: bool = False
    """Whether its output or its errors are redirected to a file."""
    notes: list[Note] = field(default_factory=list)


@dataclass(frozen=True)
class Block:
    statements: list[Node]


@dataclass(frozen=True)
class Subshell:
    body: Node


@dataclass(frozen=True)
class Pipeline:
    commands: list[Node]
    line: int


@dataclass(frozen=True)
class Negation:
    body: Node


@dataclass(frozen=True)
class Chain:
    """Commands joined by `&&` and `||`."""

    first: Node
    rest: list[tuple[str, Node]]
    line: int


@dataclass(frozen=True)
class If:
    """Also `while`, whose body is read once."""

    condition: Node
    then: Node
    otherwise: Node
    line: int


@dataclass(frozen=True)
class Loop:
    """A `for` loop. Other loops have no name, and their body is read once."""

    name: str
    words: list[Word]
    body: Node
    line: int


@dataclass(frozen=True)
class Case:
    subject: Word
    arms: list[tuple[list[Word], Node]]
    line: int


@dataclass(frozen=True)
class Test:
    """`[[ ... ]]`."""

    words: list[Word]


@dataclass(frozen=True)
class Function:
    name: str
    body: Node


Node = Simple | Block | Subshell | Pipeline | Negation | Chain | If | Loop | Case | Test | Function | Arithmetic
EMPTY_BLOCK = Block([])
