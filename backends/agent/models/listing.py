"""Lists the models that are on the node."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Iterator

from servedeck.backends.agent.installs.paths import usual_places
from servedeck.backends.agent.models import gguf, locating, safetensors
from servedeck.backends.agent.store.folder import read_json
from servedeck.backends.protocol.operations.models import ListedModel

USUAL_FOLDERS = (
    "~/models",
    "~/.cache/llama.cpp",
    "~/.cache/modelscope/hub/models",
    "~/.lmstudio/models",
    "~/llama.cpp/models",
    "/models",
    "/data/models",
    "/mnt/models",
    "/opt/models",
    "/raid/models",
    "/srv/models",
    "/workspace/models",
)
DEEPEST = 3
LISTING_S = 5
_NO_MODEL = ("mmproj", "ggml-vocab")
"""Words in the names of GGUF files that cannot be served."""


def _entries(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name.isprintable() and not name.startswith("."))
    except OSError:
        return []


def _size(paths: list[str]) -> int:
    """The files' total size, or 0 if one is missing."""
    with contextlib.suppress(OSError):
        return sum(map(os.path.getsize, paths))
    return 0


def _in_folder(folder: str, name: str) -> ListedModel | None:
    config = read_json(os.path.join(folder, "config.json"))
    size = _size(safetensors.weight_files(folder)) if config else 0
    if not (config and size):
        return None
    architectures = config.get("architectures")
    architecture = architectures[0] if isinstance(architectures, list) and architectures else ""
    return ListedModel(name, "transformers", size, str(architecture))


def _in_file(path: str) -> ListedModel | None:
    paths = gguf.weight_files(path)
    if paths[:1] != [path] or any(word in os.path.basename(path) for word in _NO_MODEL):
        return None
    size = _size(paths)
    return ListedModel(path, "gguf", size) if size else None


def _under(folder: str, name: str, depth: int, deadline: float) -> Iterator[ListedModel | None]:
    yield _in_folder(folder, name)
    for entry in _entries(folder):
        path = os.path.join(folder, entry)
        if time.monotonic() > deadline:
            return
        if entry.endswith(".gguf"):
            yield _in_file(path)
        elif depth and os.path.isdir(path):
            yield from _under(path, path, depth - 1, deadline)


def _in_hub_cache(deadline: float) -> Iterator[ListedModel | None]:
    cache = locating.hub_cache(dict(os.environ))
    for entry in _entries(cache):
        name = entry.partition("models--")[2].replace("--", "/")
        snapshot = locating.hub_snapshot(cache, name) if name else None
        if snapshot:
            yield from _under(snapshot, name, 1, deadline)


def list_models(known: list[str]) -> list[ListedModel]:
    deadline = time.monotonic() + LISTING_S
    found = list(_in_hub_cache(deadline))
    for path in map(os.path.expanduser, known):
        parent = os.path.dirname(path.rstrip("/"))
        if os.path.isabs(path):
            found += _under(parent, parent, 1, deadline)
    for folder in usual_places(USUAL_FOLDERS):
        found += _under(folder, folder, DEEPEST, deadline)
    return list({model.name: model for model in found if model}.values())
