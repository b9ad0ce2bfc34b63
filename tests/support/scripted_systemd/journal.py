"""Writes the journal: one file with a JSON document a line."""

import asyncio
import json
import re
import time

FILE = "journal"
LONGEST_LINE = 48 * 1024


def write(message, **fields):
    """The message is bytes, which are stored as text only if they are printable."""
    text = message.decode(errors="surrogateescape")
    is_printable = not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\udc80-\udcff]", text)
    entry = {"__REALTIME_TIMESTAMP": str(time.time_ns() // 1000), **fields}
    with open(FILE, "a") as file:
        file.write(json.dumps({**entry, "MESSAGE": text if is_printable else list(message)}) + "\n")


async def copy(stream, **fields):
    """As journald does, it drops the white space at a line's end, and empty lines."""
    stream.setblocking(False)
    pending = b""
    with stream:
        while True:
            data = await asyncio.get_running_loop().sock_recv(stream, LONGEST_LINE - len(pending))
            *lines, pending = re.split(b"[\n\0]", pending + data)
            if not data or len(pending) == LONGEST_LINE:
                lines, pending = [*lines, pending], b""
            for line in filter(None, map(bytes.rstrip, lines)):
                write(line, **fields)
            if not data:
                return
            await asyncio.sleep(0)  # a flood must not keep the manager from answering
