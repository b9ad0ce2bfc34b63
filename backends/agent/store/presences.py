"""What each connection to the node is doing. An entry lapses unless its agent lives and renews it."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from dataclasses import dataclass

from servedeck.backends.agent.store.shared_lists import SharedList, one_line
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.sharing import MOST_STAGED, Presence

LEASE_S = 15
MOST_SHOWN = 32


@dataclass(frozen=True)
class Posted:
    """One presence in the shared list."""

    agent: int
    """Its pid."""
    renewed: float
    presence: Presence


_POSTED = SharedList("presences", Posted)


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:  # another user's, which /proc may hide
        return True
    except (OSError, OverflowError):
        return False
    return True


def _is_another_live_agents(entry: Posted) -> bool:
    now = time.time()
    is_fresh = now - LEASE_S < entry.renewed < now + LEASE_S
    return is_fresh and entry.agent > 0 and entry.agent != os.getpid() and _is_running(entry.agent)


def _plain(presence: Presence, user: str) -> Presence:
    staged = tuple(one_line(name.partition("=")[0]) for name in presence.staged[:MOST_STAGED])
    return Presence(one_line(user), presence.port, staged, one_line(presence.measuring), one_line(presence.profile))


def of_others() -> tuple[Presence, ...]:
    entries = list(filter(_is_another_live_agents, _POSTED.read()))[:MOST_SHOWN]
    entries.sort(key=lambda entry: entry.agent)  # renewing changes their order in the file
    return tuple(_plain(entry.presence, entry.presence.user) for entry in entries)


class OwnPresences:
    """This agent's entries. They are only informative, so a failure to post them is ignored."""

    def __init__(self, user: str) -> None:
        self.user = user
        self._presences: list[Presence] = []
        self._are_posted = False
        self._lock = threading.Lock()

    def announce(self, presences: tuple[Presence, ...]) -> None:
        self._presences = [_plain(one, self.user) for one in presences if one.staged or one.measuring]
        self.renew()

    def renew(self) -> None:
        with self._lock:
            self._post(self._presences)

    def withdraw(self) -> None:
        """Removes the entries until the next `renew`."""
        with self._lock:
            self._post([])

    def _post(self, presences: list[Presence]) -> None:
        if not (presences or self._are_posted):
            return
        self._are_posted = bool(presences)
        with contextlib.suppress(AgentError), _POSTED.changing() as entries:
            entries[:] = filter(_is_another_live_agents, entries)
            entries += [Posted(os.getpid(), time.time(), presence) for presence in presences]
