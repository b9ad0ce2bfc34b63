"""Proves which socket is a server's own. No request, and above all no key, goes anywhere else."""

from __future__ import annotations

import functools
from typing import Callable, Iterable, NamedTuple

from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.server_api.client import Endpoint
from servedeck.backends.agent.server_api.keys import Access
from servedeck.backends.protocol.launchers import Network
from servedeck.backends.protocol.records import RunStatus

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class _Listener(NamedTuple):
    socket: procs.Socket
    proof: Callable[[], bool]
    is_shared: bool
    """Whether a stranger could get the connections that are meant for it."""


def _leads_to(handle: str, link: str) -> bool:
    return procs.link(handle) == link


def _still_listens(status: RunStatus, link: str) -> bool:
    is_running = procs.is_running(status.pid, status.start)
    return is_running and any(listener.link == link for listener in procs.listeners(status.pid))


def _proofs(status: RunStatus, sockets: Iterable[procs.Socket]) -> dict[str, Callable[[], bool]]:
    """For each of the sockets that is the server's, what shows that it still is."""
    handles = procs.handles_of(pid for pid, _ in status.process_ids)
    proofs: dict[str, Callable[[], bool]] = {}
    for link in (one.link for one in sockets):
        if link in handles:
            proofs[link] = functools.partial(_leads_to, handles[link], link)
        elif status.network and status.pid and procs.environ(status.pid) is None:
            from servedeck.backends.agent.containers import inside

            if inside.holds_socket(status.network, status.pid, link):
                proofs[link] = functools.partial(_still_listens, status, link)
    return proofs


def _own_network(status: RunStatus) -> Network | None:
    return status.network if status.network and status.network.is_own else None


def _own_listener(status: RunStatus, port: int) -> _Listener | None:
    if _own_network(status):
        sockets = [listener for listener in procs.listeners(status.pid) if listener.port == status.inner_port]
    else:
        sockets = [listener for listener in procs.listeners() if listener.port == port]
    proofs = _proofs(status, sockets) if sockets else {}
    own = next((listener for listener in sockets if listener.link in proofs), None)
    if own is None:
        return None
    hosts = (own.host, _LOOPBACK.get(own.host), f"::ffff:{_LOOPBACK.get(own.host, own.host)}")
    shared = any(other.link not in proofs and other.host in hosts for other in sockets)
    return _Listener(own, proofs[own.link], shared)


def _is_loopback(host: str) -> bool:
    return host == "::1" or host.startswith(("127.", "::ffff:127."))


def own_endpoint(status: RunStatus, port: int, access: Access) -> Endpoint | None:
    """Where a server listens; None unless the socket is proved to be its own.

    A container's engine holds a published port for as long as the container runs, and says where it leads.
    """
    found = _own_listener(status, port)
    if found is None or found.is_shared:
        return None
    bound_to = found.socket.host
    network = _own_network(status)
    if network:
        published = network.publishing(found.socket.port)
        if _is_loopback(bound_to) or not (published or network.address):
            return None
        bound_to = published.bound_to if published else network.address
    tls = any(word.replace("_", "-").startswith("--ssl-cert") for word in procs.argv(status.pid or 0))
    host = _LOOPBACK.get(bound_to, bound_to)
    return Endpoint(host, port, access.key, tls, access.prefix, proof=found.proof, bound_to=bound_to)


def why_unproved(status: RunStatus, port: int) -> str | None:
    """Why a server has no endpoint even while it serves. None where it only has not opened its port."""
    pid = status.pid or 0
    namespace = procs.link(f"/proc/{pid}/ns/net")
    if status.network is None and procs.owner(pid) and procs.environ(pid) is None:
        return f"its process belongs to {procs.owner(pid)}"
    if status.network is None and namespace and namespace != procs.link("/proc/self/ns/net"):
        return "it has a network of its own, as in a container"
    if any(word.startswith("--uds") or word.endswith(".sock") for word in procs.argv(pid)):
        return "it listens on a Unix socket"
    found = _own_listener(status, port)
    if found and found.is_shared:
        return "another process listens on the same address"
    network = _own_network(status)
    if found and network and _is_loopback(found.socket.host):
        return "it listens only on its container's own loopback address"
    if found and network and not (network.publishing(found.socket.port) or network.address):
        return "its container does not publish that port"
    if found is None and status.network and procs.environ(pid) is None and _has_listener(status, port):
        return "its container does not show which process listens on it"
    return None


def _has_listener(status: RunStatus, port: int) -> bool:
    return any(listener.port == (status.inner_port or port) for listener in procs.listeners(status.pid))
