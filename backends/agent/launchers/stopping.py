"""Stops a server and confirms it: the processes are gone, the port is free and the GPU memory is back."""

from __future__ import annotations

import signal
import time
from dataclasses import dataclass, replace
from typing import Callable

from servedeck.backends.agent.background import wait_until
from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.launchers.kinds.base import Launcher
from servedeck.backends.agent.monitoring.instruments import getter_of
from servedeck.backends.agent.processes import ownership, procs
from servedeck.backends.agent.processes.procs import ProcessTable
from servedeck.backends.agent.server_api import client, proving
from servedeck.backends.agent.servers.server import TrackedServer
from servedeck.backends.engines.reading.meter import Meter
from servedeck.backends.engines.reading.registry import meter_for
from servedeck.backends.protocol.engines import Metering
from servedeck.backends.protocol.errors import AgentError

TERM_S = 10
KILL_S = 20
PORT_S = 15
MEMORY_S = 30
MEMORY_SLACK_MIB = 512


@dataclass(frozen=True)
class StopTarget:
    """A server that may be stopped, and how."""

    server: TrackedServer
    launcher: Launcher
    metering: Metering
    drain_s: float


class Stop:
    """The stop of one server."""

    def __init__(self, target: StopTarget, gpus: Gpus, tell: Callable[[str], None], is_replaced: bool) -> None:
        self.is_replaced = is_replaced
        self.target = target
        self.status = target.server.status
        self.port = target.server.port
        self._inner_port = self.status.inner_port or self.port
        self.gpus = gpus
        self._tell = tell
        self.ever_seen: set[int] = set()

    def step(self, text: str) -> None:
        self._tell(text)

    def wait_until_gone(self, seconds: float) -> bool:
        return wait_until(lambda: not self.remaining(), seconds)

    def remaining(self) -> ProcessTable:
        """The server's living processes. Each is remembered, since an orphan can no longer be traced to the server."""
        processes = ownership.processes_of(self.status, procs.table())
        living = {pid: process for pid, process in processes.items() if process.alive}
        self.status = replace(self.status, process_ids=ownership.ids_of(living))
        self.ever_seen.update(living)
        return living

    def run(self) -> None:
        had_processes = bool(self.remaining())
        floors = self._memory_floors()
        had_port = had_processes and self._holds_port()
        self.target.launcher.stop(self)
        if self.status.instance:  # an owner can return a moment before the last process has gone
            self.wait_until_gone(TERM_S)
        left = self.remaining()
        if left:
            names = ", ".join(f"{pid} {procs.title(pid)} (state {process.state})" for pid, process in left.items())
            raise AgentError(f"Still running: {names}.")
        self.step(f"processes gone ({len(self.ever_seen)})")
        if had_port:
            self._confirm_port()
        if floors:
            self._confirm_memory(floors)

    def _holds_port(self) -> bool:
        if self.status.network and self.status.network.is_own:  # a guest's container goes on publishing it
            return self.status.instance is not None and not self.status.has_no_node_port
        return procs.port_holder(self.port) in (0, *self.ever_seen)

    def _top(self) -> procs.Process | None:
        return self.remaining().get(self.status.pid or 0)

    def drain(self) -> float:
        top = self._top()
        drain = self.target.drain_s
        drains_on_term = self.target.server.engine.drains_on_term
        if top and not drains_on_term:
            self._wait_for_requests(top.pid, drain)
        if top and drains_on_term and self._takes_requests(top.pid):
            return drain
        return min(drain, TERM_S)

    def signal_tree(self) -> None:
        drain = self.target.drain_s
        top = self._top()
        if top:
            patience = self.drain()
            to_do = "finish its requests and exit" if self.target.server.engine.drains_on_term else "exit"
            self.step(f"TERM to {top.pid}; it has {patience:.0f} s to {to_do}")
            self.target.launcher.send_signal(self.status, top, signal.SIGTERM)
            wait_until(lambda: top.pid not in self.remaining(), patience)
            self.wait_until_gone(0.5)
        for number, patience in ((signal.SIGTERM, min(TERM_S, max(drain, 1))), (signal.SIGKILL, KILL_S)):
            left = self.remaining()
            if left:
                self.step(f"{number.name[3:]} to what is left ({len(left)}); waiting up to {patience:.0f} s")
                self._signal_until_gone(number, patience)

    def _signal_until_gone(self, number: int, seconds: float) -> None:
        signalled: set[int] = set()

        def gone() -> bool:
            left = self.remaining()
            for pid in set(left) - signalled:  # a server may fork while it is being stopped
                self.target.launcher.send_signal(self.status, left[pid], number)
            signalled.update(left)
            return not left

        wait_until(gone, seconds)

    def _takes_requests(self, top: int) -> bool:
        """Whether it could have requests in flight. A server that is still loading has none, and may ignore TERM."""
        listening = any(listener.port == self._inner_port for listener in procs.listeners(top))
        return bool(self.status.ready_at or listening or procs.connections(self._inner_port, top))

    def _wait_for_requests(self, top: int, seconds: float) -> None:
        meter = meter_for(self.target.metering)
        endpoint = proving.own_endpoint(self.status, self.port, self.target.server.access())
        deadline = time.monotonic() + seconds
        announced = False
        while time.monotonic() < deadline and procs.is_running(top, self.status.start):
            in_flight = self._in_flight(meter, endpoint)
            if in_flight is None:
                return
            if not announced:
                self.step(f"draining for up to {seconds:.0f} s; {in_flight}")
            announced = True
            time.sleep(0.5)

    def _in_flight(self, meter: Meter, endpoint: client.Endpoint | None) -> str | None:
        """Describes the requests in flight, or returns None if there are none.

        A server in a long prefill may not answer a poll or count the request yet, so open connections count too.
        """
        is_too_busy_to_answer = False
        try:
            meter.update(getter_of(endpoint) if endpoint else None)
            if meter.gauges.in_flight:
                return f"requests in flight: {meter.gauges.in_flight}"
        except AgentError as error:
            is_too_busy_to_answer = isinstance(error, client.NoAnswerError)
        own = procs.handles_of(self.remaining())
        connections = sum(connection.link in own for connection in procs.connections(self._inner_port, self.status.pid))
        return f"open connections: {connections}" if connections or is_too_busy_to_answer else None

    def _confirm_port(self) -> None:
        port = self.port
        if not wait_until(lambda: procs.port_holder(port) is None, PORT_S):
            raise AgentError(f"Port {port} is still held, by process {procs.port_holder(port) or 'of another user'}.")
        self.step(f"port {port} free")

    def _memory_floors(self) -> dict[int, int]:
        """For each GPU that the server holds, what should be in use once it has gone."""
        self.gpus.wait_for_readings(5)
        floors = {}
        for gpu in self.gpus.readings():
            held = [mib for pid, mib in gpu.processes or () if pid in self.ever_seen]
            if held and gpu.used_mib is not None:
                floors[gpu.index] = gpu.used_mib - sum(mib or 0 for mib in held) + MEMORY_SLACK_MIB
        return floors

    def _confirm_memory(self, floors: dict[int, int]) -> None:
        def listed() -> list[int]:
            readings = self.gpus.readings()
            return [gpu.index for gpu in readings if any(pid in self.ever_seen for pid, _ in gpu.processes or ())]

        def high() -> list[int]:
            readings = self.gpus.readings()
            return [index for index, floor in floors.items() if (readings[index].used_mib or 0) > floor]

        if wait_until(lambda: not listed() and not high(), MEMORY_S):
            self.step(f"GPU memory back on {len(floors)} of {len(floors)} GPUs")
        elif listed():
            raise AgentError(f"After {MEMORY_S} s the driver still lists the server on GPUs {listed()}.")
        else:
            self.step(f"warning: GPUs {high()} still show memory that no process of the server holds")
