"""What every transport gives: a byte pipe to a Python on the node. Also the transport over a local command."""

import asyncio
import contextlib
import os
import shlex
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from servedeck.backends.agent.boot import PYTHON_ARGUMENTS
from servedeck.profiles.errors import UnreachableError

AGENT_EXIT_S = 12
"""The agent takes up to 10 s to see a hand-over or a probe through."""
ERROR_TAIL_BYTES = 16384


class Reader(Protocol):
    """A stream of bytes, which gives an empty read at its end."""

    async def read(self, n: int = ...) -> bytes: ...


class Prompter(Protocol):
    """Asks the operator questions during a login. Without a terminal there is no prompter."""

    async def trust_host(self, host: str, fingerprint: str) -> bool: ...

    async def ask(self, host: str, prompt: str, secret: bool) -> str | None: ...


@dataclass
class Pipe:
    """The standard streams of a Python on the node."""

    output: Reader
    errors: Reader
    write: Callable[[bytes], object]
    close: Callable[[], Awaitable[None]]
    has_program: bool = False
    """Whether it has been sent the agent already."""


class ErrorTail:
    """The end of a process's stderr. It can be looked at while the process runs, and read once that has ended."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stderr
        self._tail = b""
        self._collecting = asyncio.create_task(self._collect(process.stderr))

    async def _collect(self, stream: Reader) -> None:
        while data := await stream.read(65536):
            self._tail = (self._tail + data)[-ERROR_TAIL_BYTES:]

    async def text(self) -> str:
        await asyncio.sleep(0.01)  # what was written by now may still be on its way through the event loop
        return self._tail.decode(errors="replace")

    async def wait_for_end(self) -> None:
        """Waits only briefly, since a child of the process may keep the stream open."""
        await asyncio.wait([self._collecting], timeout=0.3)

    async def read(self, n: int = -1) -> bytes:
        await asyncio.wait([self._collecting])
        data = self._tail
        self._tail = b""
        return data


def shell_command(python: str, announce: str = "") -> str:
    """Python prints `announce`, if given, before it waits for the agent's source."""
    *options, program = PYTHON_ARGUMENTS
    if announce:
        program = f'print("{announce}");{program}'
    return shlex.join([python, *options, program])


async def start_process(argv: list[str], env: dict[str, str] | None = None) -> asyncio.subprocess.Process:
    pipe = asyncio.subprocess.PIPE
    try:
        # In its own session it has no terminal, so Ctrl-C reaches only us and the agent can end its work in order.
        return await asyncio.create_subprocess_exec(
            *argv, env=env, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
    except OSError as error:
        raise UnreachableError(f"cannot run {argv[0]}: {error.strerror}.", "Check the node's command.") from None


def kill_group(process: asyncio.subprocess.Process, number: int = signal.SIGKILL) -> None:
    """Signals a process that was started in its own session, with its children."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


async def close_process(process: asyncio.subprocess.Process, patience_s: float) -> None:
    """Closes its input, and kills it if it does not then end."""
    assert process.stdin
    process.stdin.close()
    try:
        # Not wait_for: on Python 3.11 it swallows a cancellation that comes just as the process ends.
        async with asyncio.timeout(patience_s):
            await process.wait()
    except TimeoutError:
        if process.returncode is None:
            kill_group(process)


async def open_command(prefix: list[str], python: str) -> Pipe:
    """`prefix` is empty for this machine, or a command such as `docker exec -i llm` that runs what follows it."""
    process = await start_process([*prefix, python, *PYTHON_ARGUMENTS])
    assert process.stdin and process.stdout and process.stderr
    return Pipe(process.stdout, process.stderr, process.stdin.write, lambda: close_process(process, AGENT_EXIT_S))
