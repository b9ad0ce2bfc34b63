"""Finding, reading and writing profile files."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from servedeck.profiles.errors import ExistsError, InputError
from servedeck.profiles.files import create_text, expand_home, line_of, parse_toml, read_text, write_text
from servedeck.profiles.launcher import Launcher
from servedeck.profiles.locations import EXAMPLES
from servedeck.profiles.misplaced import misplaced_in_profile
from servedeck.profiles.model import LINKING_KEYS, PROFILE_KEYS, Profile, Slo
from servedeck.profiles.problems import describe_problems
from servedeck.profiles.text import invalid_text_at
from servedeck.profiles.values import TableName, flag_name

PROFILE_NAME = re.compile(r"\w[\w.+-]{0,63}")
_UNSET_KEY = re.compile(r"(?:roles\.(?P<role>\w+)\.)?(?P<env>env\.)?(?P<name>.*)", re.DOTALL)


@dataclass(frozen=True)
class ProfileFile:
    """A profile with the file that it was read from."""

    path: Path
    text: str
    profile: Profile
    inherited: Profile | None = None
    """The profile that it extends."""

    @property
    def name(self) -> str:
        return self.path.stem


class ProfileStore:
    """The folder of saved profiles."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def names(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.toml"))

    def path_of(self, name: str) -> Path:
        if not PROFILE_NAME.fullmatch(name):
            raise InputError(f"{name!r} cannot name a profile.", "Use letters, digits, '.', '_' and '-'.")
        return self.folder / f"{name}.toml"

    def path_of_new(self, name: str) -> Path:
        path = self.path_of(name)
        if os.path.lexists(path):
            raise ExistsError(f"{path} exists already.", "Choose another name.")
        return path

    def locate(self, name_or_path: str) -> Path:
        path = expand_home(name_or_path)
        if "/" in name_or_path:
            return path
        if name_or_path.endswith(".toml"):
            return path if path.exists() else self.folder / name_or_path
        saved = self.path_of(name_or_path)
        if saved.exists() and path.is_file():
            raise InputError(
                f"{name_or_path} is both a saved profile and a file here.", f"Write ./{name_or_path} or {saved}."
            )
        if saved.exists():
            return saved
        if path.is_file():
            return path
        close = difflib.get_close_matches(name_or_path, self.names(), n=1)
        advice = f"Did you mean {close[0]}?" if close else "See `servedeck profile list`, or give a path."
        raise InputError(f"No profile named {name_or_path} in {self.folder}.", advice)

    def has(self, name_or_path: str) -> bool:
        try:
            return self.locate(name_or_path).exists()
        except InputError:
            return False

    def find(self, name_or_path: str) -> ProfileFile | None:
        """Like `load`, but None if there is no usable file, as for the name of another operator's profile."""
        try:
            return self.load(name_or_path)
        except InputError:
            return None

    def load(self, name_or_path: str) -> ProfileFile:
        return read_profile(self.locate(name_or_path))


def examples() -> list[ProfileFile]:
    return [read_profile(path) for path in sorted(EXAMPLES.glob("*.toml"))]


def read_profile(path: Path, extending: tuple[Path, ...] = ()) -> ProfileFile:
    if path.resolve() in extending:
        raise InputError(
            f"{path}: extends: the profile extends itself.", "Remove `extends` from one of the profiles in the loop."
        )
    text = read_text(path)
    own = parse_toml(text, path)
    _restore_integer_spelling(own, text)
    problems = _repeated_flags(own, path, text)
    inherited = _parent(own, path, text, extending)
    keys = {key: value for key, value in own.items() if key not in LINKING_KEYS}
    base = inherited.document() if inherited else {}
    for key in dict.fromkeys(own.get("unset", [])):
        if not _unset(base, key):
            problems.append(f"{path}:{line_of(text, ('unset',))}: unset: no inherited flag or variable is named {key}")
    merged = _merged(base, keys)
    if misplaced := misplaced_in_profile(path, text, own, merged):
        # What validation would say about these keys only follows from their place.
        raise InputError("\n".join([*misplaced, *problems]), "Correct the file.")
    try:
        profile = Profile.model_validate(merged)
    except ValidationError as error:
        problems += describe_problems(error, path, text, (*PROFILE_KEYS, *Slo.model_fields, *Launcher.model_fields))
    if problems:
        raise InputError("\n".join(problems), "Correct the file. The engine's flags belong under [flags].")
    return ProfileFile(path.absolute(), text, profile, inherited)


