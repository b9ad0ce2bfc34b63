"""A profile as it may be shown, stored in a record or copied."""

import json
from typing import Any, TypeVar

from servedeck.backends.protocol.masking import (
    ENGINE_MASK,
    MASK,
    is_secret_flag,
    is_secret_variable,
    mask_command,
    mask_options,
    mask_text,
    split_argv,
)
from servedeck.profiles.model import Profile, Role
from servedeck.profiles.values import KEEP, is_reference

Part = TypeVar("Part", bound=Role)


def without_secrets(part: Part) -> Part:
    """The profile with each secret that it spells out replaced by `{ keep = true }`, which uses the node's copy."""
    update: dict[str, object] = {
        "command": split_argv(part.command)[0],
        "flags": {name: _redacted(value, is_secret_flag(name)) for name, value in part.flags.items()},
        "env": {name: _redacted(value, is_secret_variable(name, str(value))) for name, value in part.env.items()},
    }
    if isinstance(part, Profile):
        update["roles"] = {name: without_secrets(role) for name, role in part.roles.items()}
        if part.launcher:
            update["launcher"] = part.launcher.model_copy(update={"options": mask_options(part.launcher.options)})
        update["stop_command"] = mask_command(part.stop_command)
        update["log_command"] = mask_command(part.log_command)
        # A webhook's URL is a secret that looks like any other URL, so all the arguments are masked.
        update["on_alert"] = [*part.on_alert[:1], MASK] if part.on_alert[1:] else part.on_alert
    return part.model_copy(update=update)


def _redacted(value: Any, has_secret_name: bool) -> Any:
    if value is False or is_reference(value):
        return value
    # A table or a list can hold a signed URL or a key as well as plain text can.
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    if has_secret_name or value == ENGINE_MASK or MASK in mask_text(text):
        return KEEP
    return value
