"""Starts a unit's process, and finds its others without a control group."""

import asyncio
import contextlib
import os
import shutil
from pathlib import Path

import syntax

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
EXIT_CHDIR, EXIT_EXEC = 200, 203


def spawn(command, directory, environment, output):
    """Returns its PID. A failure to run the program shows only in its exit status."""
    if pid := os.fork():
        return pid
    status = EXIT_CHDIR
    try:
        os.setsid()
        for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (output.fileno(), 1), (output.fileno(), 2)):
            os.dup2(source, target)
        with contextlib.suppress(OSError if directory.startswith("-") else ()):
            os.chdir("/")
            os.chdir(environment["HOME"] if directory.lstrip("-") == "~" else directory.removeprefix("-"))
        status = EXIT_EXEC
        environment = {**environment, "SYSTEMD_EXEC_PID": str(os.getpid())}
        argv = command.argv if ":" in command.prefixes else syntax.with_variables(command.argv, environment)
        os.execve(shutil.which(command.argv[0], path=PATH), argv, environment)
    finally:
        os._exit(status)


async def exit_of(pid):
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    with open(os.pidfd_open(pid)) as process:
        loop.add_reader(process, ended.set)
        await ended.wait()
        loop.remove_reader(process)
    return os.waitid(os.P_PID, pid, os.WEXITED)


def members(main_pid, invocation):
    """Those that live in the main process's session or have its INVOCATION_ID, and all below them."""
    parents, found = {}, set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            state, parent, _, session = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:4]
            if state == b"Z":
                continue
            parents[pid] = int(parent)
            is_marked = main_pid in (pid, int(session))
            if is_marked or f"INVOCATION_ID={invocation}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(
                b"\0"
            ):
                found.add(pid)
    while more := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= more
    return found


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
