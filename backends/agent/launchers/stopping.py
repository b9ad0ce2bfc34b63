"""Stops a server and confirms it: the processes are gone, the port is free and the GPU memory is back."""

from __future__ import annotations

import signal
import time
from typing import Callable

from servedeck.backends.agent.background import run_command
from servedeck.backends.agent.common import Json
from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.processes import ownership, procs
from servedeck.backends.agent.server_api import client as api
from servedeck.backends.agent.server_api.polling import Poller
from servedeck.backends.protocol.errors import AgentError

TERM_S, KILL_S, PORT_S, MEMORY_S, STOP_COMMAND_S = 10, 20, 15, 30, 300
MEMORY_SLACK_MIB = 512
Step = Callable[[str], None]


def _wait(done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


class Stop:
    def __init__(self, target: Json, gpus: Gpus, step: Step) -> None:
        self.target = target
        self.status: Json = dict(target["status"])
        self.gpus = gpus
        self.step = step
        self.ever_seen: set[int] = set()

    def remaining(self) -> dict[int, procs.Process]:
        """Remembers every member, since a child whose parent has died can no longer be traced to it."""
        found = {pid: p for pid, p in ownership.members(self.status, procs.table()).items() if p.alive}
        self.status["members"] = ownership.identities(found)
        self.ever_seen.update(found)
        return found

    def run(self) -> None:
        count = len(self.remaining())
        floors = self._memory_floors()
        had_port = procs.port_holder(self.target["port"]) in (0, *self.ever_seen)
        if self.target["stop_command"]:
            self._ask_supervisor()
        elif count:
            self._signal_tree()
        left = self.remaining()
        if left:
            names = ", ".join(f"{pid} {procs.title(pid)} (state {p.state})" for pid, p in left.items())
            raise AgentError(f"Still running: {names}.")
        self.step(f"processes gone ({len(self.ever_seen)})")
        if had_port:
            self._confirm_port()
        if floors:
            self._confirm_memory(floors)

    def _ask_supervisor(self) -> None:
        command = self.target["stop_command"]
        self.step(f"running stop_command ({command[0]}) for up to {STOP_COMMAND_S} s")
        status, output = run_command(command, STOP_COMMAND_S)
        if status != 0 and self.remaining():
            raise AgentError(f"stop_command failed, and nothing was signalled: {output.strip()[-300:]}")
        if not _wait(lambda: not self.remaining(), 1):
            self.step(f"stop_command has returned; the processes have {STOP_COMMAND_S} s to end")
            _wait(lambda: not self.remaining(), STOP_COMMAND_S)

    def _signal_tree(self) -> None:
        top, start, drain = self.status.get("pid"), self.status.get("start"), self.target["drain_s"]
        if top and start and procs.is_running(top, start):
            if not self.target["drains_on_term"]:
                self._wait_for_requests(top, drain)
            patience = drain if self.target["drains_on_term"] and self._takes_requests(top) else min(drain, TERM_S)
            self.step(f"TERM to {top}; it has {patience:.0f} s to finish its requests and exit")
            procs.send_signal(top, start, signal.SIGTERM)
            _wait(lambda: top not in self.remaining(), patience)
            _wait(lambda: not self.remaining(), 0.5)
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
                procs.send_signal(pid, left[pid].start, number)
            signalled.update(left)
            return not left

        _wait(gone, seconds)

    def _takes_requests(self, top: int) -> bool:
        """Whether it could have any in flight. A server that is still loading may ignore TERM."""
        listening = any(listener.port == self.target["port"] for listener in procs.listeners(top))
        return bool(self.status.get("ready_at") or listening or procs.connections(self.target["port"]))

    def _wait_for_requests(self, top: int, seconds: float) -> None:
        """A server in a long prefill may not answer a poll, or count the request yet. Its connection is open."""
        port, poller = self.target["port"], Poller(self.target["routes"])
        endpoint = api.own_endpoint(top, self.remaining(), port, self.target["access"])
        deadline, announced = time.monotonic() + seconds, False
        while time.monotonic() < deadline and procs.is_running(top, self.status["start"]):
            busy, unanswered = 0, False
            try:
                busy = (poller.poll(endpoint) or {}).get("busy", 0) if endpoint else 0
            except AgentError as error:
                unanswered = isinstance(error, api.NoAnswerError)
            own = procs.handles_of(self.remaining())
            clients = sum(connection.link in own for connection in procs.connections(port))
            if not (busy or clients or unanswered):
                return
            if not announced:
                count = f"requests in flight: {busy:.0f}" if busy else f"open connections: {clients}"
                self.step(f"draining for up to {seconds:.0f} s; {count}")
            announced = True
            time.sleep(0.5)

    def _confirm_port(self) -> None:
        port = self.target["port"]
        if not _wait(lambda: procs.port_holder(port) is None, PORT_S):
            raise AgentError(f"Port {port} is still held, by process {procs.port_holder(port) or 'of another user'}.")
        self.step(f"port {port} free")

    def _memory_floors(self) -> dict[int, int]:
        """For each GPU that the server holds, what should be in use once it has gone."""
        self.gpus.wait_for_readings(5)
        floors = {}
        for gpu in self.gpus.readings():
            held = [mib for pid, mib in gpu.get("processes") or [] if pid in self.ever_seen]
            if held and gpu.get("used_mib") is not None:
                floors[gpu["index"]] = gpu["used_mib"] - sum(mib or 0 for mib in held) + MEMORY_SLACK_MIB
        return floors

    def _confirm_memory(self, floors: dict[int, int]) -> None:
        def listed() -> list[int]:
            readings = self.gpus.readings()
            return [g["index"] for g in readings if any(pid in self.ever_seen for pid, _ in g.get("processes") or [])]

        def high() -> list[int]:
            readings = self.gpus.readings()
            return [index for index, floor in floors.items() if (readings[index].get("used_mib") or 0) > floor]

        if _wait(lambda: not listed() and not high(), MEMORY_S):
            self.step(f"GPU memory back on {len(floors)} of {len(floors)} GPUs")
        elif listed():
            raise AgentError(f"After {MEMORY_S} s the driver still lists the server on GPUs {listed()}.")
        else:
            self.step(f"warning: GPUs {high()} still show memory that no process of the server holds")
