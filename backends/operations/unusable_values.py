"""Refuses values that a profile can hold, but that no server should be given."""

from typing import Any

from servedeck.backends.operations.lost_commands import require_command
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.backends.protocol.masking import is_secret_flag
from servedeck.profiles.errors import InputError
from servedeck.profiles.model import Profile
from servedeck.profiles.values import is_reference


def refuse_unusable(profile: Profile, specs: list[ServerSpec]) -> None:
    for spec in specs:
        require_command(spec.command)
    _refuse_nul(profile, specs)
    _refuse_mistyped_references(specs)


def _refuse_nul(profile: Profile, specs: list[ServerSpec]) -> None:
    parts: dict[str, object] = {
        "cwd": profile.cwd,
        "python": profile.python,
        "stop_command": profile.stop_command,
        "log_command": profile.log_command,
    }
    for spec in specs:
        parts |= {"command": spec.command, **spec.flags, **spec.env}
    for name, value in parts.items():
        if _holds_nul(value):
            raise InputError(f"{name} holds a NUL character, which no program can be given.", "Nothing was changed.")


def _refuse_mistyped_references(specs: list[ServerSpec]) -> None:
    """A table that is not a valid reference would be passed as JSON, and that text would become the key."""
    for spec in specs:
        for name, value in spec.flags.items():
            takes_text = is_secret_flag(name) and not name.endswith("config")
            if takes_text and isinstance(value, dict) and not is_reference(value):
                raise InputError(
                    f"{name} is a table, but not a reference to a secret.",
                    'Write { file = "/path" }, { env = "NAME" } or { keep = true }.',
                )


def _holds_nul(value: Any) -> bool:
    """A table does not count, since it is passed as JSON, which escapes a NUL."""
    if is_reference(value):
        return _holds_nul(list(value.values()))
    if isinstance(value, list):
        return any(map(_holds_nul, value))
    return isinstance(value, str) and "\0" in value
