"""Works out which port an engine's process listens on, or will listen on."""

from __future__ import annotations

from dataclasses import replace

from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.processes.command_lines import configured_value, flag_value, paths_of
from servedeck.backends.agent.processes.discovery import Found
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.records import RunStatus

FIRST_PICKED_PORT = 32768
"""The kernel picks ports from this one up for sockets that name none."""


def named_port(pid: int | None, found: Found, engine: EngineTraits) -> int | None:
    """The port that the flags, the config file or the variables name, if any."""
    typed = configured_value(paths_of(pid), found.argv, "port") or (found.env or {}).get(engine.port_variable, "")
    if not typed.isdigit():
        return None
    return int(typed) or None  # 0 lets the kernel choose


def listening_port(pid: int, usual: int, engine: EngineTraits) -> int | None:
    """The port of the process's own API socket.

    An engine also listens for its workers, on ports that the kernel picks.
    """
    handles = procs.handles_of([pid])
    ports = sorted(listener.port for listener in procs.listeners(pid) if listener.link in handles)
    if usual in ports:
        return usual
    ports.sort(key=lambda port: port < usual)  # a router has its metrics on a port below its own
    has_chosen_any = flag_value(procs.argv(pid), "port") == "0"
    return next((port for port in ports if port < FIRST_PICKED_PORT or has_chosen_any or not engine.worker), None)


def port_of(pid: int | None, found: Found, engine: EngineTraits) -> int:
    """The port that a server listens on, or will listen on."""
    port = named_port(pid, found, engine)
    if port is None and pid:
        port = listening_port(pid, engine.port, engine)
    return port or engine.port


def with_listening_port(status: RunStatus, port: int, engine: EngineTraits) -> RunStatus:
    """Corrects the status of a server whose flags name no port. `port` is the one assumed so far."""
    own = listening_port(status.pid, status.inner_port or port, engine) if status.pid else None
    if own is None:
        return status
    if status.network:
        return replace(status, inner_port=own, port=status.network.node_port(own))
    return status if own == port else replace(status, port=own)
