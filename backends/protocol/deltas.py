"""Sends only what differs from the last value, which keeps a quiet node's traffic small."""

from __future__ import annotations

import dataclasses
from typing import Any, Dict, TypeVar

from servedeck.backends.protocol.codec import UNKNOWN, decode, encode, field_decoder, fields_of, json_name

T = TypeVar("T")
Delta = Dict[str, Any]
"""The JSON of the fields that changed. A nested dataclass that existed before is a delta too."""


def difference(old: T | None, new: T) -> Delta:
    if old is None:
        return dict(encode(new, compact=True))
    delta = {}
    kind: type = type(new)
    for field in fields_of(kind):
        before, after = getattr(old, field.name), getattr(new, field.name)
        if field.name == UNKNOWN or before is after or before == after:
            continue
        if dataclasses.is_dataclass(before) and after is not None:
            delta[json_name(field)] = difference(before, after)
        else:
            delta[json_name(field)] = encode(after, compact=True)
    return delta


def patched(kind: type[T], old: T | None, delta: Delta) -> T:
    """Applies a delta to `old`, which gives back the `new` that was passed to `difference`."""
    if old is None:
        return decode(kind, delta)
    if not delta:
        return old
    changes = {}
    declared: type = kind
    for field in fields_of(declared):
        if json_name(field) not in delta:
            continue
        before, after = getattr(old, field.name), delta[json_name(field)]
        if dataclasses.is_dataclass(before) and after is not None:
            changes[field.name] = patched(type(before), before, after)
        else:
            changes[field.name] = field_decoder(declared, field)(after)
    record: Any = old
    updated: T = dataclasses.replace(record, **changes)
    return updated
