"""The flags that an installed engine accepts."""

import dataclasses
import difflib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from servedeck.backends.protocol.codec import decode
from servedeck.profiles.values import is_reference, snake

MARK = "@catalog "
"""Starts the line on which a catalog script prints its result."""
LEADING_NUMBER = "number"
"""The type of a value that C's `atoi` or `atof` reads, which ignore whatever follows the number."""
_NUMBER_TYPES = ("int", "float", LEADING_NUMBER)
_NUMBER_START = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+|inf|nan)", re.IGNORECASE)

# The end of each engine's catalog script, which has built `parser` by then. It runs under the server's Python.
DESCRIBE_PARSER = f"""
import json
def plain(value):
    return value if isinstance(value, (str, int, float, bool, type(None))) and value != "==SUPPRESS==" else None
def spellings(action):  # vLLM hides some from its help
    taken = [name for name, owner in parser._option_string_actions.items() if owner is action]
    return list(dict.fromkeys([*action.option_strings, *taken]))
print("\\n{MARK}" + json.dumps([dict(
    spellings=spellings(a), dest=a.dest, nargs=plain(a.nargs), type=getattr(a.type, "__name__", ""),
    choices=[str(c) for c in a.choices] if a.choices and len(a.choices) < 500 else [],
    default=plain(a.default), help=" ".join((a.help or "").split())[:600], action=type(a).__name__,
    removed=getattr(a, "error_message", None) or "",
) for a in parser._actions if a.option_strings and a.dest != "help"]))
"""


@dataclass(frozen=True)
class Flag:
    """One flag, as the installed engine describes it."""

    name: str
    spellings: tuple[str, ...]
    """Every name that it is accepted under, with its dashes."""
    field: str
    """Its name among the engine's settings, such as `tp_size`."""
    switch: bool = False
    many: bool = False
    """Whether it takes several values."""
    value_optional: bool = False
    type: str = ""
    choices: tuple[str, ...] = ()
    default: Any = None
    help: str = ""
    deprecated: bool = False
    removed: str = ""
    """For a flag that has been removed, the engine's message about that."""

    def objection(self, value: Any) -> str | None:
        """Why the engine would refuse a value."""
        if is_reference(value) or value is False:
            return None
        if self.switch or (value is True and self.value_optional):
            return None if value is True else "is a switch: write true or false"
        if value is True and self.type in _NUMBER_TYPES:
            return "needs a value"
        items = value if isinstance(value, list) else [value]
        is_repeated = any(isinstance(item, list) for item in items)
        if len(items) > 1 and not self.many and not is_repeated:
            return "takes one value"
        for item in items:
            text = json.dumps(item) if isinstance(item, bool) else str(item)
            if not isinstance(item, list) and (objection := self._objection_to_text(text)):
                return objection
        return None

    def _objection_to_text(self, text: str) -> str | None:
        if self.type == "int" and not _converts(int, text):
            return "needs a whole number"
        if self.type == "float" and not _converts(float, text):
            return "needs a number"
        if self.type == LEADING_NUMBER and not _NUMBER_START.match(text):
            return "needs a number"
        if self.choices and not self._is_choice(text):
            return f"must be one of {', '.join(self.choices)}"
        return None

    def _is_choice(self, text: str) -> bool:
        """An engine may convert a value before it looks among the choices."""
        if self.type == "int":
            return str(int(text)) in self.choices
        if self.type == "str":
            return text in self.choices
        if "optional" in self.type and text in ("", "None"):
            return True
        return snake(text.lower()) in [snake(choice.lower()) for choice in self.choices]

    def doubt(self, value: Any) -> str | None:
        """A warning for a value that the engine accepts, but that is probably not what was meant."""
        if value is True and self.type == "str" and not (self.switch or self.value_optional or self.choices):
            return "takes a value, and would get the word true"
        start = _NUMBER_START.match(value) if self.type == LEADING_NUMBER and isinstance(value, str) else None
        if start and not _converts(float, value):
            return f"would be read as {start[0].strip()}"
        return None


