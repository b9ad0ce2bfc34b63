"""What a rollback needs of a server's process beyond its record, taken just before a restart stops it."""

from __future__ import annotations

import contextlib
import os
import resource

from servedeck.backends.agent.common import Json
from servedeck.backends.agent.installs import facts
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store.records import Records

LIMITS = ("RLIMIT_NOFILE", "RLIMIT_MEMLOCK", "RLIMIT_STACK")


def _wrapper_has_changed(record: Json) -> bool:
    program, *words = record["argv"][: len(record["profile"].get("command") or [""])]
    found = facts.find_program(program, record.get("env") or {}, record["cwd"])
    if found is None:
        return True
    files = [found, *(os.path.join(record["cwd"], word) for word in words)]
    return any(os.path.isfile(path) and os.stat(path).st_ctime > record["started"] for path in files)


def _command(pid: int, recorded_argv: list[str]) -> Json | None:
    argv, env, cwd = procs.argv(pid), procs.environ(pid), procs.link(f"/proc/{pid}/cwd")
    has_retitled_itself = len(argv) != len(recorded_argv)
    if has_retitled_itself or env is None:
        return None
    program = facts.find_program(argv[0], env, cwd)
    return {"argv": [program, *argv[1:]], "env": env, "cwd": cwd} if program else None


def _cpus(members: list[int]) -> list[int]:
    """Of all its threads, since an engine may bind each to one core."""
    cpus: set[int] = set()
    for pid in members:
        for thread in procs.listing(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                cpus |= os.sched_getaffinity(int(thread))
    return sorted(cpus)


def take(records: Records, server: Json) -> None:
    run, pid = server["run"], server["status"].get("pid")
    record = records.launch(run)
    if not (record and pid and server["alive"]) or server["supervisor"] or record.get("stop_command"):
        return
    snapshot: Json = {}
    process = records.read(run, "process")
    if process and process["argv"] != record["argv"]:
        if not (record.get("without_wrapper") or _wrapper_has_changed(record)):
            return  # the wrapper will set all of this again
        snapshot["command"] = _command(pid, process["argv"])
    snapshot["cpus"] = _cpus([member["pid"] for member in server["members"]])
    snapshot["nice"] = os.getpriority(os.PRIO_PROCESS, pid)
    snapshot["limits"] = {name: resource.prlimit(pid, getattr(resource, name)) for name in LIMITS}
    records.write(run, "snapshot", snapshot)


def discard(records: Records, run: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(records.path("runs", run, "snapshot.json"))


def apply_to_this_process(snapshot: Json) -> None:
    """As far as this user may."""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, snapshot["cpus"])
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, snapshot["nice"])
    for name in LIMITS:
        with contextlib.suppress(OSError, ValueError, KeyError):
            resource.setrlimit(getattr(resource, name), snapshot["limits"][name])
