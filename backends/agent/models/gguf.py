"""Reads the header of a GGUF file."""

from __future__ import annotations

import math
import os
import re
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from servedeck.backends.agent.models.tensors import BrokenFileError, HeaderError, Tensor

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
LONGEST_KEPT = 1024
"""The longest string or array that is kept. Arrays with a value for each layer are shorter, and vocabularies longer."""
LONGEST_HEADER_BYTES = 100 << 20
USUAL_ALIGNMENT = 32
MOST_DIMENSIONS = 8
_PART_OF_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class Header:
    keys: dict[str, Any]
    tensors: list[Tensor]
    part: int = 0
    parts: int = 1


class _Entry(NamedTuple):
    start: int
    name: str
    kind: int
    elements: int


def weight_files(path: str) -> list[str]:
    """All parts of a split file, by its name."""
    split = _PART_OF_SPLIT.fullmatch(path)
    if not split:
        return [path]
    return [f"{split[1]}-{number:05d}-of-{split[2]}.gguf" for number in range(1, int(split[2]) + 1)]


def read_all_parts(path: str) -> list[Header]:
    """Reads a split file as llama.cpp does: the first part's header gives the count, and its name the other parts."""
    first = read_header(path)
    if first.parts < 2:
        return [first]
    paths = weight_files(path)
    if first.part or paths[0] != path or len(paths) != first.parts:
        advice = f"Give the first by its own name, which ends in -00001-of-{first.parts:05d}.gguf."
        raise BrokenFileError(f"{os.path.basename(path)} is part {first.part + 1} of {first.parts}. {advice}")
    return [first, *map(read_header, paths[1:])]


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._file.read(struct.calcsize(code)))[0]

    def count(self) -> int:
        """Reads a length. It is bounded, so that a damaged file cannot make us read the weights or loop for hours."""
        count: int = self.number("Q")
        if self._file.tell() + count > LONGEST_HEADER_BYTES:
            raise ValueError(count)
        return count

    def text(self) -> str:
        return self._file.read(self.count())[:LONGEST_KEPT].decode(errors="replace")

    def value(self, kind: int) -> Any:
        """Reads one value. For a long array it returns only the length."""
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.number(_NUMBERS[kind])
        item_kind = self.number("I")
        length = self.count()
        if length <= LONGEST_KEPT:
            return [self.value(item_kind) for _ in range(length)]
        if item_kind == _STRING:
            for _ in range(length):
                self._file.read(self.count())
        else:
            self._file.seek(length * struct.calcsize(_NUMBERS[item_kind]), os.SEEK_CUR)
        return length


def _read(file: BinaryIO, name: str) -> Header:
    reader = _Reader(file)
    reader.number("I")  # the version
    tensor_count = reader.count()
    keys = {}
    for _ in range(reader.count()):
        key = reader.text()
        keys[key] = reader.value(reader.number("I"))
    entries = []
    for _ in range(tensor_count):
        tensor_name = reader.text()
        dimensions = [reader.number("Q") for _ in range(min(MOST_DIMENSIONS, reader.number("I")))]
        kind = reader.number("I")
        entries.append(_Entry(reader.number("Q"), tensor_name, kind, math.prod(dimensions)))
    entries.sort()
    alignment = keys.get("general.alignment") or USUAL_ALIGNMENT
    padding = -file.tell() % alignment
    data_bytes = os.fstat(file.fileno()).st_size - file.tell() - padding
    if entries and entries[-1].start + _least_bytes_of_last(entries, alignment) > data_bytes:
        raise BrokenFileError(f"{name} is shorter than its header says, so its download did not finish.")
    # A tensor ends where the next begins, which holds for types that are newer than this code too.
    ends = [entry.start for entry in entries[1:]] + [data_bytes]
    tensors = [Tensor(entry.name, "", 0, end - entry.start) for entry, end in zip(entries, ends)]
    return Header(_of_the_model(keys), tensors, int(keys.get("split.no", 0)), int(keys.get("split.count", 1)))


def _least_bytes_of_last(entries: list[_Entry], alignment: int) -> float:
    """A lower bound on the last tensor's size, from the other tensors of its type. Those may be padded."""
    last = entries[-1]
    sizes = [
        (following.start - entry.start - alignment) / entry.elements * last.elements
        for entry, following in zip(entries, entries[1:])
        if entry.kind == last.kind and entry.elements
    ]
    return max([1, *sizes])


def _of_the_model(keys: dict[str, Any]) -> dict[str, Any]:
    architecture = keys.get("general.architecture")
    kept = {key: value for key, value in keys.items() if key.startswith(f"{architecture}.")}
    kept = {key: value for key, value in kept.items() if not isinstance(value, float)}
    tokens = keys.get("tokenizer.ggml.tokens")
    vocabulary = len(tokens) if isinstance(tokens, list) else tokens
    return {"general.architecture": architecture, f"{architecture}.vocab_size": vocabulary, **kept}


def read_header(path: str) -> Header:
    name = os.path.basename(path)
    with open(path, "rb") as file:
        if file.read(4) != b"GGUF":
            raise BrokenFileError(f"{name} is not a GGUF file.")
        try:
            return _read(file, name)
        except HeaderError:
            raise
        except struct.error:
            raise BrokenFileError(f"{name} ends within its header, so its download did not finish.") from None
        except (ValueError, KeyError, TypeError, RecursionError, OverflowError):  # or it is of a newer format
            raise HeaderError(f"The header of {name} is damaged.") from None
