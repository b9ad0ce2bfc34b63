"""The agent's loop: requests in on stdin, replies and events out on stdout."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
import time
from typing import Any

from servedeck.backends.agent import boot
from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.context import Context
from servedeck.backends.agent.handlers import table
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.sampling import Sampler
from servedeck.backends.protocol import masking, variables, wire
from servedeck.backends.protocol.codec import decode
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.limits import MAX_MESSAGE_BYTES
from servedeck.backends.protocol.messages import AgentSettings, Event, Hello, Tick
from servedeck.backends.protocol.operations.base import why_refused
from servedeck.backends.protocol.wire import Reply, Request

CANCEL_AFTER_S = 20
"""sshd does not notice a dead link, so silence from the console ends any load, probe or presence."""
EXIT_AFTER_S = 90


class Agent:
    """Serves one console or command, and ends with its link."""

    def __init__(self, bundle: boot.Bundle, settings: AgentSettings) -> None:
        self.settings = settings
        self.context = Context(bundle, settings, self.send_event)
        self.sampler = Sampler(self.context)
        self._calls: dict[int, Call[Any]] = {}
        self._heard_at = time.monotonic()
        self._writing = threading.Lock()

    def send_event(self, event: Event) -> None:
        self._send(Reply.of_event(event))

    def _send(self, reply: Reply) -> None:
        line = wire.to_line(reply)
        if len(line) > MAX_MESSAGE_BYTES:
            raise AgentError(f"The answer is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB.")
        with self._writing, contextlib.suppress(OSError):
            view = memoryview(line)
            while view:
                view = view[os.write(1, view) :]

    def serve(self) -> None:
        line = bytearray()
        # In pieces, so that a long request on a slow link does not count as silence.
        for piece in iter(lambda: sys.stdin.buffer.readline(65536), b""):
            self._heard_at = time.monotonic()
            if len(line) <= MAX_MESSAGE_BYTES:
                line += piece
            if piece.endswith(b"\n"):
                request = wire.from_line(Request, line) if len(line) <= MAX_MESSAGE_BYTES else None
                if request:
                    self._accept(request)
                line = bytearray()

    def _accept(self, request: Request) -> None:
        cancelled = None if request.cancel is None else self._calls.get(request.cancel)
        if cancelled:
            cancelled.cancelled.set()
        elif request.id is not None and request.op:
            call: Call[Any] = Call(lambda progress: self._send(Reply(request.id, body=progress, is_progress=True)))
            self._calls[request.id] = call
            in_background(self._answer, request, call)

    def _answer(self, request: Request, call: Call[Any]) -> None:
        assert request.id is not None
        try:
            self._send(Reply(request.id, body=self._perform(request, call)))
        except Exception as error:
            is_expected = isinstance(error, (AgentError, OSError))
            message = masking.mask_text(str(error) if is_expected else f"The agent failed: {error!r}")
            kind = error.kind if isinstance(error, AgentError) else "failed"
            self._send(Reply(request.id, error=message, error_kind=kind))
        finally:
            self._calls.pop(request.id, None)

    def _perform(self, request: Request, call: Call[Any]) -> object:
        handler = table.find(request.op or "")
        refusal = why_refused(handler.operation, self.settings)
        if refusal:
            raise AgentError(refusal, "refused")
        result = handler.function(self.context, decode(handler.operation, request.args or {}), call)
        if handler.operation.samples_first and not self.settings.url_only:
            self.sampler.send_sample()
        return result

    def keep_ticking(self) -> None:
        while True:
            self.send_event(Tick())
            time.sleep(1)

    def watch_the_link(self) -> None:
        while time.monotonic() - self._heard_at < EXIT_AFTER_S:
            time.sleep(5)
            if time.monotonic() - self._heard_at > CANCEL_AFTER_S:
                self._cancel_all()
                self.context.presences.withdraw()
            else:
                self.context.presences.renew()
        self.exit()

    def _cancel_all(self) -> None:
        for call in list(self._calls.values()):
            call.cancelled.set()

    def exit(self) -> None:
        self._cancel_all()
        self.context.presences.announce(())
        self.context.stop_watches()
        self.context.wait_until_exit_is_safe()
        os._exit(0)


def _hello(context: Context) -> Hello:
    return Hello(
        hostname=socket.gethostname(),
        login=procs.user_name(os.getuid()),
        python=sys.version.split()[0],
        utc_offset=time.localtime().tm_gmtoff,
        has_proc=os.path.exists("/proc/self/stat"),
        state_dir=context.records.root,
        env=variables.shown(dict(os.environ)),
    )


def main(bundle: boot.Bundle, line: bytes) -> None:
    settings = wire.from_line(AgentSettings, line)
    assert settings
    os.environ.update(settings.env)
    os.write(1, b"\n" + boot.GREETING + b"\n")  # a login shell may have printed anything before this
    agent = Agent(bundle, settings)
    if not settings.url_only:
        in_background(agent.context.gpus.keep_sampling)
    agent.send_event(_hello(agent.context))
    in_background(agent.keep_ticking if settings.url_only else agent.sampler.keep_sampling)
    in_background(agent.watch_the_link)
    try:
        agent.serve()
    finally:
        agent.exit()
