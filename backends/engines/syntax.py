"""Converts between a profile's flags and an engine's command line."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.protocol.masking import full_flag, is_secret_flag
from servedeck.backends.protocol.words import SecretReference, Word
from servedeck.profiles.values import Flags, flag_name, is_reference, scalar

_NEGATIONS = ("no-", "disable-")
_SWITCH = re.compile("(enable|disable|no|trust|enforce|skip)-")


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z][\w.-]*\+?(=|$)", word))  # vLLM's `-cc.custom_ops+` appends to a list


@dataclass
class _FlagWithValues:
    """A flag on a command line, with the words that follow it."""

    name: str
    words: list[str]


@dataclass(frozen=True)
class Syntax:
    """How an engine spells its flags and their values."""

    aliases: dict[str, str] = field(default_factory=dict)
    short: frozenset[str] = frozenset()
    """Names written with one dash."""
    positional: str = ""
    """The flag that a bare word stands for."""
    writes_positional: bool = False
    """Whether that flag is written as a bare word, as in `vllm serve MODEL`."""
    negatable: re.Pattern[str] | None = None
    """Switches that have a --no- form, for when there is no catalog to ask."""
    repeatable: frozenset[str] = frozenset()
    """Flags that may be given several times."""
    on_off_flags: frozenset[str] = frozenset()
    """Flags that take `on` and `off`."""
    attached_letters: dict[str, str] = field(default_factory=dict)
    """Short flags whose value follows with no space, as in `-O3`, each with the flag that it stands for."""
    takes_equals: bool = True
    """Whether it takes `--flag=value`."""

    def canonical(self, name: str, catalog: Catalog | None = None) -> str:
        """The one name under which all spellings of a flag are compared."""
        name, dot, key = flag_name(name).partition(".")
        name = self.aliases.get(name) or full_flag(name)
        if catalog and not name.startswith(_NEGATIONS) and (flag := catalog.find(name)):
            name = self.aliases.get(flag.name, flag.name)
        return name + dot + key

    def words(self, flags: Flags, catalog: Catalog | None = None) -> list[Word]:
        """The flags as words of a command line."""
        words: list[Word] = []
        for name, value in flags.items():
            canonical = self.canonical(name, catalog)
            if isinstance(value, bool) and canonical in self.on_off_flags:
                words += [self._spelled(name, catalog), "on" if value else "off"]
            elif value is False:
                words += self._switched_off(name, catalog)
            elif value is True:
                words += self._switched_on(name, catalog)
            elif self.writes_positional and canonical == self.positional:
                words.insert(0, _word(canonical, value))
            else:
                for values in _repeats(value):
                    words += self._with_values(self._spelled(name, catalog), [_word(canonical, v) for v in values])
        return words

    def _spelled(self, name: str, catalog: Catalog | None) -> str:
        if catalog and (known := catalog.spelled(name)):
            return known
        return f"-{name}" if name.partition(".")[0] in self.short else f"--{name}"

    def _is_negatable(self, name: str) -> bool:
        return bool(self.negatable and self.negatable.fullmatch(name))

    def _switched_on(self, name: str, catalog: Catalog | None) -> list[str]:
        flag = catalog.find(name) if catalog else None
        if flag and not flag.switch and not flag.value_optional:
            return [self._spelled(name, catalog), "true"]
        return [self._spelled(name, catalog)]

    def _switched_off(self, name: str, catalog: Catalog | None) -> list[str]:
        if catalog is None:
            canonical = self.canonical(name)
            return [f"--no-{canonical}"] if self._is_negatable(canonical) else []
        flag = catalog.find(name)
        if flag is None:
            return []
        if not flag.switch:
            return [self._spelled(name, catalog), "false"] if "bool" in flag.type.lower() else []
        if name.startswith(_NEGATIONS):
            return []
        negations = [spelling for spelling in flag.spellings if spelling.startswith(("--no-", "--disable-"))]
        return negations[:1]

    def _with_values(self, spelled: str, values: list[Word]) -> list[Word]:
        """Joins a value that starts with a dash to its flag, since alone it would be read as a flag itself."""
        if self.takes_equals and len(values) == 1 and isinstance(values[0], str) and re.match(r"-[^\d.]", values[0]):
            return [f"{spelled}={values[0]}"]
        return [spelled, *values]

    def parse(self, words: list[str], catalog: Catalog | None = None) -> tuple[Flags, list[str]]:
        """Reads a command line's arguments. Returns the flags, and the words that belong to no flag."""
        separators = [word for word in words if word == "--"]  # vllm-rs passes the flags after one to its engine
        bare_words, groups = self._group([word for word in words if word != "--"])
        has_positional = bare_words or any(group.words for group in groups if group.name == self.positional)
        if self.writes_positional and not has_positional:
            bare_words = _take_late_positional(groups)
        if self.positional and bare_words:
            groups.insert(0, _FlagWithValues(self.positional, [bare_words.pop(0)]))
        flags: Flags = {}
        for group in groups:
            self._add_flag(flags, group, catalog)
        return flags, [*bare_words, *separators]

    def _group(self, words: list[str]) -> tuple[list[str], list[_FlagWithValues]]:
        """Returns the words before the first flag, and each flag with the words that follow it."""
        bare_words = []
        groups: list[_FlagWithValues] = []
        for word in words:
            if word.startswith("-") and word[1:2] in self.attached_letters:
                value = word[2:]
                groups.append(
                    _FlagWithValues(self.attached_letters[word[1]], [value.removeprefix("=")] if value else [])
                )
            elif _is_flag(word):
                name, equals, value = word.partition("=")
                groups.append(_FlagWithValues(flag_name(name), [value] if equals else []))
            elif groups:
                groups[-1].words.append(word)
            else:
                bare_words.append(word)
        return bare_words, groups

    def _add_flag(self, flags: Flags, group: _FlagWithValues, catalog: Catalog | None) -> None:
        values = [scalar(word) for word in group.words]
        name = self.canonical(group.name, catalog)
        if not values and group.name.startswith("no-") and self._is_negatable(group.name[3:]):
            flags[self.canonical(group.name[3:], catalog)] = False
        elif name in self.repeatable or name.endswith("+"):
            flags.setdefault(name, []).append(values)
        elif not values:
            flags[name] = True
        else:
            flags[name] = values[0] if len(values) == 1 else values


