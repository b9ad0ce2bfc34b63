"""Reads the headers of a folder of safetensors files."""

from __future__ import annotations

import glob
import json
import os
import re

from servedeck.backends.agent.models.tensors import BrokenFileError, HeaderError, Tensor
from servedeck.backends.agent.store.folder import read_json

LONGEST_HEADER_BYTES = 100 << 20
"""The format's own limit."""


def weight_files(folder: str) -> list[str]:
    """The weight files that an engine would load. A folder may hold a second copy of the weights."""
    for index in ("model.safetensors.index.json", "pytorch_model.bin.index.json"):
        names = (read_json(os.path.join(folder, index)) or {}).get("weight_map")
        if isinstance(names, dict):
            listed = sorted({os.path.join(folder, str(name)) for name in names.values()})
            if any(map(os.path.exists, listed)):  # a quantised copy can carry the original's index
                return listed
    for pattern in ("model.safetensors", "model-*.safetensors", "*.safetensors", "pytorch_model*.bin"):
        found = sorted(glob.glob(os.path.join(glob.escape(folder), pattern)))
        if found:
            _require_all_shards(found)
            return found
    return []


def _require_all_shards(paths: list[str]) -> None:
    """With no index, only their names tell how many there are."""
    numbered = re.search(r"-\d{5}-of-(\d{5})\.\w+$", paths[0])
    if numbered and len(paths) < int(numbered[1]):
        raise HeaderError(f"Only {len(paths)} of its {int(numbered[1])} files of weights are there.")


def has_second_copy(folder: str) -> bool:
    """Mistral's models carry a second copy of the weights in their own format, which an engine may prefer."""
    return bool(glob.glob(os.path.join(glob.escape(folder), "consolidated*.safetensors")))


def read_tensors(path: str) -> list[Tensor]:
    name = os.path.basename(path)
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise BrokenFileError(f"{name} is a Git LFS pointer. Run `git lfs pull` in its folder.")
        if path.endswith(".bin"):  # a pickle, which is never loaded
            return [Tensor("", "", 0, size)]
        length = int.from_bytes(start, "little")
        if not 0 < length <= min(LONGEST_HEADER_BYTES, size):
            raise BrokenFileError(f"{name} is not a safetensors file, or is cut short.")
        header = file.read(length)
    tensors = []
    last_offset = 0
    try:
        for key, entry in json.loads(header).items():
            if key != "__metadata__":
                begin, end = map(int, entry["data_offsets"])
                rows = int(entry["shape"][0]) if entry["shape"] else 1
                tensors.append(Tensor(key, str(entry["dtype"]), rows, end - begin))
                last_offset = max(last_offset, end)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise HeaderError(f"The header of {name} is damaged.") from None
    if 8 + length + last_offset > size:
        raise BrokenFileError(f"{name} is shorter than its header says, so its download did not finish.")
    return tensors
