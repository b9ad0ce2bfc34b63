"""Which processes are proved to be a server's. Only these are ever signalled."""

from __future__ import annotations

import os
import re

from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.processes.procs import Process, ProcessTable
from servedeck.backends.protocol.readings import ProcessInfo
from servedeck.backends.protocol.records import ProcessId, RunStatus

RUN_VARIABLE = "SERVEDECK_RUN"


def processes_of(status: RunStatus, table: ProcessTable) -> ProcessTable:
    """A server's processes, zombies included.

    The proofs are: a recorded id with its start time; descent from such a process; the run's token, which only
    its descendants inherit; and the session that we made for it, once one process in that is proved.
    A server started by hand shares its session and group with a shell, so neither counts for it.
    """
    if status.boot != procs.boot_id():
        return {}
    recorded = list(status.process_ids)
    if status.pid and status.start is not None:
        recorded.append((status.pid, status.start))
    proved = {pid for pid, start in recorded if pid in table and table[pid].start == start}
    session = {process.pid for process in table.values() if process.session == status.session}
    since = _earliest_start(status)
    if status.token and since:
        unproved = (session | _possible_orphans(since, table)) - proved
        proved |= {pid for pid in unproved if (procs.environ(pid) or {}).get(RUN_VARIABLE) == status.token}
    if session & proved:
        proved |= session
    return {pid: table[pid] for pid in procs.descendants(proved, table) - {os.getpid()}}


def _earliest_start(status: RunStatus) -> int | None:
    """A keeper can be killed after it has started the server, and before it has written that down."""
    if status.start is None and status.keeper:
        return status.keeper[1]
    return status.start


def _possible_orphans(since: int, table: ProcessTable) -> set[int]:
    """Processes younger than a server whose parent is older, as when one that left its session loses its parent."""
    young = {process.pid for process in table.values() if process.start >= since}
    return {pid for pid in young if table[pid].parent not in young}


def workers(known: dict[str, str], processes: ProcessTable, pattern: str) -> dict[str, str]:
    """The titles, by id, of every process seen so far that the server cannot serve without.

    A worker's own forks have its name for a while, and may end at any time.
    """
    titles = dict(known)
    for process in processes.values():
        is_new_worker = pattern and str(process.pid) not in known and re.match(pattern, process.name)
        is_fork = process.parent in processes and processes[process.parent].name == process.name
        if is_new_worker and not is_fork:
            titles[str(process.pid)] = procs.title(process.pid)
    return titles


def ids_of(processes: ProcessTable) -> list[ProcessId]:
    return sorted((process.pid, process.start) for process in processes.values() if process.alive)


def own_id() -> ProcessId:
    me = procs.process(os.getpid())
    assert me
    return (me.pid, me.start)


def is_engine_running(status: RunStatus) -> bool:
    return status.boot == procs.boot_id() and procs.is_running(status.pid, status.start)


def is_keeper_running(status: RunStatus, keeper: ProcessId | None) -> bool:
    return keeper is not None and status.boot == procs.boot_id() and procs.is_running(*keeper)


def describe(process: Process) -> ProcessInfo:
    started = round(procs.started_at(process.start), -1)
    return ProcessInfo(process.pid, procs.title(process.pid), procs.owner(process.pid), started)