def _tables(document: dict[str, Any], name: TableName) -> dict[tuple[str, ...], dict[str, Any]]:
    """A file's `flags` or `env` tables, at the top and in each role, by the keys that lead to them."""
    parts: dict[tuple[str, ...], Any] = {(): document}
    roles = document.get("roles")
    if isinstance(roles, dict):
        parts |= {("roles", role): part for role, part in roles.items()}
    return {
        (*keys, name): part[name]
        for keys, part in parts.items()
        if isinstance(part, dict) and isinstance(part.get(name), dict)
    }


def _restore_integer_spelling(own: dict[str, Any], text: str) -> None:
    """Gives integers in `[env]` back the text that was typed, which tomllib drops: `0x10` must not become 16."""
    tables = _tables(own, "env")
    if not any(type(value) is int for table in tables.values() for value in table.values()):
        return
    import tomlkit

    as_typed = _tables(tomlkit.parse(text), "env")
    for keys, table in tables.items():
        for name, value in table.items():
            if type(value) is int:
                table[name] = as_typed[keys][name].as_string()


def _parent(own: dict[str, Any], path: Path, text: str, extending: tuple[Path, ...]) -> Profile | None:
    name = own.get("extends")
    unset = own.get("unset", [])
    if not isinstance(unset, list) or not all(isinstance(key, str) for key in unset):
        raise InputError(f"{path}:{line_of(text, ('unset',))}: unset: must be a list of names")
    if name is None:
        return None
    parent = path.parent / expand_home(f"{str(name).removesuffix('.toml')}.toml")
    if not parent.is_file():
        raise InputError(f"{path}:{line_of(text, ('extends',))}: extends: there is no {parent}")
    return read_profile(parent, (*extending, path.resolve())).profile


def _unset(document: dict[str, Any], key: str) -> bool:
    """Remove an inherited flag or variable. Returns whether it was there."""
    parts = _UNSET_KEY.fullmatch(key)
    assert parts
    if parts["role"]:
        document = document.get("roles", {}).get(parts["role"], {})
    if parts["env"]:
        removed = document.get("env", {}).pop(parts["name"], None)
    else:
        removed = document.get("flags", {}).pop(flag_name(parts["name"]), None)
    return removed is not None


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in own.items():
        if not (isinstance(value, dict) and isinstance(base.get(key), dict)):
            result[key] = value
        elif key in ("flags", "env"):
            result[key] = base[key] | value  # a flag's own JSON value is replaced whole
        else:
            result[key] = _merged(base[key], value)
    return result


def _repeated_flags(own: dict[str, Any], path: Path, text: str) -> list[str]:
    problems = []
    for table_keys, flags in _tables(own, "flags").items():
        for name, count in Counter(map(flag_name, flags)).items():
            if count > 1:
                keys = (*table_keys, name)
                problems.append(f"{path}:{line_of(text, keys)}: {'.'.join(keys)}: appears twice, in two spellings")
    return problems


def _require_text(profile: Profile) -> None:
    if key := invalid_text_at(profile.document()):
        raise InputError(
            f"{key} holds a byte that is not UTF-8, which a profile cannot store. Nothing was written.",
            "Change that value, or set it in a wrapper script.",
        )


def copy_profile(original: ProfileFile, path: Path, profile: Profile, masked: Callable[[str], str]) -> ProfileFile:
    """Save a profile as a new file, with the original's layout and its comments, which pass through `masked`."""
    from servedeck.profiles.toml_writer import standalone_toml, updated_toml, with_comments_changed

    _require_text(profile)
    text = updated_toml(original.text, original.profile, profile, original.inherited)
    if original.inherited and original.path.parent.resolve() != path.parent.resolve():
        text = standalone_toml(text, profile)
    create_text(path, with_comments_changed(text, masked))
    return read_profile(path)


def write_profile(path: Path, profile: Profile, opened: ProfileFile | None = None) -> ProfileFile:
    """Save a profile. Given the file as it was opened, only what changed is touched."""
    from servedeck.profiles.toml_writer import updated_toml

    _require_text(profile)
    if opened is None:
        create_text(path, profile_text(profile))
    elif path.exists() and read_text(path) != opened.text:
        raise InputError(f"{path} changed on disk since it was opened; nothing was written.")
    else:
        write_text(path, updated_toml(opened.text, opened.profile, profile, opened.inherited))
    return read_profile(path)


def profile_text(profile: Profile) -> str:
    """The profile as a new file would hold it."""
    from servedeck.profiles.toml_writer import updated_toml

    return updated_toml("", None, profile, None)
