"""Finds an engine's log reader, and imports no other."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from servedeck.backends.engines.reading.reader import LogReader

_READERS = {"sglang": "SGLangReader", "vllm": "VllmReader", "llamacpp": "LlamaCppReader"}
"""The class in each engine's `reader.py`, by the engine's name, which is also its folder's."""


def reader_for(engine_name: str) -> type[LogReader] | None:
    if engine_name not in _READERS:
        return None
    module = importlib.import_module(f"servedeck.backends.engines.{engine_name}.reader")
    reader: type[LogReader] = getattr(module, _READERS[engine_name])
    return reader
