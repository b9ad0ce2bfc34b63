"""What logins by asyncssh and by the system ssh share: their pace, and the words for a refusal."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from servedeck.profiles.errors import LoginError

CONNECT_S = 15
LOGINS_AT_ONCE = 8
"""sshd's default MaxStartups drops connections beyond ten."""


class LoginSlots:
    """Limits the logins in progress at each host."""

    def __init__(self) -> None:
        self._hosts: dict[str, asyncio.Semaphore] = {}

    @contextlib.asynccontextmanager
    async def take(self, host: str) -> AsyncIterator[Callable[[], None]]:
        """Yields a function that frees the slot early, for a login that waits for a person."""
        slots = self._hosts.setdefault(host, asyncio.Semaphore(LOGINS_AT_ONCE))
        await slots.acquire()
        with contextlib.ExitStack() as held:
            held.callback(slots.release)
            yield held.close


def changed_key_error(name: str) -> LoginError:
    return LoginError(
        f"the host key of {name} has CHANGED; someone may be intercepting the connection.",
        f"If the change is expected: ssh-keygen -R '{name}'",
    )


def revoked_key_error(name: str) -> LoginError:
    return LoginError(
        f"the host key of {name}, or the authority that signed it, is revoked.",
        "Ask the host's administrator for its new key.",
    )
