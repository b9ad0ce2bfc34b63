"""One server on the node: its run's record, joined with its processes and its log."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.logs.feed import LogFile
from servedeck.backends.agent.logs.growth import Growth
from servedeck.backends.agent.logs.server_log import ServerLog
from servedeck.backends.agent.processes import discovery, ownership, ports, procs
from servedeck.backends.agent.processes.oom_kills import OomWatch
from servedeck.backends.agent.processes.procs import ProcessTable
from servedeck.backends.agent.server_api import client, keys, proving
from servedeck.backends.agent.server_api.readiness import Reach
from servedeck.backends.agent.servers.bookkeeping import Bookkeeper
from servedeck.backends.agent.servers.judge import LostWorker, Observation, Verdict, judge
from servedeck.backends.agent.servers.run_data import RunData
from servedeck.backends.agent.servers.work import WorkMeter
from servedeck.backends.agent.store import parts, public
from servedeck.backends.agent.store.disk import is_full
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.launchers import OwnerStatus
from servedeck.backends.protocol.masking import Mask
from servedeck.backends.protocol.readings import LogGrowth, ProcessInfo, ServerReading
from servedeck.backends.protocol.records import ProcessRecord, RunRecord, RunStatus, StopRecord
from servedeck.backends.protocol.report import Report

if TYPE_CHECKING:
    from servedeck.backends.agent.servers.owner_link import OwnerLink

SETTLE_S = 2
"""A failure's first line comes before its traceback; the diagnosis waits this long for the rest."""


@dataclass(frozen=True)
class _PublicParts:
    """What may leave the node of a run's record, with what it was worked out from."""

    record: RunRecord
    process: ProcessRecord
    made_from: object


