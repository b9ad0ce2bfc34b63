"""Who did what on a node. Records are private, so each entry is also posted where other Unix users can read it."""

from __future__ import annotations

import contextlib
import heapq
import json
import os
import time

from servedeck.backends.agent.common import Json
from servedeck.backends.agent.store import locks
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.errors import AgentError

SHOWN, TAIL_BYTES, MAX_POSTED_BYTES = 8, 8192, 1 << 20
OWN, POSTED = "activity.jsonl", "activity"
APPEND = os.O_WRONLY | os.O_APPEND


def log(records: Records, user: str, text: str) -> None:
    line = json.dumps({"time": time.time(), "user": user, "text": text, "uid": os.getuid()}).encode() + b"\n"
    with contextlib.suppress(OSError), open(records.open_file(records.path(OWN), APPEND), "ab") as own:
        own.write(line)
    with contextlib.suppress(OSError, AgentError), open(locks.open_shared(POSTED, APPEND), "ab") as posted:
        if posted.tell() > MAX_POSTED_BYTES:
            posted.truncate(0)
        posted.write(line)


def _tail(path: str) -> list[Json]:
    entries = []
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        for line in file.read(TAIL_BYTES).splitlines()[-2 * SHOWN :]:
            with contextlib.suppress(ValueError, RecursionError):
                entries.append(json.loads(line))
    return [entry for entry in entries if isinstance(entry, dict) and _is_sound(entry)]


def _is_sound(entry: Json) -> bool:
    return [type(entry.get(key)) for key in ("time", "user", "text")] == [float, str, str] and 0 < entry["time"] < 1e10


def recent(records: Records) -> list[Json]:
    own = _tail(records.path(OWN))
    others = [e for e in _tail(locks.shared_path(POSTED)) if e.get("uid") != os.getuid() and e not in own]
    # Each file is in the order of events already, whatever the clock did meanwhile.
    return list(heapq.merge(own, others, key=lambda entry: entry["time"]))[-SHOWN:]
