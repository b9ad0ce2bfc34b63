"""Asks a run's container engine or systemd what /proc cannot say, and copies its log while it has no keeper."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace

from servedeck.backends.agent.launchers.kinds.owned import with_owners_exit
from servedeck.backends.agent.launchers.kinds.registry import launcher_for
from servedeck.backends.agent.logs.copying import LogCopy
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.servers.run_data import RunData
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.launchers import Instance, OwnerStatus
from servedeck.backends.protocol.records import RunStatus

ASK_S = 2
RETRY_S = 10
"""An owner that has not started a server again within this long of its end is not asked any more."""


class OwnerLink:
    """One run's connection to its container engine or systemd."""

    def __init__(self, data: RunData, instance: Instance, engine: EngineTraits) -> None:
        self.data = data
        self.instance = instance
        self.engine = engine
        self.launcher = launcher_for(data.records, data.record.launcher)
        self.copy: LogCopy | None = None
        self._status: OwnerStatus | None = None
        self._asked_at = 0.0
        self._retried_at = 0.0

    def close(self) -> None:
        if self.copy:
            self.copy.close()

    def _ask(self, fresh_s: float = ASK_S) -> OwnerStatus | None:
        """The last answer stands while the owner gives none."""
        if time.monotonic() - self._asked_at > fresh_s:
            with contextlib.suppress(AgentError):
                self._status = self.launcher.status(self.instance)
            self._asked_at = time.monotonic()
        return self._status

    def is_running(self) -> bool:
        """Asks the owner, for a server whose processes are not visible on the node."""
        status = self._ask()
        return status is None or (status.is_running and status.start == self.instance.start)

    def after_end(self, status: RunStatus, is_being_tried: bool) -> OwnerStatus | None:
        """The owner's status once the run has ended.

        `is_being_tried` says that a process of a new try was seen, since between two tries Podman says only that the
        container has exited.
        """
        is_recent = time.time() - max(status.ended or time.time(), self._retried_at) < RETRY_S
        owner = self._ask() if is_recent or is_being_tried or not self._asked_at else self._status
        if owner and (owner.is_retrying or is_being_tried):
            self._retried_at = time.time()
            restarts = max(owner.restarts, 1) if is_being_tried else owner.restarts
            return replace(owner, will_restart=True, restarts=restarts)
        return owner

    def _is_engine_running(self) -> bool:
        status = self.data.status()
        return procs.is_running(status.pid, status.start) if status.pid else not status.ended

    def _new_copy(self) -> LogCopy | None:
        source = self.launcher.log(self.instance)
        if source is None or not self.data.record.has_owners_log or self.data.is_withheld:
            return None
        # Where the run's own log cannot be written, a copy with no run goes to a temporary file.
        runs = (self.data.run, None) if self.data.writable else (None,)
        for run in runs:
            with contextlib.suppress(OSError):
                copy = LogCopy(self.data.records, run, source, self.engine, self._is_engine_running)
                copy.is_capped = True
                return copy
        return None

    def follow_log(self) -> None:
        if self.copy is None:
            self.copy = self._new_copy()
            if self.copy:
                self.copy.start()

    def record_end(self, status: RunStatus) -> RunStatus:
        self.copy = self.copy or self._new_copy()
        has_log_end = self.copy is not None and self.copy.finish()
        owner = self._ask(fresh_s=0) or OwnerStatus()
        owner = replace(owner, was_asked_to_end=self.launcher.was_asked_to_end(self.instance))
        ended = with_owners_exit(status, owner, self.data.record.owner.name)
        return replace(ended, log_lost=self.data.record.has_owners_log and not has_log_end)
