"""Starts the probe's ranks and ends them all on a hang, a death, a cancel or a lost link."""

from __future__ import annotations

import contextlib
import json
import queue
import re
import signal
import subprocess
import threading
import time
from collections import deque
from dataclasses import replace
from typing import IO, Literal

from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.probe import failures
from servedeck.backends.agent.probe.interpreters import environment
from servedeck.backends.agent.probe.places import RankHost, rank_host_in
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.codec import decode, encode
from servedeck.backends.protocol.operations.measuring import (
    RankDeath,
    RankHang,
    RankMessage,
    RankPhase,
    RanksOutcome,
    RanksStarted,
    RunRanks,
)
from servedeck.backends.protocol.readings import GpuReading

MARK = "@probe "
KEPT_LINES = 300
"""An abort by NCCL's watchdog prints several C++ stacks after its message."""
_CONNECTION = re.compile(r"Channel \S+ : (\d+)\[\w+\] -> (\d+)\[\w+\](?: \[\w+\])? via (P2P/[\w ]*\w|SHM|NET/\w+)")


def transports(log: str) -> tuple[tuple[int, int, str], ...]:
    """From rank, to rank and transport, for each connection in NCCL's debug log."""
    return tuple((int(a), int(b), via) for a, b, via in sorted(set(_CONNECTION.findall(log))))


def _is_suspended(pid: int) -> bool:
    process = procs.process(pid)
    return process is not None and process.state == "T"


