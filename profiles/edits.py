"""Edits to a profile: FLAG=VALUE, env.NAME=VALUE, and the same behind roles.ROLE."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from servedeck.profiles.errors import InputError
from servedeck.profiles.model import FLAG_NAME, VARIABLE_NAME, Profile, Role
from servedeck.profiles.values import flag_name, flag_value, read_value, same_value, value_text

Canonical = Callable[[str], str]
"""Maps each spelling of a flag to one name."""


@dataclass(frozen=True)
class Edit:
    table: str
    """`flags` or `env`."""
    name: str
    value: Any
    """None unsets."""
    role: str = ""

    @property
    def key(self) -> str:
        return (f"roles.{self.role}." if self.role else "") + ("env." if self.table == "env" else "") + self.name

    def __str__(self) -> str:
        return f"{self.key}={value_text(self.value, self.table)}"


def parse_edit(text: str) -> Edit:
    key, equals, typed = text.partition("=")
    parts = re.fullmatch(r"(?:roles\.(prefill|decode|router)\.)?(?:(env|flags)\.)?(.*)", key.strip(), re.DOTALL)
    assert parts
    table = parts[2] or "flags"
    name = parts[3] if table == "env" else flag_name(parts[3])
    if not equals or "\0" in text or not (VARIABLE_NAME if table == "env" else FLAG_NAME).fullmatch(name):
        raise InputError(f"{key!r} is not an edit.", "Write FLAG=VALUE or env.NAME=VALUE; nothing after = unsets.")
    value = read_value(typed.strip(), table) if typed.strip() else None
    return Edit(table, name, flag_value(value) if table == "flags" else value, parts[1] or "")


def apply_edits(profile: Profile, edits: list[Edit], canonical: Canonical = str) -> Profile:
    for edit in edits:
        if not edit.role:
            profile = profile.model_copy(update=_edited(profile, edit, canonical))
            continue
        roles: dict[Any, Role] = dict(profile.roles)
        if edit.role not in roles:
            raise InputError(f"The profile has no role {edit.role}.")
        roles[edit.role] = roles[edit.role].model_copy(update=_edited(roles[edit.role], edit, canonical))
        profile = profile.model_copy(update={"roles": roles})
    return profile


def _edited(part: Role, edit: Edit, canonical: Canonical) -> dict[str, Any]:
    table = dict(getattr(part, edit.table))
    identify = canonical if edit.table == "flags" else str
    # The file's own spelling and position of the flag are kept.
    first, *others = [name for name in table if identify(name) == identify(edit.name)] or [edit.name]
    for name in others:
        del table[name]
    if edit.value is None:
        table.pop(first, None)
    else:
        table[first] = edit.value
    return {edit.table: table}


def changes(old: Profile, new: Profile, canonical: Canonical = str) -> list[tuple[Edit, Any]]:
    """The edits that turn one profile's flags and variables into another's, each with the old value."""
    parts: list[tuple[str, Role, Role]] = [("", old, new)]
    parts += [(role, old.roles.get(role, Role()), part) for role, part in new.roles.items()]
    found = []
    for role, before, after in parts:
        for table, identify in (("flags", canonical), ("env", str)):
            a, b = ({identify(name): value for name, value in getattr(p, table).items()} for p in (before, after))
            equal = same_value if table == "flags" else lambda x, y: x == y
            for name in {**a, **b}:
                if not equal(a.get(name), b.get(name)):
                    found.append((Edit(table, name, b.get(name), role), a.get(name)))
    return found
