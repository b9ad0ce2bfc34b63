"""The signs in /proc that a process has an owner other than a shell. The owner itself is never asked."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from servedeck.backends.agent.processes import procs

CONTAINER_RUNTIME = "a container runtime"
MONITORS = ("containerd-shim", "conmon")
_PROGRAMS = {"slurmstepd": "Slurm", "supervisord": "supervisord", "runsv": "runit", "s6-supervise": "s6"}
_LOGIN_UNITS = re.compile(r"(sshd?|crond?|user@\d+|[\w-]*getty|tailscaled|[\w-]*terminal[\w-]*)(@.*)?\.service")


class NamedUnit(NamedTuple):
    name: str
    user_id: int | None
    """None for a system unit."""


def unit_in_cgroup(cgroup: str) -> NamedUnit | None:
    for row in cgroup.splitlines():
        name = row.rsplit("/", 1)[-1]
        if name.endswith(".service") and not _LOGIN_UNITS.fullmatch(name):
            user = re.search(r"/user@(\d+)\.service/", row)
            return NamedUnit(name, int(user[1]) if user else None)
    return None


def supervisor_in_cgroup(cgroup: str) -> str | None:
    if re.search(r"docker[-/]|kubepods|libpod-|cri-containerd|crio-", cgroup):
        return CONTAINER_RUNTIME
    if "slurm" in cgroup:
        return "Slurm"
    unit = unit_in_cgroup(cgroup)
    return f"systemd ({unit.name})" if unit else None


def program_inside(pid: int) -> str | None:
    """A supervisor between a process and its container."""
    for ancestor in procs.ancestors(pid):
        if ancestor.name in (*_PROGRAMS, *MONITORS):
            return _PROGRAMS.get(ancestor.name)
    return None


def supervisor_of(pid: int) -> str | None:
    """Who owns a process, unless the agent itself runs under the same owner."""
    if pid == 1:
        return CONTAINER_RUNTIME
    ours = {ancestor.pid for ancestor in procs.ancestors(os.getpid())}
    for ancestor in procs.ancestors(pid):
        if ancestor.pid not in ours and ancestor.name in (*_PROGRAMS, *MONITORS):
            return _PROGRAMS.get(ancestor.name, CONTAINER_RUNTIME)
    cgroup = procs.read(f"/proc/{pid}/cgroup")
    return supervisor_in_cgroup(cgroup) if cgroup != procs.read("/proc/self/cgroup") else None


def may_have_owner(pid: int) -> bool:
    return supervisor_of(pid) is not None or "INVOCATION_ID" in (procs.environ(pid) or {})


def runtime_folder() -> str:
    return os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"


def has_systemd(scope: str) -> bool:
    return os.path.isdir(f"{runtime_folder()}/systemd" if scope == "user" else "/run/systemd/system")


def has_docker() -> bool:
    return bool(os.environ.get("DOCKER_HOST")) or os.access("/var/run/docker.sock", os.W_OK)


def may_restart_servers() -> bool:
    return has_docker() or has_systemd("user") or has_systemd("system")
