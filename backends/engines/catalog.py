"""The flags that an installed engine accepts."""

import dataclasses
import difflib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from servedeck.profiles.values import is_reference, number, snake

MARK = "@catalog "

# The end of each engine's catalog script, which has built `parser` by then. It runs under the server's Python.
DESCRIBE_PARSER = f"""
import json
def plain(value):
    return value if isinstance(value, (str, int, float, bool, type(None))) and value != "==SUPPRESS==" else None
print("\\n{MARK}" + json.dumps([dict(
    spellings=a.option_strings, dest=a.dest, nargs=plain(a.nargs), type=getattr(a.type, "__name__", ""),
    choices=[str(c) for c in a.choices] if a.choices and len(a.choices) < 500 else [],
    default=plain(a.default), help=" ".join((a.help or "").split())[:600], action=type(a).__name__,
    removed=getattr(a, "error_message", None) or "",
) for a in parser._actions if a.option_strings and a.dest != "help"]))
"""


@dataclass(frozen=True)
class Flag:
    name: str
    spellings: tuple[str, ...]
    """With their dashes."""
    field: str
    switch: bool = False
    many: bool = False
    value_optional: bool = False
    type: str = ""
    choices: tuple[str, ...] = ()
    default: Any = None
    help: str = ""
    deprecated: bool = False
    removed: str = ""

    def objection(self, value: Any) -> str | None:
        """Why the engine would refuse a value."""
        if is_reference(value) or value is False:
            return None
        if self.switch or (value is True and self.value_optional):
            return None if value is True else "is a switch: write true or false"
        if value is True and "bool" not in self.type.lower():
            return "needs a value"
        if (
            isinstance(value, list)
            and len(value) != 1
            and not self.many
            and not any(isinstance(v, list) for v in value)
        ):
            return "takes one value"
        for item in value if isinstance(value, list) else [value]:
            if self.type == "int" and (number(item) is None or not str(item).lstrip("-").isdigit()):
                return "needs a whole number"
            if self.type == "float" and number(item) is None:
                return "needs a number"
            if self.choices and not isinstance(item, list) and str(item).lower() not in map(str.lower, self.choices):
                return f"must be one of {', '.join(self.choices)}"
        return None


class Catalog:
    def __init__(self, flags: list[Flag], prefixes: bool = True) -> None:
        self.flags = flags
        self.prefixes = prefixes
        self._by_name = {spelling.lstrip("-").replace("_", "-"): flag for flag in flags for spelling in flag.spellings}

    def spelled(self, name: str) -> str | None:
        flag = self._by_name.get(name)
        return next((s for s in (flag.spellings if flag else ()) if s.lstrip("-").replace("_", "-") == name), None)

    def candidates(self, name: str) -> list[Flag]:
        """As argparse resolves a name: the exact one, else every flag that it is a prefix of."""
        if name in self._by_name:
            return [self._by_name[name]]
        found = {flag.name: flag for spelling, flag in self._by_name.items() if spelling.startswith(name)}
        return list(found.values()) if self.prefixes else []

    def find(self, name: str) -> Flag | None:
        found = self.candidates(name.partition(".")[0])
        return found[0] if len(found) == 1 else None

    def closest(self, name: str) -> list[str]:
        return difflib.get_close_matches(name, list(self._by_name), n=2, cutoff=0.7)

    def search(self, typed: str) -> list[Flag]:
        """Flags whose name holds the typed letters in order, best first."""

        def rank(flag: Flag) -> tuple[int, int] | None:
            names = [spelling.lstrip("-") for spelling in flag.spellings]
            letters = iter(flag.name)
            tests = (
                typed in names,
                any(name.startswith(typed) for name in names),
                typed in flag.name,
                all(letter in letters for letter in typed),
            )
            return (tests.index(True), len(flag.name)) if any(tests) else None

        ranked = [(place, flag.name, flag) for flag in self.flags if not flag.removed and (place := rank(flag))]
        return [flag for _, _, flag in sorted(ranked, key=lambda entry: entry[:2])]


def from_argparse(output: str) -> Catalog:
    flags = []
    for action in json.loads(output.rpartition(MARK)[2].split("\n")[0]):
        names = [spelling[2:] for spelling in action["spellings"] if spelling.startswith("--")] or [action["dest"]]
        flags.append(
            Flag(
                name=next((name for name in names if snake(name) == action["dest"]), names[0]).replace("_", "-"),
                spellings=tuple(action["spellings"]),
                field=action["dest"],
                switch=action["nargs"] == 0,
                many=action["nargs"] not in (None, "?", 0),
                value_optional=action["nargs"] in ("?", "*"),
                type=action["type"],
                choices=tuple(action["choices"]),
                default=action["default"],
                help=action["help"].replace("%%", "%"),
                deprecated=action["action"].startswith("Deprecated"),
                removed=action["removed"],
            )
        )
    return Catalog(flags)


@dataclass(frozen=True)
class CatalogSource:
    """How the installed version of an engine is asked for its flags."""

    script: str = ""
    """Runs under the server's Python. With none, the program is run with --help."""
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    read: Callable[[str], Catalog] = from_argparse
