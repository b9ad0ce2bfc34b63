"""A server that is a plain process: servedeck starts it, and stops it with signals."""

from __future__ import annotations

import functools
import subprocess
import threading
import time

from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.launchers import process_snapshots
from servedeck.backends.agent.launchers.kinds.base import Launch, Launcher, Started, Stopping
from servedeck.backends.agent.processes import ownership, procs
from servedeck.backends.protocol.launchers import OwnerStatus
from servedeck.backends.protocol.records import RunStatus

WRAPPER_APPEAR_S = 2


def detach(argv: list[str], launch: Launch, log: int) -> subprocess.Popen[bytes]:
    snapshot = launch.snapshot
    return subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env={**launch.command.env, ownership.RUN_VARIABLE: launch.token},
        cwd=launch.command.cwd,
        start_new_session=True,
        preexec_fn=functools.partial(process_snapshots.apply_to_this_process, snapshot) if snapshot else None,
    )


class Child(Started):
    """A command that the keeper has started. It may be the server, or only start it."""

    is_supervised = False
    appear_s: float = WRAPPER_APPEAR_S
    """How long the server may take to appear once the command has returned."""

    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        self.child = child
        self.pid = child.pid
        self.session = child.pid
        self._exited = threading.Event()
        self._exited_at = 0.0
        self._has_outlived_command = False
        self._is_awaited = False

    def _await_exit(self) -> None:
        self.child.wait()
        self._exited_at = time.time()
        self._exited.set()

    def helper_pids(self) -> list[int]:
        """The processes that were started for the run but are not the server, such as a log_command."""
        return []

    def is_running(self, status: RunStatus, is_identified: bool) -> bool:
        if not self._is_awaited:  # only now, since the keeper first reads the child's start time
            self._is_awaited = True
            in_background(self._await_exit)
        if not self._exited.is_set():
            return True
        is_running = self._outlives_command(status, is_identified)
        if is_running and time.time() - self._exited_at > 1:
            self._has_outlived_command = True
        return is_running

    def _outlives_command(self, status: RunStatus, is_identified: bool) -> bool:
        """Whether the server is running, or may still appear, now that its command has returned."""
        if is_identified:
            return procs.is_running(status.pid, status.start)
        if self.child.returncode != 0:
            return False
        table = procs.table()
        left = ownership.processes_of(status, table).keys() - procs.descendants(self.helper_pids(), table)
        return any(table[pid].alive for pid in left) or time.time() - self._exited_at < self.appear_s

    def pause(self, seconds: float) -> None:
        if self._exited.is_set():
            time.sleep(min(seconds, 0.5))
        else:
            self._exited.wait(seconds)

    def finish(self) -> OwnerStatus:
        """The status of a command that only started the server says nothing of how the server ended."""
        only_started_it = self.child.returncode == 0 and (self.is_supervised or self._has_outlived_command)
        return OwnerStatus(exit=None if only_started_it else self.child.poll())


class ProcessLauncher(Launcher):
    def start(self, launch: Launch, log: int) -> Started:
        return Child(detach(launch.command.argv, launch, log))

    def stop(self, stopping: Stopping) -> None:
        stopping.signal_tree()
