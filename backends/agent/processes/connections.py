"""The clients that are connected to a port, from the kernel's socket diagnostics, as `ss -ti` reads them.

They show a request that waits even where the server has not counted it, and cost the server nothing.
"""

from __future__ import annotations

import socket
import struct
from dataclasses import dataclass
from typing import Iterator

_SOCK_DIAG = 4
_BY_FAMILY = 20
_DUMP = 0x301
_ERROR = 2
_DONE = 3
_TCP_INFO = 2
_ESTABLISHED = 1
_HEADER = struct.Struct("=IHHII")
_SOCKET_BYTES = 72
_TIMES_AND_BYTES = struct.Struct("=44xI4xI64xQQ")
"""Of struct tcp_info: last_data_sent, last_data_recv, bytes_acked and bytes_received."""


@dataclass(frozen=True)
class Client:
    """An open connection over which a request has come."""

    silent_s: float
    """The time since a byte last went in either direction."""
    is_unanswered: bool
    """The last bytes were the client's."""


def _aligned(size: int) -> int:
    return (size + 3) & ~3


def _messages(link: socket.socket) -> Iterator[bytes]:
    while True:
        data = link.recv(1 << 16)
        position = 0
        while position < len(data):
            size, kind, *_ = _HEADER.unpack_from(data, position)
            if kind == _ERROR:
                raise OSError("the kernel has no TCP diagnostics")
            if kind == _DONE:
                return
            yield data[position + _HEADER.size : position + size]
            position += _aligned(size)


def _client_in(message: bytes) -> Client | None:
    position = _SOCKET_BYTES
    while position < len(message):
        size, kind = struct.unpack_from("=HH", message, position)
        if kind == _TCP_INFO:
            sent_ms, received_ms, bytes_sent, bytes_received = _TIMES_AND_BYTES.unpack_from(message, position + 4)
            is_unanswered = received_ms < sent_ms or not bytes_sent
            return Client(min(sent_ms, received_ms) / 1000, is_unanswered) if bytes_received else None
        position += max(4, _aligned(size))
    return None


def clients_of(host: str, port: int) -> list[Client] | None:
    """None where the kernel does not say, as in some sandboxes."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    request = struct.pack("=BBBxI", family, socket.IPPROTO_TCP, 1 << (_TCP_INFO - 1), 1 << _ESTABLISHED)
    request += struct.pack("!H46x", port)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _SOCK_DIAG) as link:
            link.settimeout(1)
            link.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _DUMP, 0, 0) + request)
            return [client for client in map(_client_in, _messages(link)) if client]
    except (OSError, AttributeError, struct.error):
        return None
