"""What a node has to offer: its space, its engines, its address, and who holds a port."""

from __future__ import annotations

import os
import socket

from servedeck.backends.agent.installs import facts
from servedeck.backends.agent.installs.programs import find_program, find_py_spy, find_python
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store.disk import free_bytes
from servedeck.backends.agent.store.folder import nearest_existing
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.operations.launching import PortHolder, Space, Survey, TakeSurvey


def space(records: Records) -> Space:
    existing = nearest_existing(records.root)
    writable = os.path.isdir(existing) and os.access(existing, os.W_OK)
    return Space(records.root, writable, disk_free=free_bytes(existing), shm_free=free_bytes("/dev/shm"))


def port_holder(port: int) -> PortHolder | None:
    pid = procs.port_holder(port)
    if pid is None:
        return None
    if not procs.process(pid):
        return PortHolder()
    return PortHolder(pid, procs.title(pid), procs.owner(pid))


def _installed(package: str, program_name: str, pythons: list[str]) -> str | None:
    env = dict(os.environ)
    program = find_program(program_name, env, "")
    if not package:
        return program
    own_python = find_python(program, env, "") if program else None
    for python in [*pythons, own_python]:
        code = facts.code(None, python, package, env, "")
        if code and code.installed:
            return f"{code.versions.get(package, 'a checkout')} in {python}"
    return None


def survey(records: Records, engines: dict[str, EngineTraits], request: TakeSurvey) -> Survey:
    installed = {
        name: _installed(engines[name].package, program, request.pythons) for name, program in request.programs.items()
    }
    kills_at_logout = "\nKillUserProcesses=yes" in procs.read("/etc/systemd/logind.conf")
    return Survey(space(records), installed, find_py_spy(request.pythons), kills_at_logout)


def own_address() -> str:
    """The node's first address that is not loopback, read without sending a packet."""
    rows = procs.read("/proc/net/fib_trie").splitlines()
    local = [above.split()[-1] for above, row in zip(rows, rows[1:]) if "host LOCAL" in row and "--" in above]
    return next((address for address in local if not address.startswith(("127.", "172.17."))), socket.gethostname())
