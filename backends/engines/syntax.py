"""Between a profile's flags and an engine's command line."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.protocol.masking import full_flag, is_secret_flag
from servedeck.backends.protocol.words import SecretReference, Word
from servedeck.profiles.values import Flags, flag_name, is_reference, scalar

_SWITCH = re.compile("(enable|disable|no|trust|enforce|skip)-")


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z][\w.-]*\+?(=|$)", word))  # vLLM's `-cc.custom_ops+` appends to a list


@dataclass(frozen=True)
class Syntax:
    aliases: dict[str, str] = field(default_factory=dict)
    short: frozenset[str] = frozenset()
    """Names written with one dash."""
    positional: str = ""
    """The flag that a bare word stands for."""
    writes_positional: bool = False
    negatable: re.Pattern[str] | None = None
    """Switches that have a --no- form, for when there is no catalog to ask."""
    repeatable: frozenset[str] = frozenset()
    worded: frozenset[str] = frozenset()
    """Flags that take `on` and `off`."""
    glued: dict[str, str] = field(default_factory=dict)
    """Letters that take their value with no space, and the flags that they stand for."""
    equals: bool = True

    def canonical(self, name: str, catalog: Catalog | None = None) -> str:
        name, dot, key = flag_name(name).partition(".")
        name = self.aliases.get(name) or full_flag(name)
        flag = catalog.find(name) if catalog and not name.startswith(("no-", "disable-")) else None
        return (self.aliases.get(flag.name, flag.name) if flag else name) + dot + key

    def _spelled(self, name: str, catalog: Catalog | None) -> str:
        known = catalog.spelled(name) if catalog else None
        return known or ("-" if name.partition(".")[0] in self.short else "--") + name

    def _negated(self, name: str, catalog: Catalog | None) -> list[Word]:
        full = self.canonical(name, catalog)
        if catalog is None:
            return [f"--no-{full}"] if self.negatable and self.negatable.fullmatch(full) else []
        flag = catalog.find(name)
        if flag and not flag.switch:
            return [self._spelled(name, catalog), "false"] if "bool" in flag.type.lower() else []
        spellings = flag.spellings if flag and not name.startswith(("no-", "disable-")) else ()
        return [*[spelling for spelling in spellings if spelling.startswith(("--no-", "--disable-"))][:1]]

    def words(self, flags: Flags, catalog: Catalog | None = None) -> list[Word]:
        words: list[Word] = []
        for name, value in flags.items():
            full, spelled = self.canonical(name, catalog), self._spelled(name, catalog)
            flag = catalog.find(name) if catalog else None
            if isinstance(value, bool) and full in self.worded:
                words += [spelled, "on" if value else "off"]
            elif value is False:
                words += self._negated(name, catalog)
            elif value is True:
                words += [spelled] if not flag or flag.switch or flag.value_optional else [spelled, "true"]
            elif self.writes_positional and full == self.positional:
                words.insert(0, _word(full, value))
            else:
                repeats = value if isinstance(value, list) and any(isinstance(v, list) for v in value) else [value]
                for values in repeats:
                    items = [_word(full, item) for item in (values if isinstance(values, list) else [values])]
                    glued = (
                        self.equals and len(items) == 1 and isinstance(items[0], str) and re.match(r"-[^\d.]", items[0])
                    )
                    words += [f"{spelled}={items[0]}"] if glued else [spelled, *items]
        return words

    def parse(self, words: list[str], catalog: Catalog | None = None) -> tuple[Flags, list[str]]:
        """The flags, and the words that belong to none."""
        groups: list[tuple[str, list[str]]] = [(self.positional, [])]
        for word in words:
            if word[:1] == "-" and word[1:2] in self.glued:
                groups.append((self.glued[word[1]], [word[2:].removeprefix("=")] if word[2:] else []))
            elif _is_flag(word):
                name, equals, value = word.partition("=")
                groups.append((flag_name(name), [value] if equals else []))
            else:
                groups[-1][1].append(word)
        if self.writes_positional and not any(texts for name, texts in groups if name == self.positional):
            groups[0][1].extend(_late_positional(groups))
        stray = groups[0][1][bool(self.positional) :]
        del groups[0][1][bool(self.positional) :]
        flags: Flags = {}
        for name, texts in groups if groups[0][1] else groups[1:]:
            values, full = [scalar(text) for text in texts], self.canonical(name, catalog)
            if not values and name.startswith("no-") and self.negatable and self.negatable.fullmatch(name[3:]):
                flags[self.canonical(name[3:], catalog)] = False
            elif full in self.repeatable or full.endswith("+"):
                flags.setdefault(full, []).append(values)
            else:
                flags[full] = True if not values else values[0] if len(values) == 1 else values
        return flags, stray


def _late_positional(groups: list[tuple[str, list[str]]]) -> list[str]:
    """Takes out a word that follows a switch, or a path that follows a flag's value."""
    for name, texts in groups:
        after_switch = len(texts) == 1 and _SWITCH.match(name) and not isinstance(scalar(texts[0]), bool)
        if after_switch or (len(texts) == 2 and re.fullmatch(r"[^=]*/[^=]*", texts[1]) and "/" not in texts[0]):
            return [texts.pop()]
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
