"""Connections to a server that carry an operator's own client, inside the agent's link. So sshd forwards nothing."""

from __future__ import annotations

import base64
import contextlib
import itertools
import select
import socket
import threading

from servedeck.backends.agent.server_api import client
from servedeck.backends.protocol.errors import AgentError

MOST_OPEN = 512
PIECE_BYTES = 256 << 10
WRITE_S = 300

_open: dict[int, socket.socket] = {}
_numbers = itertools.count(1)


def open_to(endpoint: client.Endpoint) -> int:
    if len(_open) >= MOST_OPEN:
        raise AgentError(f"{MOST_OPEN} forwarded connections are open already.")
    link = client.connect(endpoint)
    link.settimeout(WRITE_S)
    number = next(_numbers)
    _open[number] = link
    return number


def _link(number: int) -> socket.socket:
    if number not in _open:
        raise AgentError("That forwarded connection is closed.")
    return _open[number]


def read(number: int, cancelled: threading.Event) -> str:
    link = _link(number)
    waiting = select.poll()
    waiting.register(link, select.POLLIN)
    while not waiting.poll(1000):
        if cancelled.is_set():
            raise AgentError("The read was cancelled.")
    return base64.b64encode(link.recv(PIECE_BYTES)).decode()


def write(number: int, encoded: str) -> None:
    if encoded:
        _link(number).sendall(base64.b64decode(encoded))
    else:
        _link(number).shutdown(socket.SHUT_WR)


def close(number: int) -> None:
    link = _open.pop(number, None)
    if link:
        with link, contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)  # which also ends a read that waits
