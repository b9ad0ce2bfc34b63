"""How an agent asks a run's keeper for its current figures, over an abstract Unix socket.

So a server has one poller and one judge of its health, however many consoles are open.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from dataclasses import dataclass
from typing import Callable, Literal

from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store import parts
from servedeck.backends.agent.store.parts import RecordingKeeper
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol import wire
from servedeck.backends.protocol.traffic import Serving

PATIENCE_S = 10
MOST_BYTES = 1 << 20
Errand = Literal["look", "look_now", "write_history", "benchmark_begins", "benchmark_ends"]


@dataclass(frozen=True)
class KeeperRequest:
    """What an agent wants done. The keeper always answers with the server's `Serving`."""

    errand: Errand


def _address(keeper: RecordingKeeper, run: int) -> str:
    pid, start = keeper.process
    return f"\0servedeck-{pid}-{start}-{run}"


def _peer(link: socket.socket) -> tuple[int, int]:
    """The pid and the uid of the process at the other end."""
    pid, uid, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i")))
    return pid, uid


def keeper_of(records: Records, run: int | None) -> RecordingKeeper | None:
    """The process that records a run's traffic, while it is there."""
    keeper = None if run is None else records.read(run, parts.RECORDING)
    return keeper if keeper and keeper.boot == procs.boot_id() and procs.is_running(*keeper.process) else None


def ask(records: Records, run: int | None, errand: Errand, patience_s: float = PATIENCE_S) -> Serving | None:
    """None where the run has no keeper, or none that answers."""
    keeper = keeper_of(records, run)
    if keeper is None or run is None:
        return None
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as link:
        link.settimeout(patience_s)
        link.connect(_address(keeper, run))
        pid, _ = _peer(link)
        if pid != keeper.process[0]:  # anybody can take such an address
            return None
        link.sendall(wire.to_line(KeeperRequest(errand)))
        with link.makefile("rb") as answer:
            return wire.from_line(Serving, answer.readline(MOST_BYTES))
    return None


class Listener:
    """The keeper's end. `answer` gets the errand and the pid that asks."""

    def __init__(
        self, records: Records, run: int, keeper: RecordingKeeper, answer: Callable[[Errand, int], Serving]
    ) -> None:
        self._team = os.stat(records.root).st_gid if records.shared else None
        self._answer = answer
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(_address(keeper, run))
        self._socket.listen(32)
        in_background(self._keep_answering)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _keep_answering(self) -> None:
        while True:
            try:
                link, _ = self._socket.accept()
            except OSError:
                return
            with link, contextlib.suppress(Exception):  # that agent then polls for itself
                self._serve(link)

    def _serve(self, link: socket.socket) -> None:
        pid, uid = _peer(link)
        if uid not in (0, os.getuid()) and self._team not in procs.groups(pid):
            return
        link.settimeout(1)
        request = wire.from_line(KeeperRequest, link.recv(4096))
        if request:
            link.sendall(wire.to_line(self._answer(request.errand, pid)))
