"""Who did what on a node. Records are private, so each entry is also posted where other Unix users can read it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import time

from servedeck.backends.agent.store import locks
from servedeck.backends.agent.store.folder import StateFolder
from servedeck.backends.protocol.codec import decode, encode
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.readings import Activity

SHOWN = 8
CLOCK_SLACK_S = 5
TAIL_BYTES = 8192
MAX_POSTED_BYTES = 1 << 20
OWN = "activity.jsonl"
POSTED = "activity"
APPEND = os.O_WRONLY | os.O_APPEND


def log(folder: StateFolder, user: str, text: str) -> None:
    line = json.dumps(encode(Activity(time.time(), user, text, os.getuid()))).encode() + b"\n"
    with contextlib.suppress(OSError), open(folder.open_file(folder.path(OWN), APPEND), "ab") as own:
        own.write(line)
    with contextlib.suppress(OSError, AgentError), open(locks.open_shared(POSTED, APPEND), "ab") as posted:
        if posted.tell() > MAX_POSTED_BYTES:
            posted.truncate(0)
        posted.write(line)


@functools.lru_cache(maxsize=8 * SHOWN)
def _entry(line: bytes) -> Activity | None:
    """Any user of the node can write the posted file, so a line may hold anything."""
    try:
        entry = decode(Activity, json.loads(line))
    except (ValueError, RecursionError):
        return None
    return entry if 0 < entry.time < 1e10 else None


def _tail(path: str) -> list[Activity]:
    lines = []
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        lines = file.read(TAIL_BYTES).splitlines()[-2 * SHOWN :]
    return [entry for entry in map(_entry, lines) if entry]


def recent(folder: StateFolder) -> tuple[Activity, ...]:
    """The latest entries, oldest first.

    One dated in the future is from before the clock was set back, so it is oldest.
    """
    entries = [*_tail(folder.path(OWN)), *_tail(locks.shared_path(POSTED))]
    unique = {(entry.time, entry.user, entry.text): entry for entry in entries}
    now = time.time() + CLOCK_SLACK_S
    return tuple(sorted(unique.values(), key=lambda entry: (entry.time < now, entry.time)))[-SHOWN:]