class Ranks:
    """One node's rank processes, and what they have said so far."""

    def __init__(self, call: Call[RanksStarted | RankPhase], request: RunRanks, host: RankHost) -> None:
        self.call = call
        self.host = host
        self.request = request
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.lines: queue.Queue[tuple[int, str | None]] = queue.Queue()
        """The lines that have the mark, each with its rank. None is the end of that rank's output."""
        self.phases: dict[int, RankPhase] = {}
        self.output: dict[int, deque[str]] = {}
        self.readers: dict[int, threading.Event] = {}
        """Each is set at the end of its rank's output."""
        self.raised_at: dict[int, float] = {}
        """When a rank last printed an exception, unless it has made progress since."""
        self.messages: list[RankMessage] = []

    def start(self, script: str, env: dict[str, str]) -> None:
        folder = self.host.folder
        job = replace(self.request.job, rendezvous=self.request.job.rendezvous or f"file://{folder}/store")
        for local_rank in range(self.request.ranks):
            rank = self.request.first_rank + local_rank
            argument = json.dumps({**encode(job), "rank": rank, "local_rank": local_rank})
            argv = [self.request.python, "-c", script, argument]
            process = self.host.start(rank, argv, {**env, "NCCL_DEBUG_FILE": f"{folder}/nccl.{rank}"})
            self.processes[rank] = process
            self.phases[rank] = RankPhase(rank, "import")
            self.output[rank] = deque(maxlen=KEPT_LINES)
            self.readers[rank] = threading.Event()
            in_background(self._read, rank, process.stdout)
        self.call.progress(RanksStarted(tuple(process.pid for process in self.processes.values())))

    def _read(self, rank: int, output: IO[bytes]) -> None:
        with output:
            for line in iter(lambda: output.readline(65536), b""):
                text = line.decode(errors="replace").rstrip()
                if text.startswith(MARK):
                    self.raised_at.pop(rank, None)
                    self.lines.put((rank, text))
                elif text:
                    self.output[rank].append(text)
                    if failures.is_exception(text):
                        self.raised_at[rank] = time.monotonic()
        self.readers[rank].set()
        self.lines.put((rank, None))

    def supervise(self) -> RankDeath | RankHang | Literal["cancelled"] | None:
        """None once every rank is done; otherwise what went wrong."""
        progressed_at = time.monotonic()
        while any(now.phase != "done" for now in self.phases.values()):
            is_starting = any(now.phase in ("import", "init") for now in self.phases.values())
            allowed_s = self.request.start_s if is_starting else self.request.size_s
            if self.call.cancelled.is_set():
                return "cancelled"
            if time.monotonic() - progressed_at > allowed_s:
                suspended = tuple(rank for rank, process in self.processes.items() if _is_suspended(process.pid))
                return RankHang(allowed_s, tuple(self.phases.values()), suspended)
            try:
                rank, line = self.lines.get(timeout=0.1)
            except queue.Empty:
                continue
            if line is None:
                return self._death(rank)
            self._note(decode(RankMessage, {**json.loads(line[len(MARK) :]), "rank": rank}))
            progressed_at = time.monotonic()
        return None

    def _note(self, message: RankMessage) -> None:
        self.messages.append(message)
        if message.phase:
            self.phases[message.rank] = RankPhase(message.rank, message.phase, message.bytes)
            if message.rank == self.request.first_rank:
                self.call.progress(self.phases[message.rank])

    def _first_to_fail(self, first_to_end: int) -> int:
        """Peers that lose their connection to a failed rank can end before it does."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.processes[first_to_end].wait(2)
        killed = [rank for rank, process in self.processes.items() if (process.poll() or 0) < 0]
        if killed:
            return killed[0]
        raised_at = dict(self.raised_at)
        if first_to_end in raised_at:
            return min(raised_at, key=lambda rank: raised_at[rank])
        return first_to_end

    def _death(self, first_to_end: int) -> RankDeath:
        rank = self._first_to_fail(first_to_end)
        status = self.processes[rank].poll()
        self.readers[rank].wait(2)
        output = list(self.output[rank])
        reason = failures.error_in(output)
        if not reason and (status or 0) >= 0:
            reason = failures.last_line(output)
        return RankDeath(self.phases[rank], status, reason)

    def nccl_logs(self) -> dict[int, str]:
        return {rank: self.host.read(f"nccl.{rank}") for rank in self.processes}

    def _wait(self) -> None:
        deadline = time.monotonic() + 2
        for process in self.processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0.01, deadline - time.monotonic()))

    def end(self, gently: bool) -> None:
        """A rank that is done exits when its input closes."""
        for process in self.processes.values():
            if process.stdin:
                process.stdin.close()
        if gently:
            self._wait()
        for number in (signal.SIGTERM, signal.SIGKILL):
            for rank, process in self.processes.items():
                if process.poll() is None:
                    self.host.send_signal(rank, process, number)
            self._wait()

    def living_pids(self) -> tuple[int, ...]:
        return tuple(process.pid for process in self.processes.values() if process.poll() is None)


def _is_stuck(before: GpuReading, now: GpuReading) -> bool:
    holds_memory = (now.used_mib or 0) > (before.used_mib or 0) + 256
    spins = (now.util or 0) > 95 and now.processes == ()
    return holds_memory or spins


def _stuck_gpus(gpus: Gpus, before: list[GpuReading], uuids: tuple[str, ...]) -> tuple[int, ...]:
    """GPUs whose memory or utilisation has not fallen back, which after a hang can need a reset."""
    deadline = time.monotonic() + 8
    while True:
        readings = zip(before, gpus.readings())
        stuck = tuple(now.index for then, now in readings if now.uuid in uuids and _is_stuck(then, now))
        if not stuck or time.monotonic() > deadline:
            return stuck
        time.sleep(0.5)


def _keep_log(records: Records, ranks: Ranks, nccl_logs: dict[int, str]) -> str | None:
    parts = {}
    for rank, nccl_log in nccl_logs.items():
        parts[f"Output of rank {rank}"] = "\n".join(list(ranks.output[rank]))
        parts[f"NCCL's log of rank {rank}"] = nccl_log
    return failures.keep_log(records, parts)


def run(
    call: Call[RanksStarted | RankPhase], records: Records, gpus: Gpus, script: str, request: RunRanks
) -> RanksOutcome:
    before = gpus.readings()
    indexes = [gpu.index for gpu in before if gpu.uuid in request.gpu_uuids]
    site, env = environment(records, request.env, replace(request.launcher, gpus=indexes) if request.launcher else None)
    with rank_host_in(site) as host:
        ranks = Ranks(call, request, host)
        if request.job.backend == "nccl":
            env.update(
                NCCL_DEBUG="INFO",
                NCCL_DEBUG_SUBSYS="INIT,ENV,GRAPH,P2P,SHM,NET",
                CUDA_VISIBLE_DEVICES=",".join(request.gpu_uuids),
            )
        is_done = False
        try:
            ranks.start(script, env)
            failure = ranks.supervise()
            is_done = failure is None
        finally:
            ranks.end(gently=is_done)
        nccl_logs = ranks.nccl_logs()
    log = "\n".join(nccl_logs.values())
    has_wrong_sum = any(message.correct is False for message in ranks.messages)
    has_failed = has_wrong_sum or isinstance(failure, (RankDeath, RankHang))
    return RanksOutcome(
        messages=tuple(ranks.messages),
        failure=failure,
        transports=transports(log),
        surviving_pids=ranks.living_pids(),
        stuck_gpus=() if call.cancelled.is_set() else _stuck_gpus(gpus, before, request.gpu_uuids),
        nccl_warning=failures.first_warning(log) if has_failed else "",
        log=_keep_log(records, ranks, nccl_logs) if has_failed else None,
    )
