"""A log file as text."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from typing import BinaryIO, cast

from servedeck.profiles.files import encoding_of

CHUNK = 1 << 20
GZIP_MAGIC = b"\x1f\x8b"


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
