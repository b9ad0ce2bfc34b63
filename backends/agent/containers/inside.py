"""Reads and signals a container's processes through `exec`.

A user who may only use Docker cannot reach root's processes through the node's /proc.
"""

from __future__ import annotations

import contextlib
import functools
import re

from servedeck.backends.agent.containers.runtime import Runtime
from servedeck.backends.agent.processes import procs
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.launchers import Network


def _inner_pid(pid: int) -> int:
    return (procs.namespace_pids(pid) or [pid])[-1]


def _run_beside(network: Network, pid: int, *argv: str) -> str:
    """Runs a command in a process's container, as that process's user.

    Even root in a container may not read another user's /proc.
    """
    return Runtime(network.runtime).run("exec", f"--user={user_of(network, pid)}", network.container, *argv)


def environ(network: Network, pid: int) -> dict[str, str] | None:
    found = procs.environ(pid)
    if found is None:
        with contextlib.suppress(AgentError):
            return procs.parse_environ(_run_beside(network, pid, "cat", f"/proc/{_inner_pid(pid)}/environ"))
    return found


def cwd(network: Network, pid: int) -> str:
    found = procs.link(f"/proc/{pid}/cwd")
    if not found:
        with contextlib.suppress(AgentError):
            return _run_beside(network, pid, "readlink", f"/proc/{_inner_pid(pid)}/cwd").rstrip("\n")
    return found


@functools.lru_cache(maxsize=64)
def _holds(runtime: str, container: str, pid: int, link: str) -> bool:
    network = Network(runtime=runtime, container=container)
    return link in _run_beside(network, pid, "ls", "-l", f"/proc/{_inner_pid(pid)}/fd/")


def holds_socket(network: Network, pid: int, link: str) -> bool:
    try:
        return _holds(network.runtime, network.container, pid, link)
    except AgentError:
        return False


def send_signal(network: Network, process: procs.Process, number: int) -> None:
    if procs.is_running(process.pid, process.start):
        with contextlib.suppress(AgentError):  # it may have ended meanwhile
            _run_beside(network, process.pid, "sh", "-c", f"kill -{int(number)} {_inner_pid(process.pid)}")


def user_of(network: Network, pid: int) -> str:
    """A process's user inside its container, as UID:GID."""
    status = Runtime(network.runtime).run("exec", network.container, "cat", f"/proc/{_inner_pid(pid)}/status")
    return ":".join(re.findall(r"^[UG]id:\s+(\d+)", status, re.MULTILINE))


def user_name(network: Network, pid: int) -> str:
    """The name of a process's user, or nothing. `--user=NAME` also gives the user's groups, such as `video`."""
    with contextlib.suppress(AgentError):
        return _run_beside(network, pid, "id", "-un").strip()
    return ""
