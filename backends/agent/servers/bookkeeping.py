"""Does a keeper's recording for a server that was started by hand, or has lost its keeper."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace

from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.logs import adopted
from servedeck.backends.agent.processes import ownership, procs
from servedeck.backends.agent.processes.procs import ProcessTable
from servedeck.backends.agent.servers.run_data import RunData
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.records import RunStatus


class Bookkeeper:
    """Records a run's processes and its end, and copies a hand-started server's log into its record."""

    def __init__(self, data: RunData, engine: EngineTraits) -> None:
        self.data = data
        self.engine = engine
        self.copy: adopted.LiveCopy | None = None
        self._deactivated = False

    @property
    def _may_copy_log(self) -> bool:
        return bool(self.data.record.log) and self.data.writable and not self.data.is_withheld

    def record_living(self, status: RunStatus, processes: ProcessTable) -> None:
        log = self.data.record.log
        if self.copy is None and log and self.data.run and self._may_copy_log:
            with contextlib.suppress(OSError):
                self.copy = adopted.LiveCopy(self.data.records, self.data.run, log, status, self.engine)
                in_background(self.copy.follow)
        process_ids = ownership.ids_of(processes)
        if process_ids != status.process_ids:
            self.data.update(lambda status: replace(status, process_ids=process_ids))

    def record_end(self, status: RunStatus, from_owner: RunStatus | None) -> None:
        """`from_owner` is the status with what its container engine or systemd says of its end."""
        has_own_file = self.data.record.adopted and not self.data.record.has_owners_log
        ending = from_owner or status
        log_lost = not self._keep_log_end(status) if has_own_file else ending.log_lost
        log_in_place = has_own_file and not log_lost and not self.data.writable
        rebooted = status.boot != procs.boot_id()
        self.data.update(
            lambda status: replace(
                status,
                ended=time.time(),
                rebooted=rebooted,
                log_lost=log_lost,
                log_in_place=log_in_place,
                exit=ending.exit,
                was_asked_to_end=ending.was_asked_to_end,
                oom_kill=ending.oom_kill or status.oom_kill,
            )
        )

    def _keep_log_end(self, status: RunStatus) -> bool:
        """Returns whether the end of the log can still be read."""
        log = self.data.record.log
        if self.copy:
            self.copy.step()
            return True
        if log and self.data.run and self._may_copy_log:
            return adopted.copy_after_end(self.data.records, self.data.run, log, status, self.engine)
        return adopted.is_intact(log, status, self.engine)

    def close_record(self) -> None:
        """Once the run has ended and none of its processes is left."""
        if self._deactivated or self.data.run is None or not self.data.writable:
            return
        if self.data.stored_status().ended or self.data.is_status_unreadable:
            self.data.records.deactivate(self.data.run)
            self._deactivated = True
        else:  # the disk was full
            self.data.update(lambda status: status)

    def save_log(self) -> None:
        if self.copy:
            self.copy.step()
            self.copy.save()

    def mark_log(self) -> None:
        log_mark = adopted.mark(self.data.record.log)
        self.data.update(lambda status: replace(status, log_mark=log_mark))
        self.save_log()
