"""What each stored file must look like. One that does not is skipped, so that it hides no other."""

from __future__ import annotations

from typing import Any, NamedTuple

from servedeck.backends.agent.common import Json

FORMAT = 1
NUMBER = (int, float)
ANY_KEY = "*"


class Required(NamedTuple):
    """Any other key may be missing."""

    shape: Any


class Nullable(NamedTuple):
    shape: Any


_TEXTS = {ANY_KEY: str}
_FIGURE = Nullable(NUMBER)
_IDENTITY = (int, int)
_REPORT = {"flags": dict, "derived": dict, "kv_tokens": Nullable(int), "version": Nullable(str)}
_ROLE = {"flags": dict, "env": dict, "command": [str]}
_MEMBER = {"node": Required(str), "port": Required(int), "role": Required(str)}
_PROFILE = {**_ROLE, "env": Required(dict), "roles": {ANY_KEY: _ROLE}, "stop_command": [str], "log_command": [str]}
_RUN = {
    "engine": Required(str),
    "port": Required(int),
    "name": Nullable(str),
    "role": str,
    "profile": _PROFILE,
    "edits": [str],
    "stop_command": [str],
    "deployment": {"id": str, "members": Required([_MEMBER])},
    "rollback_of": {"node": Required(str), "run": Required(int)},
    "falls_back_to": [{"run": Required(int), "label": Required(str)}],
    **dict.fromkeys(("path", "log", "cwd", "user", "program", "supervisor"), Nullable(str)),
}
_COMMAND = {"argv": Required([str]), "env": Nullable(_TEXTS)}
PARTS: Json = {
    "run": {**_RUN, **_COMMAND, "started": Required(NUMBER), "run": int},
    "process": _COMMAND,
    "status": {
        **dict.fromkeys(("pid", "start", "session", "exit"), Nullable(int)),
        **dict.fromkeys(("launched", "ready_at", "ended"), _FIGURE),
        **dict.fromkeys(("boot", "token", "error", "cause", "unanswered", "unproved"), Nullable(str)),
        "port": int,
        "keeper": _IDENTITY,
        "members": [_IDENTITY],
        "steps": [str],
        "phases": [{"name": Required(str), "time": Required(NUMBER)}],
        "workers": _TEXTS,
        "log_mark": Nullable({"size": Required(int), "digest": Required(str)}),
    },
    "stop": {"user": Required(str), "keeper": Required(_IDENTITY), "time": NUMBER, "next": Nullable(_RUN)},
    "facts": {
        "code": Nullable({"versions": Required(dict), "python": Nullable(str), "edited": Nullable(dict)}),
        "models": Nullable({ANY_KEY: {"config": Required(Nullable(dict)), "weight_bytes": Required(_FIGURE)}}),
        "hardware": {"gpus": Required([{"total_mib": Required(_FIGURE)}])},
    },
    "effective": _REPORT,
    "summary": {**_REPORT, "state": Required(str), "cause": Nullable(str), "phase_s": {ANY_KEY: _FIGURE}},
    "notes": {"note": str, "cap_bytes": int, "imported_as": [str]},
    "secrets": {"values": _TEXTS, "fingerprints": [(str, int, str)]},
    "snapshot": {
        "command": Nullable({"argv": Required([str]), "env": Required(_TEXTS), "cwd": Required(str)}),
        "cpus": Required([int]),
        "nice": Required(int),
        "limits": Required({ANY_KEY: (int, int)}),
    },
    "variables": {"kept": Required(_TEXTS), "digests": _TEXTS, "process_digests": _TEXTS},
}


def fits(value: Any, shape: Any) -> bool:
    """A shape is a type, NUMBER, a list of one shape, a tuple with one for each item, or a dict of them by key."""
    if isinstance(shape, Required):
        return fits(value, shape.shape)
    if isinstance(shape, Nullable):
        return value is None or fits(value, shape.shape)
    if isinstance(shape, type) or shape is NUMBER:
        return isinstance(value, shape)
    if isinstance(shape, list):
        return isinstance(value, list) and all(fits(item, shape[0]) for item in value)
    if isinstance(shape, tuple):
        return isinstance(value, list) and len(value) == len(shape) and all(map(fits, value, shape))
    if not isinstance(value, dict):
        return False
    if any(key not in value for key, part in shape.items() if isinstance(part, Required)):
        return False
    return all(fits(item, shape.get(key, shape.get(ANY_KEY, object))) for key, item in value.items())


def why_unusable(document: Json | None, shape: Json) -> str | None:
    version = (document or {}).get("format", FORMAT)
    if isinstance(version, int) and version > FORMAT:
        return "it is from a newer servedeck"
    return None if version == FORMAT and fits(document, shape) else "it is damaged"
