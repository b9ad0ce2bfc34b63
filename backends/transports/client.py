"""The operator's end of the agent's protocol, over any pipe."""

import asyncio
import contextlib
import itertools
import json
import time
from collections.abc import Callable
from typing import Any

from servedeck.backends.agent import boot
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.limits import MAX_MESSAGE_BYTES
from servedeck.backends.transports.pipe import Pipe
from servedeck.profiles.errors import InputError, RefusedError, ServedeckError, UnreachableError

Json = dict[str, Any]
HEARTBEAT_S, SILENT_S, GREETING_S = 4, 20, 60
_ERRORS: dict[str, type[ServedeckError]] = {"input": InputError, "refused": RefusedError}


def _encode(message: Json) -> bytes:
    """As UTF-8, since JSON's escapes triple the size of most scripts. Only a lone surrogate is escaped."""
    return json.dumps(encode(message, compact=True), ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


class AgentClient:
    def __init__(self, node: str, pipe: Pipe, on_event: Callable[[Json], None]) -> None:
        self.node = node
        self.pipe = pipe
        self.on_event = on_event
        self.heard_at = time.monotonic()
        self.greeted = False
        self.closed = False
        self._ids = itertools.count(1)
        self._calls: dict[int, tuple[asyncio.Future[Any], Callable[[Json], None] | None]] = {}
        self._errors = b""

    async def run(self, program: bytes, settings: Json) -> None:
        """Start the agent and serve its messages, until it raises why the link is gone. The caller closes the pipe."""
        self.pipe.write(program)
        self._send(settings)
        tasks = [asyncio.create_task(work) for work in (self._read(), self._keep_alive(), self._drain_errors())]
        try:
            done, _ = await asyncio.wait(tasks[:2], return_when=asyncio.FIRST_COMPLETED)
            reason = str(done.pop().result())
            await asyncio.wait(tasks[2:], timeout=0.5)
            raise UnreachableError(reason) if self.greeted else self._start_failure(reason)
        finally:
            self.closed = True
            for task in tasks:
                task.cancel()
            for future, _ in self._calls.values():
                if not future.done():
                    future.set_exception(
                        UnreachableError(f"{self.node}: the connection was lost.", "Servers keep running.")
                    )

    def _start_failure(self, reason: str) -> UnreachableError:
        said = self._errors.decode(errors="replace").strip()
        advice = "Install Python 3.8 or newer there, or set `python` for this node in config.toml."
        if "python" in said.lower() and any(
            sign in said.lower() for sign in ("not found", "no such file", "unknown command")
        ):
            return UnreachableError(f"the node has no usable python3 ({said.splitlines()[0][:120]}).", advice)
        if "SyntaxError" in said or "Unknown option" in said:
            return UnreachableError("the node's Python is too old.", advice)
        return UnreachableError(f"the agent did not start: {said.splitlines()[-1][:300] if said else reason}")

    async def _drain_errors(self) -> None:
        while data := await self.pipe.errors.read(65536):  # unread, it would stall the channel
            self._errors = (self._errors + data)[-4000:]

    async def _keep_alive(self) -> str:
        waited = 0
        while waited < (SILENT_S if self.greeted else GREETING_S):
            heard = self.heard_at
            await asyncio.sleep(HEARTBEAT_S)
            waited = (
                waited + HEARTBEAT_S if heard == self.heard_at else 0
            )  # in ticks: a suspended console is not silence
            self._send({})
        return f"the link has been silent for {waited} s."

    async def _read(self) -> str:
        pending = bytearray()
        while data := await self.pipe.output.read(1 << 18):
            pending += data
            if b"\n" in data:
                *lines, pending = pending.split(b"\n")
                for line in lines:
                    if self.greeted:
                        self._receive(line)
                    self.greeted = self.greeted or line.strip() == boot.GREETING
            elif pending.startswith(b'{"'):  # a long message on a slow link is not silence
                self.heard_at = time.monotonic()
            if len(pending) > MAX_MESSAGE_BYTES:
                return "the node sent a message without end."
        return "the connection closed."

    def _receive(self, line: bytearray) -> None:
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):  # a login script's background job may write to the same stream
            return
        if not isinstance(message, dict) or not isinstance(message.get("id", 0), int):
            return
        self.heard_at = time.monotonic()
        future, on_progress = self._calls.get(message.get("id", 0), (None, None))
        if "event" in message:
            self.on_event(message)
        elif "progress" in message and on_progress:
            on_progress(message["progress"])
        elif future and not future.done() and "error" in message:
            future.set_exception(_ERRORS.get(message["kind"], ServedeckError)(f"{self.node}: {message['error']}"))
        elif future and not future.done() and "result" in message:
            future.set_result(message["result"])

    def _send(self, message: Json) -> None:
        line = _encode(message)
        if len(line) > MAX_MESSAGE_BYTES:
            raise InputError(
                f"{self.node}: a request of {len(line) / (1 << 20):.1f} MiB is over the limit of "
                f"{MAX_MESSAGE_BYTES >> 20} MiB, and was not sent.",
                "For a benchmark, use fewer or shorter prompts.",
            )
        if not self.closed:
            with contextlib.suppress(OSError, RuntimeError):
                self.pipe.write(line)

    async def call(self, op: str, arguments: Json, on_progress: Callable[[Json], None] | None = None) -> Any:
        if self.closed:
            raise UnreachableError(f"{self.node}: the connection was lost.")
        number, future = next(self._ids), asyncio.get_running_loop().create_future()
        self._calls[number] = (future, on_progress)
        try:
            self._send({"id": number, "op": op, "args": arguments})
            return await future
        except asyncio.CancelledError:
            self._send({"cancel": number})
            raise
        finally:
            del self._calls[number]
