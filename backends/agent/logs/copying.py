"""Copies one launch's lines from its owner's log into its record, since a removed container takes its log along.

Whoever holds the lock on the record's log copies, and notes how far, so that the next agent goes on from there.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
import threading
import time
from dataclasses import replace
from typing import Callable, Iterator

from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.logs import files
from servedeck.backends.agent.logs.sources import NANOSECONDS, Entry, OwnerLog
from servedeck.backends.agent.store import parts
from servedeck.backends.agent.store.parts import LogCursor
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.errors import AgentError

FIRST_PASS_S = 5
LAST_PASS_S = 20
SAVE_CURSOR_S = 5
MOST_BYTES = 32 << 20
"""If the backlog is longer than this, the middle is skipped and only the last lines are copied."""
LAST_LINES = 20_000
GAP = b"[servedeck: older lines are left out here]\n"
# An agent can be killed, and a quiet log would then keep its reader for ever. Closing stdin ends it.
_UNTIL_STDIN_CLOSES = '"$@" </dev/null & exec >&- 2>&-; read -r _; kill 0'


@contextlib.contextmanager
def _reader(argv: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        ["sh", "-c", _UNTIL_STDIN_CLOSES, "sh", *argv],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/",
        start_new_session=True,
    ) as process:
        yield process


def last_entries(source: OwnerLog) -> list[Entry]:
    with _reader(source.command(0, False, LAST_LINES)) as process:
        assert process.stdin and process.stdout
        deadline = threading.Timer(LAST_PASS_S, process.stdin.close)
        deadline.daemon = True
        deadline.start()
        entries = [entry for entry in map(source.entry, process.stdout) if entry]
        deadline.cancel()
    return entries


def first_failure(entries: list[Entry], engine: EngineTraits) -> bytes:
    """Picks the launch that explains a crash loop out of a log with many launches.

    That is the first launch if none ever served, and otherwise the last that served or the one after it.
    """
    launches: list[bytearray] = [bytearray()]
    seen: set[str] = set()
    for entry in entries:
        markers = {marker for marker in engine.launch_markers if marker.encode() in entry.text}
        if markers & seen:
            launches.append(bytearray())
            seen = set()
        seen |= markers
        launches[-1] += entry.text
    served = [
        number
        for number, text in enumerate(launches)
        if any(marker.encode() in text for marker in (*engine.landmarks["serving"], *engine.traffic_markers))
    ]
    if not served:
        return bytes(launches[0])
    last_served = launches[served[-1]]
    # One that was stopped by hand is not the failure. The next launch is, unless that is still starting.
    has_failed_since = served[-1] + 2 < len(launches)
    return bytes(launches[served[-1] + 1] if has_failed_since else last_served)


class LogCopy:
    """Copies one launch's lines in a background thread."""

    def __init__(
        self, records: Records, run: int | None, source: OwnerLog, engine: EngineTraits, is_running: Callable[[], bool]
    ) -> None:
        """With no run, the copy goes to a temporary file that ends with this process."""
        self.records = records
        self.run = run
        self.source = source
        self.is_running = is_running
        self.is_capped = False
        self._markers = [marker.encode() for marker in engine.launch_markers]
        if run is None:
            self._handle, self.path = files.unnamed_file()
        else:
            self._handle = records.open_log(run, os.O_RDWR)
            self.path = records.log_path(run)
        self._cursor: LogCursor | None = None
        self._saved_at = 0.0
        self._process: subprocess.Popen[bytes] | None = None
        self._has_read = False
        self._caught_up = threading.Event()
        self._ending = threading.Event()
        self._wants_last_lines = False
        self._thread: threading.Thread | None = None

    def start(self, wait: bool = True) -> None:
        self._thread = in_background(self._copy)
        if wait:
            self._caught_up.wait(FIRST_PASS_S)

    def finish(self) -> bool:
        """Takes the last lines of a launch that has ended. Returns whether the copy has them."""
        self._wants_last_lines = True
        if self._thread is None:
            self.start(wait=False)
        self._end(LAST_PASS_S)
        return self._has_read or self._cursor is None

    def close(self) -> None:
        self._end(1)

    def _end(self, seconds: float) -> None:
        self._ending.set()
        deadline = time.monotonic() + seconds
        while self._thread and self._thread.is_alive() and time.monotonic() < deadline:
            self._interrupt_following()
            self._thread.join(0.05)

    def _interrupt_following(self) -> None:
        process = self._process
        if process and process.stdin:
            process.stdin.close()

    def _take_lock(self) -> bool:
        if self._cursor is None:
            try:
                fcntl.flock(self._handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
            noted = self.records.read(self.run, parts.LOG_CURSOR) if self.run else None
            self._cursor = noted or self._after_what_is_there()
        return True

    def _after_what_is_there(self) -> LogCursor:
        """A cursor past the lines that the log has already, which a client attached to the container wrote."""
        cursor = LogCursor(self.source.start_ns)
        for offset, data in files.blocks(self._handle, 0, os.fstat(self._handle).st_size):
            markers = {*cursor.markers, *(marker.decode() for marker in self._markers if marker in data)}
            size = offset + data.rfind(b"\n") + 1 if b"\n" in data else cursor.size
            cursor = replace(cursor, size=size, ahead=cursor.ahead + data.count(b"\n"), markers=sorted(markers))
        return cursor

    def _copy(self) -> None:
        try:
            while not self._ending.is_set():
                if self._take_lock() and not self._caught_up.is_set():
                    self._catch_up()
                self._caught_up.set()
                if self._cursor and self.is_running() and not self._ending.is_set():
                    self._read(follow=True)
                self._ending.wait(1)
            if self._wants_last_lines and self._take_lock():
                self._catch_up()
        finally:
            self._caught_up.set()
            self._save_cursor(always=True)
            fcntl.flock(self._handle, fcntl.LOCK_UN)
            if self.run is not None:
                os.close(self._handle)

    def _catch_up(self) -> None:
        if not self._read(follow=False):
            self._write(GAP)
            self._read(follow=False, last_lines=LAST_LINES)
        self._save_cursor(always=True)

    def _read(self, follow: bool, last_lines: int | None = None) -> bool:
        """Returns False where it has left a backlog unread."""
        assert self._cursor
        began = self._cursor
        lines_to_skip = began.lines
        since_s = began.time_ns // NANOSECONDS - 1  # owners differ on whether the moment itself counts
        with _reader(self.source.command(since_s, follow, last_lines)) as process:
            assert process.stdout
            self._process = process if follow else None
            for entry in filter(None, map(self.source.entry, process.stdout)):
                self._has_read = True
                if not entry.text.endswith(b"\n") and self.is_running():  # the rest of it is still to come
                    break
                if entry.time_ns == began.time_ns and lines_to_skip:
                    lines_to_skip -= 1
                elif entry.time_ns >= began.time_ns and not self._cursor.is_complete:
                    self._take(entry)
                if not (follow or last_lines) and self._cursor.size - began.size > MOST_BYTES:
                    return False
        return True

    def _take(self, entry: Entry) -> None:
        assert self._cursor
        cursor = self._cursor
        markers = [marker.decode() for marker in self._markers if marker in entry.text]
        is_begun_again = set(markers) & set(cursor.markers) and not cursor.ahead
        if is_begun_again and not self.is_running():  # by its owner
            self._cursor = replace(cursor, is_complete=True)
            return
        lines = cursor.lines
        if entry.time_ns > cursor.time_ns:
            lines = 1
        elif entry.time_ns == cursor.time_ns:
            lines += 1
        self._cursor = replace(
            cursor,
            time_ns=max(cursor.time_ns, entry.time_ns),
            lines=lines,
            markers=sorted({*cursor.markers, *markers}) if markers else cursor.markers,
            ahead=max(0, cursor.ahead - 1),
        )
        if not cursor.ahead:
            self._write(entry.text)
        self._save_cursor()

    def _write(self, data: bytes) -> None:
        """Writes at the cursor, not at the file's end.

        So lines that a killed agent wrote after its last saved cursor are overwritten, and not repeated.
        """
        assert self._cursor
        with contextlib.suppress(OSError):
            written = os.pwrite(self._handle, data, self._cursor.size)
            self._cursor = replace(self._cursor, size=self._cursor.size + written)

    def _save_cursor(self, always: bool = False) -> None:
        if self._cursor is None or not (always or time.monotonic() - self._saved_at > SAVE_CURSOR_S):
            return
        self._saved_at = time.monotonic()
        if self.run is not None and self._cursor != self.records.read(self.run, parts.LOG_CURSOR):
            self.records.try_write(self.run, parts.LOG_CURSOR, self._cursor)
        if self.is_capped and self._cursor.size > 2 * MOST_BYTES:
            with contextlib.suppress(AgentError, OSError):
                files.cap(self.path, MOST_BYTES)