def _converts(kind: Callable[[str], object], text: str) -> bool:
    try:
        kind(text)
    except ValueError:
        return False
    return True


def _bare_name(spelling: str) -> str:
    return spelling.lstrip("-").replace("_", "-")


def _dashed(flag: Flag) -> list[str]:
    return [spelling.replace("_", "-") for spelling in flag.spellings]


def _closeness(flag: Flag, typed: str) -> int | None:
    """Ranks a flag for a search, where 0 is best. None if its name does not hold the typed letters in order."""
    names = [spelling.lstrip("-") for spelling in flag.spellings]
    if typed in names:
        return 0
    if any(name.startswith(typed) for name in names):
        return 1
    if typed in flag.name:
        return 2
    remaining_letters = iter(flag.name)
    return 3 if all(letter in remaining_letters for letter in typed) else None


class Catalog:
    """All flags of one installed version. With `prefixes`, a unique start of a name is accepted too, as by argparse."""

    def __init__(self, flags: list[Flag], prefixes: bool = True) -> None:
        self.flags = flags
        self.prefixes = prefixes
        self._by_name = {_bare_name(spelling): flag for flag in flags for spelling in flag.spellings}

    def spelled(self, name: str) -> str | None:
        """The name with the dashes and underscores that the engine wants.

        None if it has no flag of exactly that name.
        """
        if name not in self._by_name:
            return None
        return next(spelling for spelling in self._by_name[name].spellings if _bare_name(spelling) == name)

    def candidates(self, name: str) -> list[Flag]:
        """As argparse resolves a name: the exact one, else every flag that it is a prefix of."""
        if name in self._by_name:
            return [self._by_name[name]]
        if not self.prefixes:
            return []
        return [flag for flag in self.flags if any(spelling.startswith(f"--{name}") for spelling in _dashed(flag))]

    def find(self, name: str) -> Flag | None:
        """The one flag that a name stands for. In `flag.key`, the key of a JSON value is ignored."""
        found = self.candidates(name if name in self._by_name else name.partition(".")[0])
        return found[0] if len(found) == 1 else None

    def closest(self, name: str) -> list[str]:
        return difflib.get_close_matches(name, list(self._by_name), n=2, cutoff=0.7)

    def search(self, typed: str) -> list[Flag]:
        """Flags whose name holds the typed letters in order, best first."""
        matches = [flag for flag in self.flags if not flag.removed and _closeness(flag, typed) is not None]
        return sorted(matches, key=lambda flag: (_closeness(flag, typed), len(flag.name), flag.name))


@dataclass(frozen=True)
class _Action:
    """One argparse action, as DESCRIBE_PARSER prints it."""

    spellings: list[str]
    dest: str
    nargs: Any
    type: str
    choices: list[str]
    default: Any
    help: str
    action: str
    removed: str

    def flag(self) -> Flag:
        names = [spelling[2:] for spelling in self.spellings if spelling.startswith("--")] or [self.dest]
        name = next((name for name in names if snake(name) == self.dest), names[0])
        return Flag(
            name=name.replace("_", "-"),
            spellings=tuple(self.spellings),
            field=self.dest,
            switch=self.nargs == 0,
            many=self.nargs not in (None, "?", 0),
            value_optional=self.nargs in ("?", "*"),
            type=self.type,
            choices=tuple(self.choices),
            default=self.default,
            help=self.help.replace("%%", "%"),
            deprecated=self.action.startswith("Deprecated"),
            removed=self.removed,
        )


def from_argparse(output: str) -> Catalog:
    """Reads the output of a catalog script, in which imports may have printed before the mark."""
    document = output.rpartition(MARK)[2].partition("\n")[0]
    return Catalog([decode(_Action, action).flag() for action in json.loads(document)])


@dataclass(frozen=True)
class CatalogSource:
    """How the installed version of an engine is asked for its flags."""

    script: str = ""
    """Python code that prints the flags, run by the server's Python. If empty, the program is run with --help."""
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    read: Callable[[str], Catalog] = from_argparse
    package: str = ""
    """The package that the script needs, if that is not the engine's own."""
