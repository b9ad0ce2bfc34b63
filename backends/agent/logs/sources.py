"""The logs that owners keep: a container's, and systemd's journal. Each gives its lines with their times."""

from __future__ import annotations

import calendar
import json
import re
from dataclasses import dataclass
from typing import NamedTuple, Union

NANOSECONDS = 1_000_000_000
_TIME = re.compile(r"(\d{4})-(\d\d)-(\d\d)T(\d\d):(\d\d):(\d\d)(?:\.(\d{1,9}))?(?:Z|([-+])(\d\d):?(\d\d))")

_STAMP = re.compile(_TIME.pattern.encode() + b" ")


class Entry(NamedTuple):
    """One line of an owner's log, with its time."""

    time_ns: int
    text: bytes


def nanoseconds(text: str) -> int | None:
    """Parses an RFC 3339 time into nanoseconds since 1970. Python 3.8 cannot read nine decimals itself."""
    found = _TIME.fullmatch(text)
    if found is None:
        return None
    seconds = calendar.timegm(tuple(map(int, found.groups()[:6])))
    offset = int(found[9] or 0) * 3600 + int(found[10] or 0) * 60
    seconds += offset if found[8] == "-" else -offset
    return seconds * NANOSECONDS + int((found[7] or "").ljust(9, "0"))


@dataclass(frozen=True)
class ContainerLog:
    """A container's log, read with `docker logs` or `podman logs`."""

    runtime: str
    container: str
    start_ns: int = 0

    def command(self, since_s: int, follow: bool, last_lines: int | None) -> list[str]:
        options = ["--timestamps"]
        if since_s > 0:
            options.append(f"--since={since_s}")
        if follow:
            options.append("--follow")
        if last_lines:
            options.append(f"--tail={last_lines}")
        return [self.runtime, "logs", *options, self.container]

    def entry(self, line: bytes) -> Entry | None:
        stamp, _, text = line.partition(b" ")
        time_ns = nanoseconds(stamp.decode(errors="replace"))
        if time_ns is None:
            return None

        def without_own_stamp(found: re.Match[bytes]) -> bytes:
            return b"" if found.start() and len(found[0]) == len(stamp) + 1 else found[0]

        # A line that was written in pieces, as llama-server writes all, has a stamp before each piece.
        return Entry(time_ns, _STAMP.sub(without_own_stamp, text))


@dataclass(frozen=True)
class Journal:
    """A unit's log, read with `journalctl`."""

    match: list[str]
    start_ns: int = 0

    def command(self, since_s: int, follow: bool, last_lines: int | None) -> list[str]:
        options = ["--no-pager", "--output=json", "--output-fields=MESSAGE", "--all", f"--lines={last_lines or 'all'}"]
        if since_s > 0:
            options.append(f"--since=@{since_s}")
        if follow:
            options.append("--follow")
        return ["journalctl", *options, *self.match]

    def entry(self, line: bytes) -> Entry | None:
        """A message with a control character, as a progress bar has, comes as a list of bytes."""
        try:
            fields = json.loads(line)
            message = fields.get("MESSAGE") or ""
            text = message.encode() if isinstance(message, str) else bytes(message)
            return Entry(int(fields["__REALTIME_TIMESTAMP"]) * 1000, text + b"\n")
        except (ValueError, LookupError, TypeError, AttributeError):
            return None


OwnerLog = Union[ContainerLog, Journal]
