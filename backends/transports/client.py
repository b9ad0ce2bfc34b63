"""The operator's end of the agent's protocol, over any pipe."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from servedeck.backends.agent import boot
from servedeck.backends.protocol import wire
from servedeck.backends.protocol.codec import decode
from servedeck.backends.protocol.errors import ErrorKind
from servedeck.backends.protocol.limits import MAX_MESSAGE_BYTES
from servedeck.backends.protocol.messages import EVENTS, AgentSettings, Event
from servedeck.backends.protocol.operations.base import Operation, Progress, Result, progress_decoder, result_decoder
from servedeck.backends.protocol.wire import Reply, Request
from servedeck.backends.transports.pipe import Pipe
from servedeck.profiles.errors import InputError, RefusedError, ServedeckError, UnreachableError

HEARTBEAT_S = 4
SILENT_S = 20
GREETING_S = 60
_ERRORS: dict[ErrorKind, type[ServedeckError]] = {
    "failed": ServedeckError,
    "input": InputError,
    "refused": RefusedError,
}


@dataclass(frozen=True)
class _PendingCall:
    result: asyncio.Future[Any]
    on_progress: Callable[[Any], None]


class AgentClient:
    """One agent, from its start until its link is gone."""

    def __init__(self, node: str, pipe: Pipe, on_event: Callable[[Event], None]) -> None:
        self.node = node
        self.pipe = pipe
        self.on_event = on_event
        self.heard_at = time.monotonic()
        self.greeted = False
        self.closed = False
        self._ids = itertools.count(1)
        self._calls: dict[int, _PendingCall] = {}
        self._errors = b""

    async def run(self, program: bytes, settings: AgentSettings) -> None:
        """Starts the agent and handles its messages until the link is gone, then raises with the reason.

        The caller closes the pipe.
        """
        if not self.pipe.has_program:
            self.pipe.write(program)
        self._send(settings)
        reading = asyncio.create_task(self._read())
        keeping_alive = asyncio.create_task(self._keep_alive())
        draining = asyncio.create_task(self._drain_errors())
        try:
            done, _ = await asyncio.wait([reading, keeping_alive], return_when=asyncio.FIRST_COMPLETED)
            reason = done.pop().result()
            await asyncio.wait([draining], timeout=0.5)
            raise UnreachableError(reason) if self.greeted else self._start_failure(reason)
        finally:
            self.closed = True
            for task in (reading, keeping_alive, draining):
                task.cancel()
            for call in self._calls.values():
                if not call.result.done():
                    lost = UnreachableError(f"{self.node}: the connection was lost.", "Servers keep running.")
                    call.result.set_exception(lost)

    def _start_failure(self, reason: str) -> UnreachableError:
        said = self._errors.decode(errors="replace").strip()
        advice = "Install Python 3.8 or newer there, or set `python` for this node in config.toml."
        is_missing = any(words in said.lower() for words in ("not found", "no such file", "unknown command"))
        if is_missing and "python" in said.lower():
            return UnreachableError(f"the node has no usable python3 ({said.splitlines()[0][:120]}).", advice)
        if "SyntaxError" in said or "Unknown option" in said:
            return UnreachableError("the node's Python is too old.", advice)
        return UnreachableError(f"the agent did not start: {said.splitlines()[-1][:300] if said else reason}")

    async def _drain_errors(self) -> None:
        while data := await self.pipe.errors.read(65536):  # unread, it would stall the channel
            self._errors = (self._errors + data)[-4000:]

    async def _keep_alive(self) -> str:
        """Counts in heartbeats, so that a console which was suspended does not take that for silence."""
        waited = 0
        while waited < (SILENT_S if self.greeted else GREETING_S):
            heard = self.heard_at
            await asyncio.sleep(HEARTBEAT_S)
            waited = waited + HEARTBEAT_S if heard == self.heard_at else 0
            self._send(Request())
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
                return "the node sent a message that is over the size limit."
        return "the connection closed."

    def _receive(self, line: bytearray) -> None:
        reply = wire.from_line(Reply, line)
        if reply is None or (reply.id is None and reply.event not in EVENTS):
            return
        self.heard_at = time.monotonic()
        if reply.event in EVENTS:
            self.on_event(decode(EVENTS[reply.event], reply.body))
            return
        call = self._calls.get(reply.id or 0)
        if call is None or call.result.done():
            return
        if reply.is_progress:
            call.on_progress(reply.body)
        elif reply.error is not None:
            call.result.set_exception(_ERRORS[reply.error_kind or "failed"](f"{self.node}: {reply.error}"))
        else:
            call.result.set_result(reply.body)

    def _send(self, message: Request | AgentSettings) -> None:
        line = wire.to_line(message)
        if len(line) > MAX_MESSAGE_BYTES:
            raise InputError(
                f"{self.node}: a request of {len(line) / (1 << 20):.1f} MiB is over the limit of "
                f"{MAX_MESSAGE_BYTES >> 20} MiB, and was not sent.",
                "For a benchmark, use fewer or shorter prompts.",
            )
        if not self.closed:
            with contextlib.suppress(OSError, RuntimeError):
                self.pipe.write(line)

    async def ask(
        self, operation: Operation[Result, Progress], on_progress: Callable[[Progress], None] | None = None
    ) -> Result:
        if self.closed:
            raise UnreachableError(f"{self.node}: the connection was lost.")
        kind: type = type(operation)

        def pass_on(body: Any) -> None:
            if on_progress:
                on_progress(progress_decoder(kind)(body))

        number = next(self._ids)
        call = _PendingCall(asyncio.get_running_loop().create_future(), pass_on)
        self._calls[number] = call
        try:
            self._send(Request(number, kind.__name__, operation))
            result: Result = result_decoder(kind)(await call.result)
            return result
        except asyncio.CancelledError:
            self._send(Request(cancel=number))
            raise
        finally:
            del self._calls[number]
