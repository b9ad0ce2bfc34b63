"""Starts one run, and records its processes, phases, readiness and end. The server never depends on it."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from dataclasses import replace
from typing import Callable

from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.installs import facts
from servedeck.backends.agent.launchers.engine_search import EngineProcess, EngineSearch
from servedeck.backends.agent.launchers.kinds.base import Started
from servedeck.backends.agent.launchers.kinds.owned import with_owners_exit
from servedeck.backends.agent.launchers.preparing import PreparedRun
from servedeck.backends.agent.logs import files
from servedeck.backends.agent.logs.copying import LogCopy
from servedeck.backends.agent.logs.following import Follower
from servedeck.backends.agent.logs.growth import Growth
from servedeck.backends.agent.monitoring.monitor import LOOK_S
from servedeck.backends.agent.monitoring.recording import Recording
from servedeck.backends.agent.processes import command_lines, ownership, ports, procs
from servedeck.backends.agent.processes.discovery import Found
from servedeck.backends.agent.processes.oom_kills import OomWatch
from servedeck.backends.agent.server_api import keys, proving
from servedeck.backends.agent.server_api.readiness import Reach, Readiness, ReadyResult
from servedeck.backends.agent.servers.run_data import RunData
from servedeck.backends.agent.servers.server import TrackedServer
from servedeck.backends.agent.store import parts, run_secrets
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol import masking, variables
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.masking import MASK
from servedeck.backends.protocol.messages import LogPosition
from servedeck.backends.protocol.readings import server_id
from servedeck.backends.protocol.records import PhaseMark, ProcessRecord, RunStatus
from servedeck.backends.protocol.report import Progress
from servedeck.backends.protocol.states import Phase

LAUNCH_PERIOD_S = 0.2
SERVING_PERIOD_S = 10
SERVING_PROCESSES_S = 60
LONGEST_ASKING_PAUSE_S = 15


class Recorder:
    """Starts and records one run. It is the only writer of that run's status."""

    def __init__(self, prepared: PreparedRun, records: Records, engine: EngineTraits, gpus: Gpus) -> None:
        self.prepared = prepared
        self.run = prepared.run
        self.status = prepared.status
        self.records = records
        self.engine = engine
        self.gpus = gpus
        self.secrets = run_secrets.load(records, self.run)
        self.launcher = prepared.launcher
        self._started_at = 0
        self._names_its_port = True
        self._readiness = Readiness(prepared.order.ready, engine)
        self._answer = ReadyResult()
        self._ended = threading.Event()
        self._is_identified = False
        self._oom_watch = OomWatch()
        self._updating = threading.Lock()
        data = RunData(records, replace(prepared.record, run=self.run), readonly=True)
        self._recording = Recording(
            TrackedServer(server_id(self.run), data, engine, gpus), gpus, prepared.order.metering
        )

    @property
    def port(self) -> int:
        return self.status.port or self.prepared.record.port

    def update(self, change: Callable[[RunStatus], RunStatus]) -> None:
        with self._updating:
            status = change(self.status)
            if status != self.status:
                self.status = status
                self.records.write_eventually(self.run, parts.STATUS, status)

    def add_step(self, text: str) -> None:
        self.update(lambda status: replace(status, steps=[*status.steps, text]))

    def give_up(self, reason: str) -> None:
        """Ends the record of a run that will not be started."""
        self.update(lambda status: replace(status, error=reason, ended=time.time()))
        self._close_record()

    def require_port(self) -> None:
        """Raises if the port is taken.

        An engine would notice only after loading the whole model, and some then share the port or hang.
        """
        holder = procs.port_holder(self.port)
        if self.prepared.order.needs_port and self.prepared.order.has_node_port and holder is not None:
            self.update(lambda status: replace(status, cause="port_in_use"))
            raise AgentError(f"Port {self.port} is held by process {holder or 'of another user'}.")

    def fetch(self, tell: Callable[[str], None]) -> None:
        def on_progress(progress: Progress) -> None:
            if progress != self.status.pull:
                self._enter("pull")
                self.update(lambda status: replace(status, pull=progress))
                layers = f": {progress.done} of {progress.total} layers" if progress.total else ""
                tell(f"pulling the image{layers}")

        self.launcher.fetch(self.prepared.launch, on_progress)

    def start(self) -> str:
        """Returns what it has started. The recording goes on in a thread, which keeps the keeper alive."""
        self.require_port()
        self._started_at = procs.now_ticks()
        with open(self.records.open_log(self.run, os.O_WRONLY | os.O_APPEND), "ab") as log:
            started = self.launcher.start(self.prepared.launch, log.fileno())
        process = procs.process(started.pid) if started.pid else None
        self.update(
            lambda status: replace(
                status,
                pid=process.pid if process else None,
                start=process.start if process else None,
                session=started.session,
                process_ids=[(process.pid, process.start)] if process else [],
                instance=started.instance,
                restarts=0 if started.instance else None,
                launched=time.time(),
            )
        )
        threading.Thread(target=self._record, args=[started], daemon=False).start()
        settings = self.prepared.record.launcher
        return settings.target if settings and started.instance else f"process {started.pid}"

    def _copy_owners_log(self, started: Started) -> LogCopy | None:
        source = self.launcher.log(started.instance) if started.instance else None
        if source is None:
            return None
        copy = LogCopy(self.records, self.run, source, self.engine, self._is_first_start_running)
        copy.start(wait=False)
        return copy

    def _is_first_start_running(self) -> bool:
        status = self.status
        return procs.is_running(status.pid, status.start) if status.pid else not self._ended.is_set()

    def _record(self, started: Started) -> None:
        copy = self._copy_owners_log(started)
        with contextlib.closing(Follower(self.records.log_path(self.run), self.engine, LogPosition(0))) as follower:
            try:
                self._record_until_end(started, follower)
            finally:
                self._ended.set()
                end = started.finish()
            if copy:
                copy.finish()
            if not self.status.ready_at:
                self._read_launch(follower, finished=True)
        self._record_oom_kill()
        owner = self.prepared.record.owner.name
        self.update(
            lambda status: replace(with_owners_exit(self._answer.added_to(status), end, owner), ended=time.time())
        )
        self._close_record()
        self._recording.finish()
        self._recording.wait_for_disk()

    def _close_record(self) -> None:
        """A run stays active while any of its processes is left, or its end is not on the disk."""
        is_gone = not ownership.ids_of(ownership.processes_of(self.status, procs.table()))
        if is_gone and self.records.catch_up():
            self.records.deactivate(self.run)

    def _record_until_end(self, started: Started, follower: Follower) -> None:
        search = EngineSearch(self.prepared.order, self.engine, started, self._started_at)
        in_background(self._await_readiness, search)
        in_background(self._guard_the_disk)
        in_background(self._keep_recording)
        self._enter("init")
        is_steady = False
        looked_at = 0.0
        while started.is_running(self.status, self._is_identified):
            if not is_steady or time.monotonic() - looked_at > SERVING_PROCESSES_S:
                looked_at = time.monotonic()
                self._check_processes(started, search, follower)
            self._cap_log()
            is_steady = self.records.catch_up() and self.status.ready_at is not None
            started.pause(SERVING_PERIOD_S if is_steady else LAUNCH_PERIOD_S)

    def _tidy(self) -> None:
        """Removes what was kept for rollbacks. After a trial, or one server of several, one may still follow."""
        record = self.prepared.record
        restart = self.status.restart
        may_give_way = (restart and restart.is_trial) or len(record.deployment_servers) > 1
        needed = [fallback.run for fallback in record.falls_back_to] if may_give_way else []
        with contextlib.suppress(AgentError):
            for step in self.launcher.tidy(lambda run: run >= self.run or run in needed):
                self.add_step(step)

    def _check_processes(self, started: Started, search: EngineSearch, follower: Follower) -> None:
        if not self.status.ready_at:  # first, so that the process which wrote a ready line is there to be found
            self._read_launch(follower)
        processes = ownership.processes_of(self.status, procs.table())
        workers = ownership.workers(self.status.workers, processes, self.engine.worker)
        if not self._is_identified:
            if engine_process := search.find(processes, self.port, self._readiness.logged_ready):
                self._adopt_engine_process(engine_process)
        elif not (self._names_its_port or self.status.ready_at):
            self.update(lambda status: ports.with_listening_port(status, self.port, self.engine))
        answer = self._answer
        self.update(
            lambda status: replace(answer.added_to(status), process_ids=ownership.ids_of(processes), workers=workers)
        )
        if answer.ready_at and self.status.phases[-1].name != "serving":
            self._enter("serving")
            started.let_go()
            self._tidy()
        if all(int(pid) in processes and processes[int(pid)].alive for pid in workers):
            self._oom_watch.see_running(self.status, processes)
        else:
            self._record_oom_kill()

    def _record_oom_kill(self) -> None:
        if evidence := self._oom_watch.kill_evidence(self.status):
            self.update(lambda status: replace(status, oom_kill=evidence))

    def _adopt_engine_process(self, engine_process: EngineProcess) -> None:
        process = engine_process.process
        found = engine_process.found
        self._record_command_line(process.pid, found)
        self.update(
            lambda status: replace(
                status,
                pid=process.pid,
                start=process.start,
                port=found.node_port(engine_process.port),
                inner_port=engine_process.port if found.network else None,
                network=found.network,
            )
        )
        self._names_its_port = engine_process.names_its_port
        self._is_identified = True
        in_background(self._record_facts)

    def _record_command_line(self, pid: int, found: Found) -> None:
        """A wrapper may have added flags, variables and keys."""
        record = self.prepared.record
        argv = found.argv
        env = found.env
        shown = variables.shown(env or {}, run_secrets.written_variables(record))
        shown.update({name: MASK for name, value in (record.env or {}).items() if name in shown and value == MASK})
        api_keys = keys.keys_in(argv, env or {}, command_lines.paths_of(pid), self.engine)
        own = run_secrets.collect(api_keys, argv, env or {}, shown)
        stored = self.secrets
        self.secrets = stored.merged_over(replace(own, kept={}, digests={}))
        for part, value in self.secrets.files(process_digests=own.digests).items():
            self.records.write_eventually(self.run, part, value)
        with contextlib.suppress(OSError):
            os.close(self.records.open_log(self.run, os.O_WRONLY))  # which makes it private if it must be now
        masked_argv = masking.split_argv([MASK if word in stored.values.values() else word for word in argv])[0]
        process = ProcessRecord(masked_argv, None if env is None else shown)
        self.records.write_eventually(self.run, parts.PROCESS, process)

    def _record_facts(self) -> None:
        self.gpus.wait_for_readings(5)
        self.records.write_eventually(self.run, parts.FACTS, facts.of_server(self.status, self.engine, self.gpus))

    def _read_launch(self, follower: Follower, finished: bool = False) -> None:
        text = "".join(piece.text for piece in follower.read(finished))
        self._readiness.read(text)
        entered = [
            (text.find(marker), phase)
            for phase, markers in self.engine.landmarks.items()
            for marker in markers
            if marker in text and phase != "serving"
        ]
        for _, phase in sorted(entered):
            self._enter(phase)

    def _enter(self, phase: Phase) -> None:
        if not self.status.phases or self.status.phases[-1].name != phase:
            used = {gpu.uuid: gpu.used_mib for gpu in self.gpus.readings() if gpu.uuid}
            mark = PhaseMark(phase, time.time(), used)
            self.update(lambda status: replace(status, phases=[*status.phases, mark]))

    def _reach(self, search: EngineSearch) -> Reach:
        is_identified = self._is_identified  # before the status, which then has that process
        status = self.status
        pid = status.pid or 0
        endpoint = proving.own_endpoint(status, self.port, keys.access(pid, self.engine, self.secrets.values))
        unproved = None
        if endpoint is None and is_identified:
            unproved = proving.why_unproved(status, self.port)
        elif endpoint is None and search.is_out_of_sight:
            unproved = "its process cannot be seen from here"
        return Reach(endpoint, unproved, bool(status.workers))

    def _await_readiness(self, search: EngineSearch) -> None:
        pause = 0.25
        while not self._answer.ready_at:
            # A ready line can come a moment before the port opens, so the port is looked at after a pause.
            was_logged = self._readiness.logged_ready
            if self._ended.wait(pause):
                return
            reach = self._reach(search)
            if not was_logged:
                reach = replace(reach, unproved=None)
            answer = self._readiness.attempt(reach) or self._answer
            try:
                if answer.ready_at:  # before anybody hears of it, so that their first request is counted
                    self._recording.begin()
            finally:
                self._answer = answer
            if reach.endpoint and self._answer.unanswered:
                pause = min(pause * 1.3, LONGEST_ASKING_PAUSE_S)  # each attempt costs the server a log line

    def _keep_recording(self) -> None:
        while not self._ended.wait(LOOK_S):
            self._recording.step()

    def _guard_the_disk(self) -> None:
        growth = Growth(self.records.log_path(self.run))
        while not self._ended.wait(growth.make_room()):
            pass

    def _cap_log(self) -> None:
        limit = self.records.notes(self.run).cap_bytes
        if limit:
            with contextlib.suppress(AgentError, OSError):
                files.cap(self.records.log_path(self.run), limit)
