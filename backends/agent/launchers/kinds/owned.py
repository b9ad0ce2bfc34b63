"""A launch whose processes are the children of a container engine or of systemd."""

from __future__ import annotations

import contextlib
import subprocess
import time
from dataclasses import replace

from servedeck.backends.agent.background import wait_until
from servedeck.backends.agent.launchers.kinds.base import Launcher, Started
from servedeck.backends.agent.processes import procs
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.launchers import Instance, OwnerStatus
from servedeck.backends.protocol.records import RunStatus

ASK_S = 2
LOOK_S = 0.5
EXIT_S = 5
"""An owner takes a moment to notice an exit, and a wrapper to follow its engine."""


class OwnedStart(Started):
    """Follows a launch through its owner, and through /proc where its process is visible."""

    def __init__(
        self,
        launcher: Launcher,
        instance: Instance,
        status: OwnerStatus,
        attached: subprocess.Popen[bytes] | None = None,
    ) -> None:
        """`attached` is a client that writes the container's output to the run's log."""
        self.launcher = launcher
        self._attached = attached
        self.instance: Instance = instance
        self.container = instance.id if instance.runtime else ""
        self._status = status
        self._asked_at = time.monotonic()
        self._process = procs.process(status.pid) if status.pid and self._is_this_start(status) else None
        self.pid = self._process.pid if self._process else None

    def _is_this_start(self, status: OwnerStatus) -> bool:
        return status.is_running and status.start == self.instance.start

    def _ask(self) -> OwnerStatus:
        """Asks the owner. If it does not answer, the last status stands, since silence is no sign of an exit."""
        self._asked_at = time.monotonic()
        with contextlib.suppress(AgentError):
            self._status = self.launcher.status(self.instance)
        return self._status

    def is_running(self, status: RunStatus, is_identified: bool) -> bool:
        if status.pid:
            self._process = procs.process(status.pid)
            return procs.is_running(status.pid, status.start)
        return self._is_this_start(self._ask() if time.monotonic() - self._asked_at > ASK_S else self._status)

    def pause(self, seconds: float) -> None:
        process = self._process
        deadline = time.monotonic() + (seconds if process else min(seconds, ASK_S))
        while time.monotonic() < deadline and (process is None or procs.is_running(process.pid, process.start)):
            time.sleep(min(seconds, LOOK_S))

    def let_go(self) -> None:
        """Kills the attached client, so that the server does not depend on it. It would forward any other signal."""
        if self._attached:
            self._attached.kill()
            self._attached.wait()

    def finish(self) -> OwnerStatus:
        if self._attached:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._attached.wait(EXIT_S)
            self.let_go()
        wait_until(lambda: not self._is_this_start(self._ask()), EXIT_S, pause_s=0.2)
        return replace(self._status, was_asked_to_end=self.launcher.was_asked_to_end(self.instance))


def with_owners_exit(status: RunStatus, end: OwnerStatus, owner: str) -> RunStatus:
    """Adds the owner's exit status to a run's status, unless the owner is describing a later start."""
    status = replace(status, was_asked_to_end=end.was_asked_to_end)
    if status.instance and status.instance.start not in ("", end.start):
        return status
    evidence = f"{owner} reports an out-of-memory kill." if end.is_oom_killed else None
    return replace(status, exit=end.exit, oom_kill=evidence or status.oom_kill)
