"""The variables of a script, with what is in doubt about each, and a way to take changes back."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from servedeck.profiles.errors import InputError
from servedeck.profiles.importing.notes import Note

FOLDER = "the folder"
VIRTUALENV = "the virtual environment"
ARGUMENTS = "the arguments"
EXPORT_ALL = "set -a"
"""The shell's own state is kept as variables, under names that no script can use."""
MOST_DOUBTS = 40
_CHARACTERS_PER_STEP = 200


@dataclass(frozen=True)
class Variable:
    """A shell variable. Its doubts are notes that say why its value may be wrong."""

    values: tuple[str, ...] | None = None
    """One value, or several for an array. None if the script has not set it, so that it may be inherited."""
    keys: tuple[str, ...] | None = None
    """The keys of an associative array."""
    exported: bool = False
    doubts: frozenset[Note] = frozenset()

    @property
    def text(self) -> str:
        """What `$NAME` gives: its first value, or nothing."""
        return self.values[0] if self.values else ""

    def with_doubts(self, doubts: Iterable[Note]) -> "Variable":
        joined = self.doubts.union(doubts)
        return replace(self, doubts=joined if len(joined) <= MOST_DOUBTS else frozenset(sorted(joined)[:MOST_DOUBTS]))


_INHERITED = Variable()


class Variables:
    """A script's variables. It also limits the work done, since a few lines can loop or double a value without end."""

    def __init__(self, most_steps: int) -> None:
        self.statement_doubts: set[Note] = set()
        """The doubts of the values that the current statement has read."""
        self._steps_left = most_steps
        self._current: dict[str, Variable] = {}
        self._before: list[dict[str, Variable]] = []
        self._exports: list[tuple[str, Variable]] = []

    def count_work(self, steps: int = 1, characters: int = 0) -> None:
        self._steps_left -= steps + characters // _CHARACTERS_PER_STEP
        if self._steps_left < 0:
            raise InputError("Its loops or values are too large to follow.", "Import only the part with the launch.")

    def peek(self, name: str) -> Variable:
        """A variable, without passing its doubts on to the current statement."""
        return self._current.get(name, _INHERITED)

    def read(self, name: str) -> Variable:
        """A variable, whose doubts the current statement takes on."""
        variable = self.peek(name)
        self.statement_doubts |= variable.doubts
        return variable

    def text(self, name: str) -> str:
        return self.read(name).text

    def put(self, name: str, variable: Variable) -> None:
        old = self.peek(name)
        if self._before:
            self._before[-1].setdefault(name, old)
        if variable.exported or old.exported:
            self.count_work(characters=len(variable.text))
            self._exports.append((name, variable))
        self._current[name] = variable

    def set(self, name: str, *values: str, keys: tuple[str, ...] | None = None) -> None:
        """Sets a variable. It gets the doubts of everything that the current statement has read."""
        exported = self.peek(name).exported or bool(self.peek(EXPORT_ALL).values and name.isidentifier())
        self.put(name, Variable(values, keys, exported).with_doubts(self.statement_doubts))

    @contextlib.contextmanager
    def statement(self) -> Iterator[None]:
        outer, self.statement_doubts = self.statement_doubts, set()
        yield
        if len(outer) < MOST_DOUBTS:
            outer |= self.statement_doubts
        self.statement_doubts = outer

    @contextlib.contextmanager
    def trial(self) -> Iterator[dict[str, Variable]]:
        """Undoes all changes made within the block. The dictionary that it yields is filled with them at the end."""
        changes: dict[str, Variable] = {}
        self._before.append({})
        yield changes
        for name, old in list(self._before[-1].items()):
            changes[name] = self.peek(name)
            self.put(name, old)
        self._before.pop()

    @property
    def export_position(self) -> int:
        return len(self._exports)

    def exported_at(self, export_position: int) -> dict[str, Variable]:
        """The exported variables at an earlier point.

        They are worked out on demand, since a copy for every command would take quadratic time.
        """
        self.count_work(steps=export_position // 5)
        return {name: variable for name, variable in dict(self._exports[:export_position]).items() if variable.exported}
