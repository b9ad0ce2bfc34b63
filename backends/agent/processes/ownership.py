"""Which processes are proved to be a server's. Only these are ever signalled."""

from __future__ import annotations

import os
import re

from servedeck.backends.agent.common import Json
from servedeck.backends.agent.processes import procs

RUN_VARIABLE = "SERVEDECK_RUN"


def members(status: Json, processes: dict[int, procs.Process]) -> dict[int, procs.Process]:
    """A server's processes, zombies included.

    The proofs are: a recorded id with its start time; descent from such a process; the run's token, which only
    its descendants inherit; and the session that we made for it, once one process in that is proved.
    A server started by hand shares its session and group with a shell, so neither counts for it.
    """
    if status.get("boot") != procs.boot_id():
        return {}
    known = [*status.get("members", []), [status.get("pid"), status.get("start")]]
    proved = {pid for pid, start in known if pid in processes and processes[pid].start == start}
    session = {p.pid for p in processes.values() if p.session == status.get("session")}
    if status.get("token") and status.get("start"):
        unproved = (session | _possible_orphans(status["start"], processes)) - proved
        proved |= {pid for pid in unproved if (procs.environ(pid) or {}).get(RUN_VARIABLE) == status["token"]}
    if session & proved:
        proved |= session
    tree = procs.descendants(proved, processes) - {os.getpid()}
    return {pid: processes[pid] for pid in tree}


def _possible_orphans(since: int, processes: dict[int, procs.Process]) -> set[int]:
    """Processes younger than a server whose parent is older, as when one that left its session loses its parent."""
    young = {p.pid for p in processes.values() if p.start >= since}
    return {pid for pid in young if processes[pid].parent not in young}


def workers(known: dict[str, str], found: dict[int, procs.Process], pattern: str) -> dict[str, str]:
    """The titles, by id, of every process seen so far that the server cannot serve without.

    A worker's own forks have its name for a while, and may end at any time.
    """
    named = [p for p in found.values() if pattern and re.match(pattern, p.name) and str(p.pid) not in known]
    own = [p for p in named if p.parent not in found or found[p.parent].name != p.name]
    return {**known, **{str(p.pid): procs.title(p.pid) for p in own}}


def identities(found: dict[int, procs.Process]) -> list[list[int]]:
    return sorted([p.pid, p.start] for p in found.values() if p.alive)


def describe(process: procs.Process) -> Json:
    return {
        "pid": process.pid,
        "title": procs.title(process.pid),
        "owner": procs.owner(process.pid),
        "started": round(procs.started_at(process.start), -1),
    }
