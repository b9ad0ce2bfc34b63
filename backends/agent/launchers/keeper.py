"""The detached keeper: carries a confirmed change through, then records the run until it ends.

The server never depends on it. It holds the lock until the new server has been started.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import threading
import time

from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.common import PAUSED, Json
from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.installs import facts
from servedeck.backends.agent.launchers import snapshots
from servedeck.backends.agent.launchers.stopping import Stop
from servedeck.backends.agent.logs import files as logs
from servedeck.backends.agent.logs.growth import Growth
from servedeck.backends.agent.processes import discovery, ownership, procs
from servedeck.backends.agent.server_api import client as api
from servedeck.backends.agent.server_api.readiness import Reach, Readiness
from servedeck.backends.agent.store import activity, locks, run_secrets
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol import masking, variables
from servedeck.backends.protocol.errors import AgentError

APPEAR_S, WRAPPER_APPEAR_S = 60, 2
"""How long a supervisor, or a wrapper, may take to start the server after its own command has returned."""


def tell(message: Json) -> None:
    with contextlib.suppress(OSError):  # the agent that asked may be gone, which changes nothing
        os.write(1, json.dumps(message).encode() + b"\n")


class Keeper:
    def __init__(self, job: Json) -> None:
        self.job = job
        self.launch: Json = job["launch"] or {}
        self.run: int | None = self.launch.get("run")
        self.records = Records(job["state_dir"])
        self.gpus = Gpus()
        self.status: Json = dict(self.launch.get("status", {}))
        self.helpers: list[subprocess.Popen[bytes]] = []
        self.answer: Json = {}
        self.exited = threading.Event()
        self.exited_at = 0.0
        self.identified = False
        self.secrets = run_secrets.load(self.records, self.run or 0)
        self._unwritten: dict[tuple[int, str], Json] = {}
        self._writing = threading.Lock()

    def write(self, run: int | None, part: str, document: Json) -> None:
        """What a full disk refuses is written once it has room again."""
        if run is not None:
            with self._writing:
                self._unwritten[run, part] = document
            self.catch_up()

    def catch_up(self) -> bool:
        with self._writing:
            for (run, part), document in list(self._unwritten.items()):
                if self.records.try_write(run, part, document):
                    del self._unwritten[run, part]
            return not self._unwritten

    def update(self, **fields: object) -> None:
        if any(self.status.get(key) != value for key, value in fields.items()):
            self.status.update(fields)
            self.write(self.run, "status", dict(self.status))

    def masked(self, text: str) -> str:
        runs = filter(None, [self.run, *(target["run"] for target in self.job["stop"])])
        return masking.mask_text(text, [mask for run in runs for mask in run_secrets.load(self.records, run).masks])

    def step(self, text: str) -> None:
        text = self.masked(text)
        self.update(steps=[*self.status.get("steps", []), text])
        tell({"step": text})

    def stop_old_servers(self) -> None:
        me = procs.process(os.getpid())
        assert me
        for target in self.job["stop"]:
            mark = {"user": self.job["user"], "time": time.time(), "keeper": [me.pid, me.start], **target["mark"]}
            self.write(target["run"], "stop", mark)
            try:
                Stop(target, self.gpus, self.step).run()
            except (AgentError, OSError) as error:
                reason = self.masked(str(error))
                self.write(target["run"], "stop", {**mark, "failed": True, "error": reason})
                activity.log(self.records, self.job["user"], f"FAILED to stop the server on port {target['port']}")
                raise AgentError(f"The stop failed. {reason}") from None
            self.write(target["run"], "stop", {**mark, "done": True})

    def require_port(self) -> None:
        """An engine finds out only after loading the whole model, and some then share the port or hang."""
        holder = procs.port_holder(self.status["port"])
        if self.launch["needs_port"] and holder is not None:
            self.update(cause="port_in_use")
            raise AgentError(f"Port {self.status['port']} is held by process {holder or 'of another user'}.")

    def start_server(self) -> subprocess.Popen[bytes]:
        assert self.run
        self.require_port()
        log = self.records.open_log(self.run, os.O_WRONLY | os.O_APPEND)
        env = {**self.launch["env"], ownership.RUN_VARIABLE: self.status["token"]}
        snapshot = self.launch["snapshot"]

        def detach(argv: list[str]) -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                cwd=self.launch["cwd"],
                start_new_session=True,
                preexec_fn=functools.partial(snapshots.apply_to_this_process, snapshot) if snapshot else None,
            )

        if self.launch["log_command"]:
            self.helpers.append(detach(self.launch["log_command"]))
        server = detach(self.launch["argv"])
        os.close(log)
        started = procs.process(server.pid)
        assert started
        identity = {"pid": server.pid, "start": started.start, "session": server.pid}
        self.update(**identity, members=[[server.pid, started.start]], launched=time.time())
        self.step(f"started run {self.run}, process {server.pid}")
        return server

    def record_until_end(self, child: subprocess.Popen[bytes]) -> None:
        assert self.run
        engine = self.job["engines"][self.launch["engine"]]
        finder = discovery.Finder({self.launch["engine"]: engine})
        follower = logs.Follower(self.records.log_path(self.run), engine, {"end": 0})
        readiness = Readiness(self.launch["ready"], engine)
        in_background(self._await_exit, child)
        in_background(self._await_readiness, readiness, engine)
        in_background(self._guard_the_disk)
        self._enter("init")
        outlived_command = False
        while self._is_running(child):
            outlived_command = outlived_command or (self.exited.is_set() and time.time() - self.exited_at > 1)
            members = ownership.members(self.status, procs.table())
            workers = ownership.workers(self.status.get("workers", {}), members, engine["worker"])
            self.update(members=ownership.identities(members), workers=workers, **self.answer)
            if not self.identified:
                self._identify(finder, members, engine)
            if not self.status.get("ready_at"):
                text = "".join(piece.get("text", "") for piece in follower.read())
                readiness.read(text)
                self._note_phases(text, engine)
            elif self.status["phases"][-1]["name"] != "serving":
                self._enter("serving")
            self._cap_log()
            self._pause(5 if self.catch_up() and self.status.get("ready_at") else 0.2)
        # The status of a command that only started the server says nothing of how the server ended.
        only_started_it = child.returncode == 0 and (self.launch["supervised"] or outlived_command)
        self._note_phases("".join(piece.get("text", "") for piece in follower.read(finished=True)), engine)
        self.update(**self.answer, ended=time.time(), exit=None if only_started_it else child.poll())

    def _pause(self, seconds: float) -> None:
        if self.exited.is_set():
            time.sleep(min(seconds, 0.5))
        else:
            self.exited.wait(seconds)

    def _await_exit(self, child: subprocess.Popen[bytes]) -> None:
        child.wait()
        self.exited_at = time.time()
        self.exited.set()

    def _is_running(self, child: subprocess.Popen[bytes]) -> bool:
        if not self.exited.is_set():
            return True
        if self.identified:
            return procs.is_running(self.status["pid"], self.status["start"])
        if child.returncode != 0:
            return False
        # A wrapper that put the server in the background, or a supervisor that is still starting it.
        patience = APPEAR_S if self.launch["supervised"] else WRAPPER_APPEAR_S
        helpers = {helper.pid for helper in self.helpers}
        table = procs.table()
        left = set(ownership.members(self.status, table)) - procs.descendants(helpers, table)
        return any(table[pid].alive for pid in left) or time.time() - self.exited_at < patience

    def _identify(self, finder: discovery.Finder, members: dict[int, procs.Process], engine: Json) -> None:
        """Find the engine's own process, behind a wrapper or under a supervisor."""
        for pid in finder.scan(members):
            process, port = procs.process(pid), discovery.port_of(pid, engine)
            if process is None:
                continue
            # An older process with the same port number is another container's.
            started_for_us = port == self.status["port"] and process.start >= self.status["start"]
            if pid in members or (self.launch["supervised"] and started_for_us):
                self._record_process(pid, engine)
                self.update(pid=pid, start=process.start, port=port)
                self.identified = True
                in_background(self._write_facts, pid, engine)
                return

    def _record_process(self, pid: int, engine: Json) -> None:
        """A wrapper may have added flags, variables and keys."""
        assert self.run
        record, argv, env = self.records.launch(self.run) or {}, procs.argv(pid), procs.environ(pid)
        shown = variables.shown(env or {}, run_secrets.written_variables(record))
        shown.update({name: masking.MASK for name in shown if (record.get("env") or {}).get(name) == masking.MASK})
        own = run_secrets.collect(discovery.keys_of(pid, engine), argv, env or {}, shown)
        stored = run_secrets.load(self.records, self.run)
        self.secrets = stored.over(own._replace(kept={}, digests={}))
        parts = self.secrets.parts()
        parts["variables"]["process_digests"] = own.digests
        for part, document in parts.items():
            self.write(self.run, part, document)
        with contextlib.suppress(OSError):
            os.close(self.records.open_log(self.run, os.O_WRONLY))  # which makes it private if it must be now
        masked = [masking.MASK if word in stored.values.values() else word for word in argv]
        self.write(self.run, "process", {"argv": masking.split_argv(masked)[0], "env": env and shown})

    def _write_facts(self, pid: int, engine: Json) -> None:
        self.gpus.wait_for_readings(5)
        self.write(self.run, "facts", facts.of_process(pid, engine, self.gpus.readings(), self.gpus.driver))

    def _note_phases(self, text: str, engine: Json) -> None:
        if self.status.get("ready_at"):
            return
        marks = [(text.find(n), phase) for phase, needles in engine["landmarks"].items() for n in needles if n in text]
        for _, phase in sorted(marks):
            if phase != "serving":
                self._enter(phase)

    def _enter(self, phase: str) -> None:
        phases = self.status.get("phases", [])
        if not phases or phases[-1]["name"] != phase:
            used = {gpu["uuid"]: gpu.get("used_mib") for gpu in self.gpus.readings() if gpu.get("uuid")}
            self.update(phases=[*phases, {"name": phase, "time": time.time(), "used_mib": used}])

    def _reach(self, engine: Json) -> Reach:
        pid, port = self.status["pid"], self.status["port"]
        members = [member for member, _ in self.status["members"]]
        endpoint = api.own_endpoint(pid, members, port, discovery.access(pid, engine, self.secrets.values))
        if endpoint:
            unproved = None
        elif self.identified:
            unproved = api.why_unproved(pid, members, port)
        else:
            unproved = "its process cannot be seen from here"
        return Reach(endpoint, unproved, bool(self.status.get("workers")))

    def _await_readiness(self, readiness: Readiness, engine: Json) -> None:
        pause = 0.25
        while not self.answer.get("ready_at"):
            # A ready line can come a moment before the port opens, so the port is looked at after a pause.
            was_logged = readiness.logged_ready
            time.sleep(pause)
            reach = self._reach(engine)
            self.answer = readiness.attempt(reach if was_logged else reach._replace(unproved=None)) or self.answer
            if reach.endpoint and self.answer.get("unanswered"):
                pause = min(pause * 1.3, 15)  # each attempt costs the server a log line

    def _guard_the_disk(self) -> None:
        assert self.run
        growth = Growth(self.records.log_path(self.run))
        while True:
            time.sleep(growth.make_room())

    def _cap_log(self) -> None:
        assert self.run
        limit = (self.records.read(self.run, "notes") or {}).get("cap_bytes")
        if limit:
            with contextlib.suppress(AgentError, OSError):
                logs.cap(self.records.log_path(self.run), limit)

    def carry_out(self) -> None:
        in_background(self.gpus.keep_sampling)
        try:
            if self.run and not any(t["port"] == self.status["port"] for t in self.job["stop"]):
                self.require_port()
            self.stop_old_servers()
            if self.job["pause"]:
                self.step(PAUSED)
                sys.stdin.buffer.read()  # until the agent closes it, or dies
            child = self.start_server() if self.run else None
        except (AgentError, OSError, ValueError) as error:
            message = self.masked(str(error))
            self.update(error=message, ended=time.time())
            locks.release(self.job["locks"])
            tell({"error": message})
            return
        locks.release(self.job["locks"])
        tell({"done": True})
        if child:
            self.record_until_end(child)


def main(sources: object, line: bytes) -> None:
    job = json.loads(line)
    if os.fork():  # leave the agent's process tree
        os._exit(0)
    keeper = Keeper(job)
    me = procs.process(os.getpid())
    assert me
    keeper.update(keeper=[me.pid, me.start])
    try:
        keeper.carry_out()
    finally:
        if keeper.helpers:
            time.sleep(1)  # the last lines are still on their way through log_command
        for helper in keeper.helpers:
            if helper.poll() is None:
                os.killpg(helper.pid, signal.SIGTERM)