def _repeats(value: Any) -> list[list[Any]]:
    """The values for each time that a flag is written. A list with a list in it repeats the flag."""
    if not isinstance(value, list):
        return [[value]]
    if not any(isinstance(item, list) for item in value):
        return [value]
    return [item if isinstance(item, list) else [item] for item in value]


def _take_late_positional(groups: list[_FlagWithValues]) -> list[str]:
    """Finds a model that was written after some flags, and removes it from the flag that it follows.

    It is a word after a switch, or a path after a flag's value.
    """
    for group in groups:
        words = group.words
        follows_switch = len(words) == 1 and _SWITCH.match(group.name) and not isinstance(scalar(words[0]), bool)
        follows_value = len(words) == 2 and "/" not in words[0] and re.fullmatch(r"[^=]*/[^=]*", words[1])
        if follows_switch or follows_value:
            return [words.pop()]
    return []


def secret_reference(name: str, source: dict[str, Any]) -> SecretReference:
    """`source` is what a profile has in a secret's place: `{env = ...}`, `{file = ...}` or `{keep = true}`."""
    if "env" in source:
        return SecretReference(name, env=str(source["env"]))
    if "file" in source:
        return SecretReference(name, file=str(source["file"]))
    return SecretReference(name)


def _word(name: str, value: Any) -> Word:
    if is_reference(value):
        return secret_reference(name, value)
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
    return SecretReference(name, value=text) if is_secret_flag(name) else text
