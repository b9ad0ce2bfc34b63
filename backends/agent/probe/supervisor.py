"""Starts the probe's ranks and ends them all on a hang, a death, a cancel or a lost link."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import time
from typing import IO

from servedeck.backends.agent.background import in_background, run_command
from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.common import Json
from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.installs import facts
from servedeck.backends.agent.launchers.resolving import Resolver
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol import masking

MARK = "@probe "
_CONNECTION = re.compile(r"Channel \S+ : (\d+)\[\w+\] -> (\d+)\[\w+\](?: \[\w+\])? via (P2P/[\w ]*\w|SHM|NET/\w+)")
_HAS_TORCH = "import importlib.util as u, sys; sys.exit(u.find_spec('torch') is None)"


def _environment(records: Records, request: Json) -> dict[str, str]:
    inherited = {name: value for name, value in request["env"].items() if value != masking.MASK}
    return Resolver(records, {"argv": [], "env": inherited}).env


def find_torch(records: Records, request: Json) -> Json:
    """The first interpreter that has torch, and why each one before it will not do."""
    env = _environment(records, request)
    rejected: list[str] = []
    for name in request["candidates"] + ([sys.executable, "python3"] if request["search"] else []):
        python = facts.find_program(name, env, os.getcwd())
        if python and run_command([python, "-c", _HAS_TORCH], 30, env)[0] == 0:
            return {"python": python, "rejected": rejected}
        rejected.append(f"{python} has no torch" if python else f"{name} does not exist")
    return {"python": None, "rejected": list(dict.fromkeys(rejected))}


def has_nccl(records: Records, request: Json) -> bool:
    script = "import sys, torch.distributed as d; sys.exit(not d.is_nccl_available())"
    return run_command([request["python"], "-c", script], 120, _environment(records, request))[0] == 0


def transports(log: str) -> list[list[object]]:
    """[from rank, to rank, transport] for each connection in NCCL's debug log."""
    return [[int(a), int(b), via] for a, b, via in sorted(set(_CONNECTION.findall(log)))]


class Ranks:
    def __init__(self, call: Call[Json], request: Json) -> None:
        self.call = call
        self.request = request
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.lines: queue.Queue[tuple[int, str | None]] = queue.Queue()
        self.phases: dict[int, Json] = {}
        self.output: dict[int, list[str]] = {}
        self.messages: list[Json] = []

    def start(self, script: str, env: dict[str, str], folder: str) -> None:
        job = {**self.request["job"], "rendezvous": self.request["job"]["rendezvous"] or f"file://{folder}/store"}
        for local_rank in range(self.request["ranks"]):
            rank = self.request["first_rank"] + local_rank
            process = self.processes[rank] = subprocess.Popen(
                [self.request["python"], "-c", script, json.dumps({**job, "rank": rank, "local_rank": local_rank})],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=env,
                cwd=folder,
                start_new_session=True,
            )
            self.phases[rank], self.output[rank] = {"phase": "import"}, []
            in_background(self._read, rank, process.stdout)
        self.call.progress({"pids": [process.pid for process in self.processes.values()]})

    def _read(self, rank: int, output: IO[bytes]) -> None:
        with output:
            for line in iter(lambda: output.readline(65536), b""):
                self.lines.put((rank, line.decode(errors="replace").rstrip()))
        self.lines.put((rank, None))

    def supervise(self) -> Json | None:
        """None once every rank is done; otherwise what went wrong."""
        progressed = time.monotonic()
        while any(phase["phase"] != "done" for phase in self.phases.values()):
            starting = any(phase["phase"] in ("import", "init") for phase in self.phases.values())
            allowed = self.request["start_s"] if starting else self.request["size_s"]
            if self.call.cancelled.is_set():
                return {"kind": "cancelled"}
            if time.monotonic() - progressed > allowed:
                stopped = [r for r, p in self.processes.items() if getattr(procs.process(p.pid), "state", "") == "T"]
                return {"kind": "hang", "seconds": allowed, "phases": self.phases, "stopped": stopped}
            with contextlib.suppress(queue.Empty):
                rank, line = self.lines.get(timeout=0.1)
                if line is None:
                    return self._death(rank)
                if line.startswith(MARK):
                    self._note(rank, json.loads(line[len(MARK) :]))
                    progressed = time.monotonic()
                elif line:
                    self.output[rank] = [*self.output[rank][-20:], line]
        return None

    def _note(self, rank: int, message: Json) -> None:
        self.messages.append({**message, "rank": rank})
        if "phase" in message:
            self.phases[rank] = message
            if rank == self.request["first_rank"]:
                self.call.progress(message)

    def _death(self, rank: int) -> Json:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.processes[rank].wait(2)
        # A rank that was killed comes before the peers that lost their connection to it.
        rank = next((r for r, process in self.processes.items() if (process.poll() or 0) < 0), rank)
        errors = [line for line in self.output[rank] if re.match(r"(\[rank\d+\]: )?[\w.]+(Error|Exception)\b", line)]
        reason = masking.mask_text((errors or self.output[rank] or [""])[-1][:400])
        return {
            "kind": "died",
            "rank": rank,
            "status": self.processes[rank].poll(),
            "reason": reason,
            **self.phases[rank],
        }

    def end(self, gently: bool) -> None:
        for number in ([0] if gently else []) + [signal.SIGTERM, signal.SIGKILL]:
            for process in self.processes.values():
                if process.stdin:
                    process.stdin.close()
                if number and process.poll() is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, number)
            deadline = time.monotonic() + 2
            for process in self.processes.values():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(0.01, deadline - time.monotonic()))


def _stuck_gpus(gpus: Gpus, before: list[Json], uuids: list[str]) -> list[int]:
    """GPUs whose memory or utilisation has not fallen back, which after a hang can need a reset."""
    deadline = time.monotonic() + 8
    while True:
        stuck = [
            now["index"]
            for then, now in zip(before, gpus.readings())
            if now.get("uuid") in uuids
            and (
                (now.get("used_mib") or 0) > (then.get("used_mib") or 0) + 256
                or ((now.get("util") or 0) > 95 and not now.get("processes"))
            )
        ]
        if not stuck or time.monotonic() > deadline:
            return stuck
        time.sleep(0.5)


def run(call: Call[Json], records: Records, gpus: Gpus, script: str, request: Json) -> Json:
    before, ranks, env = gpus.readings(), Ranks(call, request), _environment(records, request)
    with tempfile.TemporaryDirectory(prefix="servedeck-probe-") as folder:
        if request["job"]["backend"] == "nccl":
            env.update(
                NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,ENV,GRAPH,P2P,SHM,NET", NCCL_DEBUG_FILE=f"{folder}/nccl.%p"
            )
            env.update(CUDA_VISIBLE_DEVICES=",".join(request["uuids"]))
        failure: Json | None = {"kind": "cancelled"}
        try:
            ranks.start(script, env, folder)
            failure = ranks.supervise()
        finally:
            ranks.end(gently=failure is None)
        log = "".join(procs.read(path) for path in glob.glob(f"{folder}/nccl.*"))
    return {
        "messages": ranks.messages,
        "failure": failure,
        "transports": transports(log),
        "left": [process.pid for process in ranks.processes.values() if process.poll() is None],
        "stuck_gpus": [] if call.cancelled.is_set() else _stuck_gpus(gpus, before, request["uuids"]),
    }
