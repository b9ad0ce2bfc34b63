"""Finds an engine's log reader and its meter, and imports no other engine's."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from servedeck.backends.engines.reading.meter import Meter
    from servedeck.backends.engines.reading.reader import LogReader
    from servedeck.backends.protocol.engines import Metering

_CLASS_PREFIXES = {"sglang": "SGLang", "vllm": "Vllm", "llamacpp": "LlamaCpp"}
"""By the engine's name, which is also its folder's."""


def _class_of(engine_name: str, part: str) -> Any:
    module = importlib.import_module(f"servedeck.backends.engines.{engine_name}.{part}")
    return getattr(module, _CLASS_PREFIXES[engine_name] + part.capitalize())


def reader_for(engine_name: str) -> type[LogReader] | None:
    if engine_name not in _CLASS_PREFIXES:
        return None
    reader: type[LogReader] = _class_of(engine_name, "reader")
    return reader


def meter_for(metering: Metering) -> Meter:
    from servedeck.backends.engines.reading.meter import Meter

    kind: type[Meter] = _class_of(metering.engine, "meter") if metering.engine in _CLASS_PREFIXES else Meter
    return kind(metering)
