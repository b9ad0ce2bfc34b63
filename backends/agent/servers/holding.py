"""Applies the node's holds to a change of its servers. Call each function under the locks of the ports."""

from __future__ import annotations

import contextlib
import time

from servedeck.backends.agent.servers.tracker import Servers
from servedeck.backends.agent.store import activity, holds
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.sharing import Hold


def _has_server(servers: Servers, hold: Hold) -> bool:
    """Whether a server runs on a hold's port, or has failed there and is not dismissed. If not, the hold is void."""
    with servers.lock:
        for server in servers.current.values():
            if server.port != hold.port:
                continue
            stop = server.observed.stop
            is_dismissed = server.replaced or (stop is not None and stop.done)
            if server.present or (not is_dismissed and server.reading().report.state == "failed"):
                return True
    return False


def require_not_held(servers: Servers, ports: list[int], user: str, node: str) -> None:
    for hold in holds.current():
        if hold.port in ports and not holds.is_of(hold, user) and _has_server(servers, hold):
            refusal = hold.refusal(f"The server on port {hold.port}", node, time.time(), time.localtime().tm_gmtoff)
            raise AgentError(refusal, "refused")


def end_abandoned(servers: Servers, ports: list[int], user: str) -> None:
    """A new server must not inherit another operator's hold from one that was ended by hand."""
    for hold in holds.current():
        if hold.port in ports and not holds.is_of(hold, user):
            with contextlib.suppress(AgentError):
                holds.drop(hold.port)
                text = f"ended {hold.user}'s hold on port {hold.port}, whose server was gone"
                activity.log(servers.records, user, text)


def carry_over(stopped_ports: list[int], new_ports: list[int], user: str) -> None:
    """Extends the user's hold to the new ports. It stays on the old ones too, to which a rollback would return."""
    for hold in holds.current():
        if hold.port in stopped_ports and holds.is_of(hold, user):
            with contextlib.suppress(AgentError):
                holds.extend_to(hold, new_ports)


def end_own(ports: list[int], user: str) -> None:
    if any(hold.port in ports for hold in holds.current()):
        with contextlib.suppress(AgentError):
            holds.release(ports, user)
