"""What a rollback needs of a server's process beyond its record, taken just before a restart stops it."""

from __future__ import annotations

import contextlib
import os
import resource

from servedeck.backends.agent.installs.programs import find_program
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.servers.server import TrackedServer
from servedeck.backends.agent.store import parts
from servedeck.backends.agent.store.parts import ExactCommand, ProcessSnapshot
from servedeck.backends.protocol.records import RunRecord

LIMITS = ("RLIMIT_NOFILE", "RLIMIT_MEMLOCK", "RLIMIT_STACK")


def has_wrapper_changed(record: RunRecord) -> bool:
    program, *words = record.argv[: len(record.profile_command) or 1]
    cwd = record.cwd or ""
    found = find_program(program, record.env or {}, cwd)
    if found is None:
        return True
    files = [found, *(os.path.join(cwd, word) for word in words)]
    return any(os.path.isfile(path) and os.stat(path).st_ctime > record.started for path in files)


def _exact_command(pid: int, recorded_argv: list[str]) -> ExactCommand | None:
    argv = procs.argv(pid)
    env = procs.environ(pid)
    cwd = procs.link(f"/proc/{pid}/cwd")
    has_retitled_itself = len(argv) != len(recorded_argv)
    if has_retitled_itself or env is None:
        return None
    program = find_program(argv[0], env, cwd)
    return ExactCommand([program, *argv[1:]], env, cwd) if program else None


def _cpus(pids: list[int]) -> list[int]:
    """The CPUs that any thread of these processes may use. An engine may pin each thread to one core."""
    cpus: set[int] = set()
    for pid in pids:
        for thread in procs.listing(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                cpus |= os.sched_getaffinity(int(thread))
    return sorted(cpus)


def take(server: TrackedServer) -> None:
    record = server.record
    pid = server.status.pid
    if not (server.run and pid and server.alive) or record.owner.is_supervisor:
        return
    command = None
    process = server.data.read(parts.PROCESS)
    if process and process.argv != record.argv:
        if not (record.without_wrapper or has_wrapper_changed(record)):
            return  # the wrapper will set all of this again
        command = _exact_command(pid, process.argv)
    snapshot = ProcessSnapshot(
        cpus=_cpus(list(server.processes)),
        nice=os.getpriority(os.PRIO_PROCESS, pid),
        limits={name: resource.prlimit(pid, getattr(resource, name)) for name in LIMITS},
        command=command,
    )
    server.data.records.write(server.run, parts.SNAPSHOT, snapshot)


def apply_to_this_process(snapshot: ProcessSnapshot) -> None:
    """Restores the CPUs, priority and limits, as far as this user is allowed to."""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, snapshot.cpus)
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, snapshot.nice)
    for name in LIMITS:
        with contextlib.suppress(OSError, ValueError, KeyError):
            resource.setrlimit(getattr(resource, name), snapshot.limits[name])
