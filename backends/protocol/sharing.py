"""What the operators of one node tell each other: holds on servers, and what they are busy with."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

LONGEST_HOLD_S = 7 * 86400
LONGEST_REASON = 200
MOST_STAGED = 40


@dataclass(frozen=True)
class Hold:
    """Keeps a server from other operators' changes. Its times are on the node's clock."""

    user: str
    reason: str
    since: float
    until: float
    port: int = 0
    """The held server's port. Run records are private, so only the port identifies a server to other Unix users."""

    def describe(self, now: float, utc_offset: int) -> str:
        """The words that complete "SERVER is ..."."""
        return f"held by {self.user} until {clock_time(self.until, now, utc_offset)} ({self._left(now)}): {self.reason}"

    def _left(self, now: float) -> str:
        hours, minutes = divmod(max(1, math.ceil((self.until - now) / 60 - 0.1)), 60)
        if hours and minutes:
            return f"{hours}h {minutes}m left"
        return f"{hours}h left" if hours else f"{minutes}m left"

    def refusal(self, server: str, node: str, now: float, utc_offset: int) -> str:
        held = self.describe(now, utc_offset).rstrip(".")
        command = f"servedeck hold {node} --port {self.port} --release"
        return f"{server} is {held}. Ask {self.user}, or release it with `{command}`."


@dataclass(frozen=True)
class Presence:
    """What one connection is doing with a server. With no port, it concerns the whole node."""

    user: str = ""
    port: int | None = None
    staged: tuple[str, ...] = ()
    """The names of flags and variables, never their values."""
    measuring: str = ""
    """In plain words, such as "a benchmark"."""
    profile: str = ""
    """The profile that the edits are for, since several profiles can have one port."""

    def concerns(self, port: int, profile: str) -> bool:
        is_other_profile = bool(self.profile and profile) and self.profile != profile
        return self.port in (None, port) and not is_other_profile


def clock_time(moment: float, now: float, utc_offset: int) -> str:
    """A time as the node's clock shows it, with the day unless that is today."""
    then = time.gmtime(moment + utc_offset)
    is_today = then[:3] == time.gmtime(now + utc_offset)[:3]
    return time.strftime("%H:%M" if is_today else "%b %d %H:%M", then)
