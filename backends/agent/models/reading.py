"""Adds up a model's files. Hundreds of headers on a network disk take seconds, so the sums are cached."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace

from servedeck.backends.agent.installs.site import Site
from servedeck.backends.agent.models import gguf, locating, safetensors
from servedeck.backends.agent.models.tensors import BrokenFileError, HeaderError, add_up, dimension_rows
from servedeck.backends.agent.store.folder import read_json
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.operations.models import ModelFiles, ReadModel

WORTH_CACHING_FILES = 8


def _read_gguf(path: str) -> ModelFiles:
    headers = gguf.read_all_parts(path)
    tensors = [tensor for header in headers for tensor in header.tensors]
    return ModelFiles("", format="gguf", config=headers[0].keys, tensors=add_up(tensors))


def _read_safetensors(paths: list[str]) -> ModelFiles:
    if not paths:
        raise HeaderError("Its folder holds no safetensors or PyTorch weights.")
    tensors = [tensor for path in paths for tensor in safetensors.read_tensors(path)]
    return ModelFiles("", format="transformers", tensors=add_up(tensors), rows=dimension_rows(tensors))


def _cached_safetensors(records: Records, paths: list[str]) -> ModelFiles:
    if len(paths) < WORTH_CACHING_FILES:
        return _read_safetensors(paths)
    stamps = [(path, os.path.getsize(path), os.path.getmtime(path)) for path in paths]
    cache_path = records.cache_path("model", stamps)
    files = records.read_as(cache_path, ModelFiles)
    if files is None:
        files = _read_safetensors(paths)
        with contextlib.suppress(OSError):
            records.save(cache_path, encode(files))
    return files


def _read(records: Records, path: str) -> ModelFiles:
    is_folder = os.path.isdir(path)
    try:
        if is_folder:
            files = _cached_safetensors(records, safetensors.weight_files(path))
        elif os.path.isfile(path):
            files = _read_gguf(path)
        else:
            raise HeaderError("It is neither a folder nor a file.")
    except HeaderError as error:
        files = ModelFiles("", problem=str(error), is_broken=isinstance(error, BrokenFileError))
    except OSError as error:
        problem = f"{os.path.basename(error.filename or path)} cannot be read: {error.strerror}."
        files = ModelFiles("", problem=problem, is_broken=isinstance(error, FileNotFoundError))
    if not is_folder:
        return files
    is_broken = files.is_broken and not safetensors.has_second_copy(path)
    config = read_json(os.path.join(path, "config.json"))
    return replace(files, format="transformers", config=config, is_broken=is_broken)


def read_model(records: Records, request: ReadModel, site: Site) -> ModelFiles:
    cwd = site.folder(request.place.cwd)
    cache = os.path.expanduser(request.cache_folder) or locating.hub_cache({**site.env, **request.place.env}, site.home)
    where, path = locating.locate(request.name, cwd, cache, request.revision, site)
    unseen = "Its files can be read only from inside the container." if where == "local" else ""
    files = _read(records, path) if path else ModelFiles("", problem=unseen)
    return replace(files, name=request.name, where=where)
