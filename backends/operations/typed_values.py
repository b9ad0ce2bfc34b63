"""Values that a profile can hold, but that no server should be given."""

from typing import Any

from servedeck.backends.operations.members import Member
from servedeck.backends.protocol.masking import is_secret_flag
from servedeck.profiles.errors import InputError
from servedeck.profiles.model import Profile
from servedeck.profiles.values import is_reference

Json = dict[str, Any]


def refuse_unusable(profile: Profile, members: list[Member]) -> None:
    _refuse_nul(profile, members)
    _refuse_mistyped_references(members)


def _refuse_nul(profile: Profile, members: list[Member]) -> None:
    parts: Json = {"cwd": profile.cwd, "python": profile.python}
    parts |= {"stop_command": profile.stop_command, "log_command": profile.log_command}
    for member in members:
        parts |= {"command": member.command, **member.flags, **member.env}
    for name, value in parts.items():
        if _holds_nul(value):
            raise InputError(f"{name} holds a NUL character, which no program can be given.", "Nothing was changed.")


def _refuse_mistyped_references(members: list[Member]) -> None:
    """Any other table is passed as JSON, which would then be the key."""
    for member in members:
        for name, value in member.flags.items():
            takes_text = is_secret_flag(name) and not name.endswith("config")
            if takes_text and isinstance(value, dict) and not is_reference(value):
                raise InputError(
                    f"{name} is a table, but not a reference to a secret.",
                    'Write { file = "/path" }, { env = "NAME" } or { keep = true }.',
                )


def _holds_nul(value: Any) -> bool:
    """A table is passed as JSON, which escapes it."""
    if is_reference(value):
        return _holds_nul(list(value.values()))
    return any(map(_holds_nul, value)) if isinstance(value, list) else isinstance(value, str) and "\0" in value