class TrackedServer:
    """One server. Call `observe` to look at its processes, then `reading` to read its log and judge it."""

    def __init__(self, server_id: str, data: RunData, engine: EngineTraits, gpus: Gpus) -> None:
        self.id = server_id
        self.data = data
        self.run = data.run
        self.record = data.record
        self.engine = engine
        self.bookkeeper = Bookkeeper(data, engine)
        self.observed = Observation(data.record, data.status(), alive=False)
        self.processes: ProcessTable = {}
        self.replaced = False
        self.has_successor = False
        """Whether a later run has its container or its unit."""
        self.retry_processes: ProcessTable = {}
        """Once it has ended, the processes of its owner's next try."""
        self.command_log: str | None = None
        """The output of a profile's log_command, for a server that has no log file."""
        self._owner: OwnerLink | None = None
        self._names_its_port: bool | None = None
        self._workers: dict[str, str] = {}
        self._oom_watch = OomWatch()
        self._descriptions: dict[tuple[int, str], ProcessInfo] = {}
        self._work = WorkMeter(gpus)
        self._log: ServerLog | None = None
        self._log_masks: list[Mask] = []
        self._growth: Growth | None = None
        self._endpoint: client.Endpoint | None = None
        self._public: _PublicParts | None = None

    @property
    def status(self) -> RunStatus:
        return self.observed.status

    @property
    def alive(self) -> bool:
        return self.observed.alive

    @property
    def present(self) -> bool:
        """Whether there is anything to stop: a process, or an owner that keeps restarting it."""
        return self.alive or bool(self.status.process_ids) or self.is_retried

    @property
    def is_retried(self) -> bool:
        return self.observed.owner is not None and self.observed.owner.is_retrying

    @property
    def is_launching(self) -> bool:
        return self.alive and not self.status.ready_at

    @property
    def port(self) -> int:
        return self.status.port or self.record.port

    @property
    def worker_pids(self) -> set[int]:
        return set(map(int, self._workers))

    @property
    def masks(self) -> list[Mask]:
        return self.data.secrets().masks

    def close(self) -> None:
        self._close_log()
        if self._owner:
            self._owner.close()

    def _close_log(self) -> None:
        if self._log:
            self._log.close()

    def _link_to_owner(self, status: RunStatus) -> None:
        if self._owner is None and status.instance:
            from servedeck.backends.agent.servers.owner_link import OwnerLink

            self._owner = OwnerLink(self.data, status.instance, self.engine)

    def may_own_any(self, new_processes: ProcessTable) -> bool:
        """During a launch it may own any, since its keeper is still finding out which process is the engine."""
        if not (self.status.ready_at or self.status.ended):
            return True
        proved = ownership.processes_of(self.status, {**self.processes, **new_processes})
        return not proved.keys().isdisjoint(new_processes)

    def forget_endpoint(self) -> None:
        """Any new process on the node may share the server's port, so the port must be proved again."""
        self._endpoint = None

    def observe(self, table: ProcessTable | None) -> None:
        """With no table, the server has no new process, so only the known ones are read again."""
        status = self.data.status()
        has_keeper = ownership.is_keeper_running(status, status.keeper)
        if status.keeper and not has_keeper:  # it may have written the end just before it exited
            status = self.data.status()
        self._find_processes(status, table)
        running = ownership.is_engine_running(status)
        self._link_to_owner(status)
        alive = running or (has_keeper and not status.ended and not self._is_end_unwritten(status))
        if self._owner and not (status.pid or status.ended or has_keeper):
            alive = self._owner.is_running()
        if running and not (has_keeper or status.ready_at):
            status = self._with_listening_port(status)
        lost_worker = self._lost_worker(status) if running else None
        if running and not lost_worker:
            self._oom_watch.see_running(status, self.processes)
        elif status.pid and not (status.ended or status.oom_kill):
            status = self._with_oom_kill(status, has_keeper)
        if status.ended or not has_keeper:
            status = self._update_record(status, alive)
        stop = self.data.read(parts.STOP)
        top = self.processes.get(status.pid or 0)
        self.observed = Observation(
            self.record,
            replace(status, process_ids=ownership.ids_of(self.processes)),
            alive,
            has_keeper,
            stop,
            is_being_stopped=bool(stop and not stop.failed and ownership.is_keeper_running(status, stop.keeper)),
            suspended=top is not None and top.state == "T",
            listening=running and not has_keeper and not status.ready_at and self._is_listening(status),
            lost_worker=lost_worker,
            withheld=self.data.is_withheld,
            status_unreadable=self.data.is_status_unreadable,
            is_disk_full=not (alive or stop) and is_full(self.data.records.root),
            was_watched=not alive and parts.is_watched(self.data.read(parts.RECORDING)),
            owner=None if alive else self._owner_status(status, stop),
        )

    def _owner_status(self, status: RunStatus, stop: StopRecord | None) -> OwnerStatus | None:
        self.retry_processes = {
            pid: one for pid, one in self.retry_processes.items() if procs.is_running(pid, one.start)
        }
        if self._owner is None or self.has_successor or self.replaced or (stop and stop.done):
            return None
        return self._owner.after_end(status, bool(self.retry_processes))

    def _with_listening_port(self, status: RunStatus) -> RunStatus:
        if self._names_its_port is None:
            found = discovery.Found(self.record.argv, self.record.env)
            self._names_its_port = ports.named_port(status.pid, found, self.engine) is not None
        port = status.port or self.record.port
        if self._names_its_port or ports.with_listening_port(status, port, self.engine) == status:
            return status
        self.data.update(lambda stored: ports.with_listening_port(stored, port, self.engine))
        return self.data.status()

    def _with_oom_kill(self, status: RunStatus, has_keeper: bool) -> RunStatus:
        evidence = self._oom_watch.kill_evidence(status)
        if evidence and not has_keeper:
            self.data.update(lambda status: replace(status, oom_kill=evidence))
        return replace(status, oom_kill=evidence or None)

    def _is_end_unwritten(self, status: RunStatus) -> bool:
        """Once the engine's process is gone, its keeper records the end, unless the disk is full."""
        has_run = bool(status.ready_at or self.data.read(parts.PROCESS))
        return has_run and is_full(self.data.records.root)

    def _find_processes(self, status: RunStatus, table: ProcessTable | None) -> None:
        known = self.processes
        if table is None:
            current = procs.table_of(known)
            self.processes = {pid: process for pid, process in current.items() if process.start == known[pid].start}
            return
        remembered = [*status.process_ids, *ownership.ids_of(known)]
        self.processes = ownership.processes_of(replace(status, process_ids=remembered), table)
        self.forget_endpoint()

    def _update_record(self, status: RunStatus, alive: bool) -> RunStatus:
        if alive:
            self.bookkeeper.record_living(status, self.processes)
        elif not status.ended:
            self.bookkeeper.record_end(status, self._owner.record_end(status) if self._owner else None)
            return self.data.status()
        elif not ownership.ids_of(self.processes):
            self.bookkeeper.close_record()
        return status

    def _is_listening(self, status: RunStatus) -> bool:
        port = status.inner_port or status.port or self.record.port
        return any(listener.port == port for listener in procs.listeners(status.pid))

    def _lost_worker(self, status: RunStatus) -> LostWorker | None:
        self._workers = ownership.workers({**status.workers, **self._workers}, self.processes, self.engine.worker)
        for pid, title in self._workers.items():
            process = self.processes.get(int(pid))
            if process is None:
                return LostWorker(title, int(pid), None)
            if not process.alive:
                return LostWorker(title, process.pid, process.wait_status & 0x7F)
        return None

    def access(self) -> keys.Access:
        return keys.access(self.status.pid or 0, self.engine, self.data.secrets().values)

    def reach(self) -> Reach:
        endpoint = self._endpoint
        if not (endpoint and endpoint.is_still_proved() and self.status.ready_at):
            endpoint = proving.own_endpoint(self.status, self.port, self.access())
        self._endpoint = endpoint
        if endpoint:
            return Reach(endpoint, None, bool(self._workers))
        keepers_reason = self.status.unproved if self.observed.has_keeper else None
        return Reach(None, proving.why_unproved(self.status, self.port) or keepers_reason, bool(self._workers))

    def log_path(self) -> str | None:
        if self.observed.withheld:
            return None
        own = self.data.records.log_path(self.run) if self.run else None
        if self._owner and self.record.has_owners_log:
            if self.alive and not self.observed.has_keeper:
                self._owner.follow_log()
            if self._owner.copy:
                return self._owner.copy.path
            return self.command_log or own
        if not self.record.adopted:
            return own
        if own and not self.alive and not self.status.log_in_place and (self.status.log_lost or os.path.exists(own)):
            return self.command_log or own
        return self.record.log or self.command_log

    def log_file(self) -> LogFile:
        path = self.log_path()
        is_users_file = path is not None and path == self.record.log
        return LogFile(
            path,
            self.masks,
            finished=not self.alive,
            appended=self.record.adopted,
            writer=(self.status.pid or 0, self.status.start or 0) if is_users_file else None,
            has_copy=self.bookkeeper.copy is not None,
        )

    def _read_log(self, log_file: LogFile) -> ServerLog:
        if self._log is None or log_file.masks != self._log_masks:  # a wrapper's key becomes known a moment later
            self._close_log()
            self._log = ServerLog(self.record.engine, self.engine)
            self._log_masks = log_file.masks
        self._log.advance(log_file, self.status)
        return self._log

    def verdict(self) -> Verdict:
        return judge(self._read_log(self.log_file()).report, self.observed)

    def reading(self) -> ServerReading:
        log_file = self.log_file()
        log = self._read_log(log_file)
        verdict = judge(log.report, self.observed)
        shown = self._public_parts()
        secrets = self.data.secrets().values
        is_working = self.is_launching and self.status.pid in self.processes
        return ServerReading(
            self.id,
            self.port,
            shown.record,
            self.status,
            verdict.report,
            verdict.note,
            settled=self.is_settled(verdict.report),
            alive=self.alive,
            has_keeper=self.observed.has_keeper,
            restarts=self.observed.owner.restarts if self.observed.owner else self.status.restarts,
            is_retried=self.is_retried,
            replaced=self.replaced,
            stop=self.observed.stop,
            argv=tuple(shown.process.argv),
            env=shown.process.env,
            processes=self.describe_processes(),
            has_key=keys.FIRST_KEY in secrets or "api-key" in secrets,
            listening=self.observed.listening,
            work=self._work.measure(self.processes) if is_working else None,
            has_log=log_file.path is not None,
            log_written=log.written,
            log_growth=self._log_growth(log_file.path) if self.alive and log_file.path else None,
            throughput_logged=log.throughput_logged,
        )

    def is_settled(self, report: Report) -> bool:
        written = self._log.written if self._log else None
        if not self.alive or report.cause not in ("unknown", "process_killed") or written is None:
            return True
        return time.time() - written >= SETTLE_S

    def _public_parts(self) -> _PublicParts:
        process = self.data.read(parts.PROCESS)
        secrets = self.data.secrets()
        made_from = (process, secrets, self.alive)
        if self._public is None or self._public.made_from != made_from:
            self._public = _PublicParts(
                public.public_record(self.record, secrets, self.alive),
                public.public_process(process or self.record, self.record),
                made_from,
            )
        return self._public

    def describe_processes(self) -> tuple[ProcessInfo, ...]:
        """Each is described again only when it changes its name."""
        descriptions = {}
        for pid, process in sorted({**self.retry_processes, **self.processes}.items()):
            if process.alive:
                key = (pid, process.name)
                descriptions[key] = self._descriptions.get(key) or ownership.describe(process)
        self._descriptions = descriptions
        return tuple(descriptions.values())

    def _log_growth(self, path: str) -> LogGrowth | None:
        if self._growth is None:
            self._growth = Growth(path)
        if self.data.writable and not (self.observed.has_keeper or self.record.adopted):
            self._growth.make_room()
        return self._growth.warning()
