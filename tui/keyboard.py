"""Takes keys one at a time: over a slow link they come in bunches, and each must meet the screen that the last left."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, runtime_checkable

from textual import events
from textual.app import App
from textual.keys import key_to_character
from textual.message_pump import MessagePump
from textual.screen import Screen
from textual.widgets import Input

Typed = events.Key | events.Paste
KEY_TIMEOUT_S = 15
"""How long a screen may take over a key. After that the next key is delivered anyway."""
LOOP_TURNS = 8
"""How many turns of the event loop an action gets to open its dialog, or to use the answer, before the next key."""
ALT_DIGITS = dict(zip("º¡™£¢∞§¶", "01234567", strict=True))
"""Textual reports alt with a digit as the character that a Mac would type."""


@runtime_checkable
class Preparing(Protocol):
    """A screen that cannot always take a key at once."""

    async def wait_until_ready(self) -> None: ...


class Keyboard:
    def __init__(
        self, app: App[Any], dispatch: Callable[[Typed], Awaitable[None]], on_done: Callable[[], None]
    ) -> None:
        self._app = app
        self._dispatch = dispatch
        self._on_done = on_done
        self._waiting: deque[Typed] = deque()
        self._has_keys = asyncio.Event()
        self.is_idle = asyncio.Event()
        self.is_idle.set()

    def put(self, event: Typed) -> None:
        self._waiting.append(event)
        self._wake()

    def put_first(self, key: str) -> None:
        self._waiting.appendleft(events.Key(key, key_to_character(key)))
        self._wake()

    def drop_waiting(self) -> None:
        self._waiting.clear()

    def _wake(self) -> None:
        self.is_idle.clear()
        self._has_keys.set()

    def _next(self) -> Typed:
        """tmux turns escape and a quick next key into alt with that key, so those are parted again."""
        event = self._waiting.popleft()
        if isinstance(event, events.Paste):
            return event
        digit = None if isinstance(self._app.focused, Input) else ALT_DIGITS.get(event.character or "")
        if digit or event.key.startswith("alt+"):
            self._waiting.appendleft(events.Key(digit or event.key.removeprefix("alt+"), digit or event.character))
            return events.Key("escape", None)
        letter = event.key.removeprefix("shift+")
        if event.key.startswith("shift+") and len(letter) == 1:  # how some terminals send a capital
            return events.Key(letter.upper(), letter.upper())
        return event

    async def deliver(self) -> None:
        while True:
            await self._has_keys.wait()
            while self._waiting:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(KEY_TIMEOUT_S):
                        await self._deliver_next()
                self._on_done()
            self._has_keys.clear()
            self.is_idle.set()

    async def _deliver_next(self) -> None:
        screen = None
        while screen is not self._app.screen:
            screen = self._app.screen
            if isinstance(screen, Preparing):
                await screen.wait_until_ready()
        if not self._waiting:  # they were dropped meanwhile
            return
        screen = self._app.screen
        path: list[MessagePump] = list((screen.focused or screen).ancestors_with_self)
        await self._dispatch(self._next())
        # The key bubbles up to the app, whose bindings then send messages that bubble up in their turn.
        for pump in [*path, *path]:
            if pump is self._app or self._app.screen is screen:
                await self._catch_up(pump, screen)
        for _ in range(LOOP_TURNS):
            await asyncio.sleep(0)

    async def _catch_up(self, pump: MessagePump, screen: Screen[Any]) -> None:
        """Returns once it has handled the messages that it has now. A screen that closes drops them."""
        reached = asyncio.Event()
        is_posted = pump.call_later(reached.set)
        while is_posted and not reached.is_set() and (pump is self._app or self._app.screen is screen):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.05):
                    await reached.wait()
