"""The times that an operator types for --since and --until, on the node's clock and in its zone."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

from servedeck.profiles.durations import parse_duration
from servedeck.profiles.errors import InputError

DAY_S = 86400
_TIME_OF_DAY = re.compile(r"(\d\d?):(\d\d)(?::(\d\d))?", re.ASCII)
_SECONDS_SINCE_1970 = re.compile(r"\d{9,10}(\.\d+)?", re.ASCII)
_ADVICE = "Write a duration ago (90s, 10m, 8h, 7d), a time of day (03:00), or a date and time (2026-03-01T03:00)."


@dataclass(frozen=True)
class TypedSpan:
    """--since and --until as they were typed. None is an open end."""

    since: str | None = None
    until: str | None = None

    def on_clock(self, now: float, utc_offset: int) -> tuple[float | None, float | None]:
        """Both ends as timestamps.

        A time of day is its latest occurrence, or as --until the first one after --since.
        """
        since = None if self.since is None else _moment(self.since, now, utc_offset)
        until = None if self.until is None else _moment(self.until, now, utc_offset)
        if since is None or until is None:
            return since, until
        assert self.since is not None and self.until is not None
        if _TIME_OF_DAY.fullmatch(self.until.strip()):
            until = since + ((until - since) % DAY_S or DAY_S)
        elif _TIME_OF_DAY.fullmatch(self.since.strip()):
            since = until - ((until - since) % DAY_S or DAY_S)
        if since >= until:
            raise InputError(f"--since {self.since} is not before --until {self.until}.")
        return since, until


def _moment(typed: str, now: float, utc_offset: int) -> float:
    text = typed.strip()
    ago = parse_duration(text.removesuffix("ago"))
    if ago is not None or text == "now":
        return max(0, now - (ago or 0))
    if _SECONDS_SINCE_1970.fullmatch(text):  # as the JSON has them
        return float(text)
    zone = timezone(timedelta(seconds=utc_offset))
    try:
        if clock := _TIME_OF_DAY.fullmatch(text):
            today = datetime.fromtimestamp(now, zone)
            hour, minute, second = (int(part or 0) for part in clock.groups())
            moment = today.replace(hour=hour, minute=minute, second=second, microsecond=0).timestamp()
            return moment if moment <= now else moment - DAY_S
        written = datetime.fromisoformat(text)
        return max(0, (written if written.tzinfo else written.replace(tzinfo=zone)).timestamp())
    except (ValueError, OverflowError):
        raise InputError(f"{typed!r} is not a time.", _ADVICE) from None
