"""A log file as text."""

import codecs
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO, cast

from servedeck.profiles.files import encoding_of

CHUNK = 1 << 20
GZIP_MAGIC = b"\x1f\x8b"
_SAMPLE = 1 << 16
_RECORD_MARGIN = re.compile(r"^([ \t>]*)(?:\[\d|\(\w+ pid=|Traceback \(|(?:INFO|WARNING|ERROR)\b|\d+\.\d\d\.\d)", re.M)
_LINE_MARGIN = re.compile(r"^([ \t>]*)(?!```)[^\s>]", re.M)


def _margin_of(text: str) -> str:
    """The indent or `>` that pasting has put before each line of the log. Prose around the log may lack it."""
    sample = text[:_SAMPLE]
    margins: list[str] = _RECORD_MARGIN.findall(sample) or _LINE_MARGIN.findall(sample)
    return min(margins, key=len, default="")


def _without_margin(chunks: Iterator[str], margin: str) -> Iterator[str]:
    at_line_start = re.compile(f"^{margin}", re.M)
    held = ""
    for chunk in chunks:
        text = held + chunk
        end = text.rfind("\n") + 1 or len(text)
        held = text[end:]
        yield at_line_start.sub("", text[:end])
    yield at_line_start.sub("", held)


def as_written(text: Iterable[str]) -> Iterator[str]:
    """Undoes what pasting does to a log: a margin before each line, or carriage returns in place of newlines."""
    rest = iter(text)
    first = next(rest, "")
    chunks: Iterator[str] = itertools.chain([first], rest)
    if "\n" not in first.rstrip() and "\r" in first:
        chunks = (chunk.replace("\r", "\n") for chunk in chunks)
        first = first.replace("\r", "\n")
    margin = _margin_of(first)
    return _without_margin(chunks, margin) if margin else chunks


class LogText:
    """The text of a plain or gzipped stream, a chunk at a time."""

    def __init__(self, stream: BinaryIO) -> None:
        buffered = io.BufferedReader(cast(io.RawIOBase, stream))  # a pipe cannot be rewound, but this can peek
        is_packed = buffered.peek().startswith(GZIP_MAGIC)
        self._source = gzip.GzipFile(fileobj=buffered) if is_packed else buffered
        self.damage = ""
        """Why the text ended early, if it did."""

    def __iter__(self) -> Iterator[str]:
        chunk = self._read_chunk()
        decoder = codecs.getincrementaldecoder(encoding_of(chunk))(errors="replace")
        while chunk:
            yield decoder.decode(chunk)
            chunk = self._read_chunk()

    def _read_chunk(self) -> bytes:
        chunk = bytearray()
        try:
            # On an error, read() would drop what it had unpacked so far.
            while not self.damage and (piece := self._source.read1(CHUNK - len(chunk))):
                chunk += piece
        except EOFError:
            self.damage = "The gzip file is cut off, so the end of the log is missing."
        except (gzip.BadGzipFile, zlib.error):
            self.damage = "The gzip file is damaged, so part of the log may be missing or wrong."
        return bytes(chunk)
