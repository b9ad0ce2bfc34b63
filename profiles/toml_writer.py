"""Changes a profile's TOML text in place, so that comments, order and spellings survive.

It is imported only for writing, since tomlkit is slow to import.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import tomlkit

from servedeck.profiles.model import LINKING_KEYS, PROFILE_KEYS, Profile
from servedeck.profiles.values import flag_name

_STRING_OR_COMMENT = re.compile(
    r'''"""(?:\\.|[^\\])*?"{3,5}|'{3}.*?'{3,5}|"(?:\\.|[^"\\])*"|'[^']*'|(?P<comment>#[^\r\n]*)''', re.DOTALL
)


def updated_toml(text: str, old: Profile | None, new: Profile, inherited: Profile | None) -> str:
    """Rewrites `text` to say `new`. `old` is the profile that it gives now, including what comes from `inherited`."""
    document = tomlkit.parse(text)
    unset = _update_table(document, _keys_of(old), new.document(), _keys_of(inherited), "")
    if unset:
        document["unset"] = sorted({*document.get("unset", []), *unset})
    return tomlkit.dumps(document)


def standalone_toml(text: str, profile: Profile) -> str:
    """The text with all that it inherits written out, for a folder that does not have the profile it extends."""
    document = tomlkit.parse(text)
    for key in LINKING_KEYS:
        document.pop(key, None)
    return updated_toml(tomlkit.dumps(document), None, profile, None)


def with_comments_changed(text: str, change: Callable[[str], str]) -> str:
    return _STRING_OR_COMMENT.sub(lambda found: change(found[0]) if found["comment"] else found[0], text)


def _keys_of(profile: Profile | None) -> dict[str, Any]:
    return profile.document() if profile else {}


def _changed_keys(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Compares by repr, since 1, 1.0 and true are equal in Python but not in a file."""
    return [key for key in old | new if repr(old.get(key)) != repr(new.get(key))]


def _update_table(
    table: Any, old: dict[str, Any], new: dict[str, Any], inherited: dict[str, Any], prefix: str
) -> list[str]:
    """`prefix` is the table's dotted name. Returns the inherited keys that `unset` has to name."""
    if prefix.endswith(("flags.", "env.")):
        return _update_flags_or_env(table, old, new, inherited, prefix)
    unset = []
    for key in _changed_keys(old, new):
        value = new.get(key)
        if isinstance(new.get(key, old.get(key)), dict):
            if value or key in old or prefix == "roles.":  # a role counts even when it is empty
                child = table.setdefault(key, tomlkit.table(is_super_table=key == "roles"))
                unset += _update_table(child, old.get(key, {}), value or {}, inherited.get(key, {}), f"{prefix}{key}.")
        elif value is None:
            table.pop(key, None)
        else:
            table[key] = value
    return unset


def _update_flags_or_env(
    table: Any, old: dict[str, Any], new: dict[str, Any], inherited: dict[str, Any], prefix: str
) -> list[str]:
    unset = []
    for key in _changed_keys(old, new):
        spelling = _spelling(table, key, is_flag=prefix.endswith("flags."))
        value = new.get(key)
        if value is None:
            table.pop(spelling, None)
            if key in inherited:
                unset.append(prefix.removesuffix("flags.") + key)
        elif _holds_null(value):  # TOML has no null, and the engine gets a table as JSON anyway
            table[spelling] = json.dumps(value, separators=(",", ":"), default=str)
        elif isinstance(value, dict):
            inline = tomlkit.inline_table()
            inline.update(value)
            table[spelling] = inline
        else:
            table[spelling] = value
    return unset


def _holds_null(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_null, value.values()))
    return any(map(_holds_null, value)) if isinstance(value, list) else value is None


def _spelling(table: Any, key: str, is_flag: bool) -> Any:
    """The key as the table has it, or as it is to be added."""
    if is_flag:
        for typed in table:
            if flag_name(typed) == key:
                return typed
    if key in PROFILE_KEYS and key not in table:
        quoted, _ = tomlkit.key_value(f'"{key}" = 0')  # without quotes it would read as a misplaced key
        return quoted
    return key
