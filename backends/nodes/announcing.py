"""Tells a node's other operators what this connection is doing there."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator

from servedeck.backends.protocol.operations.sharing import Announce
from servedeck.backends.protocol.sharing import Presence
from servedeck.profiles.errors import ServedeckError


class Announcer:
    """Tracks what this connection is doing, and sends that to the agent whenever it changes."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._announced: tuple[Presence, ...] = ()
        self._measurements: list[Presence] = []
        self._sent: tuple[Presence, ...] = ()
        self._is_sending = False

    def announce(self, presences: tuple[Presence, ...]) -> None:
        self._announced = presences
        self._on_change()

    @contextlib.contextmanager
    def measuring(self, what: str, port: int | None) -> Iterator[None]:
        """Announces a measurement.

        One inside another on the same port, such as a comparison's benchmark, is not shown.
        """
        if any(measurement.port == port for measurement in self._measurements):
            yield
            return
        presence = Presence(port=port, measuring=what)
        self._measurements.append(presence)
        self._on_change()
        try:
            yield
        finally:
            self._measurements.remove(presence)
            self._on_change()

    def on_new_agent(self) -> None:
        self._sent = ()
        self._on_change()

    @property
    def _wanted(self) -> tuple[Presence, ...]:
        return (*self._announced, *self._measurements)

    @property
    def has_unsent_changes(self) -> bool:
        return not self._is_sending and self._wanted != self._sent

    async def send(self, ask: Callable[[Announce], Awaitable[None]]) -> None:
        """Sends one request at a time, since the agent may handle several in any order."""
        while self.has_unsent_changes:
            self._is_sending = True
            self._sent = self._wanted
            try:
                with contextlib.suppress(ServedeckError):  # after a lost link, the next agent is told
                    await ask(Announce(self._sent))
            finally:
                self._is_sending = False
