"""Edits to a profile: `FLAG=VALUE` and `env.NAME=VALUE`, with `roles.ROLE.` in front for one role."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from servedeck.profiles.errors import InputError
from servedeck.profiles.model import FLAG_NAME, VARIABLE_NAME, Profile, Role
from servedeck.profiles.values import TableName, flag_name, flag_value, read_value, same_value, value_text

Canonical = Callable[[str], str]
"""Maps each spelling of a flag to one name."""
Part = TypeVar("Part", bound=Role)
"""A whole profile, or one of its roles."""

_KEY = re.compile(r"(?:roles\.(?P<role>prefill|decode|router)\.)?(?:(?P<table>env|flags)\.)?(?P<name>.*)", re.DOTALL)


@dataclass(frozen=True)
class Edit:
    """A new value for one flag or variable, of the whole profile or of one role."""

    table: TableName
    name: str
    value: Any
    """None unsets."""
    role: str = ""

    @property
    def key(self) -> str:
        key = f"env.{self.name}" if self.table == "env" else self.name
        if self.role:
            return f"roles.{self.role}.{key}"
        return key

    def __str__(self) -> str:
        return f"{self.key}={value_text(self.value, self.table)}"


def parse_edit(text: str) -> Edit:
    key, equals, typed = text.partition("=")
    parts = _KEY.fullmatch(key.strip())
    assert parts
    table: TableName
    if parts["table"] == "env":
        table = "env"
        name = parts["name"]
        is_name = VARIABLE_NAME.fullmatch(name)
    else:
        table = "flags"
        name = flag_name(parts["name"])
        is_name = FLAG_NAME.fullmatch(name)
    if not equals or not is_name or "\0" in text:
        raise InputError(f"{key!r} is not an edit.", "Write FLAG=VALUE or env.NAME=VALUE; nothing after = unsets.")
    value = read_value(typed.strip(), table) if typed.strip() else None
    if table == "flags":
        value = flag_value(value)
    return Edit(table, name, value, parts["role"] or "")


def apply_edits(profile: Profile, edits: list[Edit], canonical: Canonical = str) -> Profile:
    for edit in edits:
        if not edit.role:
            profile = _edited(profile, edit, canonical)
            continue
        if edit.role not in profile.roles:
            raise InputError(f"The profile has no role {edit.role}.")
        roles = {
            name: _edited(role, edit, canonical) if name == edit.role else role for name, role in profile.roles.items()
        }
        profile = profile.model_copy(update={"roles": roles})
    return profile


def _edited(part: Part, edit: Edit, canonical: Canonical) -> Part:
    if edit.table == "flags":
        table = dict(part.flags)
        spellings = [name for name in table if canonical(name) == canonical(edit.name)]
    else:
        table = dict(part.env)
        spellings = []
    # The file's own spelling and position of the flag are kept.
    first, *others = spellings or [edit.name]
    for name in others:
        del table[name]
    if edit.value is None:
        table.pop(first, None)
    else:
        table[first] = edit.value
    return part.model_copy(update={edit.table: table})


def changes(old: Profile, new: Profile, canonical: Canonical = str) -> list[tuple[Edit, Any]]:
    """The edits that turn one profile's flags and variables into another's, each with the old value."""
    found = _changes_of_part(old, new, "", canonical)
    for name, role in new.roles.items():
        found += _changes_of_part(old.roles.get(name, Role()), role, name, canonical)
    return found


def _changes_of_part(old: Role, new: Role, role: str, canonical: Canonical) -> list[tuple[Edit, Any]]:
    old_flags = {canonical(name): value for name, value in old.flags.items()}
    new_flags = {canonical(name): value for name, value in new.flags.items()}
    found = []
    for name in old_flags | new_flags:
        if not same_value(old_flags.get(name), new_flags.get(name)):
            found.append((Edit("flags", name, new_flags.get(name), role), old_flags.get(name)))
    for name in old.env | new.env:
        if old.env.get(name) != new.env.get(name):
            found.append((Edit("env", name, new.env.get(name), role), old.env.get(name)))
    return found
