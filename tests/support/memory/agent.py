"""The agent of a node in memory. It speaks the real wire format, and dispatches by the operations' declarations."""

import asyncio

from servedeck.backends.agent import boot
from servedeck.backends.agent.monitoring.instruments import Instruments
from servedeck.backends.agent.monitoring.monitor import Monitor
from servedeck.backends.protocol import wire
from servedeck.backends.protocol.alerts import Limits
from servedeck.backends.protocol.codec import decode
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.messages import AgentSettings, Hello, LogGrew, LogPosition, Polled
from servedeck.backends.protocol.operations.base import why_refused
from servedeck.backends.protocol.snapshots import Snapshot
from servedeck.backends.protocol.wire import Reply, Request
from servedeck.backends.transports.pipe import Pipe
from tests.support.memory.handlers import HANDLERS
from tests.support.operations import OPERATIONS


class MemoryInstruments(Instruments):
    """A run's metrics, on its node's clock."""

    def __init__(self, run):
        super().__init__()
        self.run = run

    def clock(self):
        return self.run.node.now

    def getter(self):
        return lambda path: (200, self.run.metrics()) if path == "/metrics" else (404, "")


class MemoryAgent:
    """Serves one link. The client writes its program, then its settings, then one request at a time."""

    def __init__(self, node):
        self.node = node
        self.settings = None
        self.followed = set()
        self.presences = ()
        self.pipe = Pipe(asyncio.StreamReader(), asyncio.StreamReader(), self._receive, self._close)
        self._has_program = False
        self._has_exited = False
        self._sent = Snapshot()
        self._meterings = {}
        self._monitors = {}
        self._log_ends = {}
        self._calls = set()

    def exit(self):
        if self._has_exited:
            return
        self._has_exited = True
        self.node.agents.remove(self)
        self.pipe.output.feed_eof()
        self.pipe.errors.feed_eof()
        for call in self._calls:
            call.cancel()
        if self.presences:
            self.node.changed()

    async def _close(self):
        self.exit()

    def _receive(self, data):
        if self._has_exited:
            raise BrokenPipeError
        if not self._has_program:
            self._has_program = True
        elif self.settings is None:
            self._greet(wire.from_line(AgentSettings, data))
        else:
            self._accept(wire.from_line(Request, data))

    def _greet(self, settings):
        self.settings = settings
        self.pipe.output.feed_data(boot.GREETING + b"\n")
        self._send_event(Hello(hostname=self.node.name, login="ops", state_dir="/state"))
        self.send_sample()

    def _accept(self, request):
        if request == Request():  # without an answer to its heartbeat, a slow test would lose its link
            self.send_sample()
        elif request.op:
            call = asyncio.create_task(self._answer(request))
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)

    async def _answer(self, request):
        try:
            self._send(Reply(request.id, body=await self._perform(request)))
        except AgentError as error:
            self._send(Reply(request.id, error=str(error), error_kind=error.kind))
        except Exception as error:
            self.node.faults.append(error)
            self._send(Reply(request.id, error=f"The agent in memory failed: {error!r}"))

    async def _perform(self, request):
        def send_progress(progress):
            self._send(Reply(request.id, body=progress, is_progress=True))

        kind = OPERATIONS[request.op]
        if refusal := why_refused(kind, self.settings):
            raise AgentError(refusal, "refused")
        if kind not in HANDLERS and self.node.refuses_the_rest:
            raise AgentError("This node cannot do that.", "refused")
        operation = decode(kind, request.args or {})
        self.node.asked.append(operation)
        result = await HANDLERS[kind](self, operation, send_progress)
        if kind.samples_first:
            self.send_sample()
        return result

    def _send(self, reply):
        if not self._has_exited:
            self.pipe.output.feed_data(wire.to_line(reply))

    def _send_event(self, event):
        self._send(Reply.of_event(event))

    def send_sample(self):
        if self.settings is None:
            return
        node = self.node
        latest = node.latest()
        shown = [run for run in node.newest_first() if run in latest or run.number in self.followed]
        servers = {run.id: run.reading(replaced=run not in latest) for run in shown}
        snapshot = Snapshot(node.now, node.reading(self), node.gpu_readings(), servers)
        self._send_event(snapshot.changes_since(self._sent))
        self._sent = snapshot
        for run in self._log_ends:
            self._send_log(run)
            if run not in self._monitors:
                self._poll(run)

    def watch(self, run, metering, resume):
        self._meterings[run] = metering
        self._poll(run)
        self._log_ends[run] = resume.end if resume else 0
        self._send_log(run)

    def _send_log(self, run):
        piece = run.log_from(self._log_ends[run])
        if piece.text:
            self._log_ends[run] = piece.end
            self._send_event(LogGrew(run.id, [piece], LogPosition(piece.end)))

    def send_polls(self):
        for run in self._meterings:
            self._poll(run)

    def _poll(self, run):
        if run.state != "ready":
            return
        if run in self._monitors:
            self._monitors[run].look(is_wanted=True, is_urgent=True)
        else:
            self._monitors[run] = Monitor(MemoryInstruments(run), self._meterings[run], Limits())
        self._send_event(Polled(run.id, self._monitors[run].serving))
