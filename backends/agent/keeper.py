"""The detached keeper: carries a confirmed change through, then records the run until it ends.

The server never depends on it. It holds the lock until the new server has been started.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time

from . import activity, api, discovery, facts, locks, logs, masking, ownership, procs
from .common import PAUSED, AgentError, Json, in_background
from .gpus import Gpus
from .records import Records
from .stopping import Stop

APPEAR_S = 60
"""How long a supervisor may take to start the server after its own command has returned."""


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

    def update(self, **fields: object) -> None:
        if any(self.status.get(key) != value for key, value in fields.items()):
            self.status.update(fields)
            self.records.try_write(self.run, "status", self.status)

    def step(self, text: str) -> None:
        text = masking.mask_text(text, self.job["secrets"])
        self.update(steps=[*self.status.get("steps", []), text])
        tell({"step": text})

    def stop_old_servers(self) -> None:
        me = procs.process(os.getpid())
        assert me
        for target in self.job["stop"]:
            mark = {"user": self.job["user"], "time": time.time(), "keeper": [me.pid, me.start], **target["mark"]}
            self.records.try_write(target["run"], "stop", mark)
            try:
                Stop(target, self.gpus, self.step).run()
            except (AgentError, OSError) as error:
                reason = masking.mask_text(
                    str(error), [*self.job["secrets"], *self.records.secrets(target["run"]).values()]
                )
                self.records.try_write(target["run"], "stop", {**mark, "failed": True, "error": reason})
                activity.log(self.records, self.job["user"], f"FAILED to stop the server on port {target['port']}")
                raise AgentError(f"The stop failed. {reason}") from None
            self.records.try_write(target["run"], "stop", {**mark, "done": True})

    def require_port(self) -> None:
        """An engine finds out only after loading the whole model, and some then share the port or hang."""
        holder = procs.port_holder(self.status["port"])
        if self.launch["needs_port"] and holder is not None:
            self.update(cause="port_in_use")
            raise AgentError(f"Port {self.status['port']} is held by process {holder or 'of another user'}.")

    def start_server(self) -> subprocess.Popen[bytes]:
        assert self.run
        self.require_port()
        log = self.records.open_file(self.records.log_path(self.run), os.O_WRONLY | os.O_APPEND)
        env = {**self.launch["env"], ownership.RUN_VARIABLE: self.status["token"]}

        def detach(argv: list[str]) -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                cwd=self.launch["cwd"],
                start_new_session=True,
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
        found = False
        self._enter("init")
        while self._is_running(child, found):
            members = ownership.members(self.status, procs.table())
            workers = ownership.workers(self.status.get("workers", {}), members, engine["worker"])
            self.update(members=ownership.identities(members), workers=workers, **self.answer)
            if not found:
                found = self._identify(finder, members, engine)
            if not self.status.get("ready_at"):
                self._note_phases("".join(piece.get("text", "") for piece in follower.read()), engine)
            elif self.status["phases"][-1]["name"] != "serving":
                self._enter("serving")
            self._cap_log()
            self._pause(5 if self.status.get("ready_at") else 0.2)
        own_exit = None if self.launch["supervised"] and child.returncode == 0 else child.poll()
        self._note_phases("".join(piece.get("text", "") for piece in follower.read(finished=True)), engine)
        self.update(ended=time.time(), exit=own_exit)

    def _pause(self, seconds: float) -> None:
        if self.exited.is_set():
            time.sleep(min(seconds, 0.5))
        else:
            self.exited.wait(seconds)

    def _await_exit(self, child: subprocess.Popen[bytes]) -> None:
        child.wait()
        self.exited.set()

    def _is_running(self, child: subprocess.Popen[bytes], found: bool) -> bool:
        if child.poll() is None or (found and procs.is_running(self.status["pid"], self.status["start"])):
            return True
        # A wrapper that put the server in the background, or a supervisor that is still starting it.
        patience = APPEAR_S if self.launch["supervised"] else 2
        return not found and child.returncode == 0 and time.time() - self.status["launched"] < patience

    def _identify(self, finder: discovery.Finder, members: dict[int, procs.Process], engine: Json) -> bool:
        """Find the engine's own process, behind a wrapper or under a supervisor."""
        for pid in finder.scan():
            process, port = procs.process(pid), discovery.port_of(pid, engine)
            ours = pid in members or (self.launch["supervised"] and port == self.status["port"])
            if process and ours:
                env = procs.environ(pid)
                argv = masking.split_argv(procs.argv(pid))[0]
                secrets = {**discovery.secrets_of(pid, engine), **self.records.secrets(self.run)}
                self.records.try_write(self.run, "secrets", {"values": secrets})
                self.records.try_write(self.run, "process", {"argv": argv, "env": env and discovery.relevant_env(env)})
                self.update(pid=pid, start=process.start, port=port)
                in_background(self._write_facts, pid, engine)
                return True
        return False

    def _write_facts(self, pid: int, engine: Json) -> None:
        self.gpus.wait_for_readings(5)
        self.records.try_write(self.run, "facts", facts.of_process(pid, engine, self.gpus.readings(), self.gpus.driver))

    def _note_phases(self, text: str, engine: Json) -> None:
        if self.status.get("ready_at"):
            return
        marks = [(text.find(n), phase) for phase, needles in engine["landmarks"].items() for n in needles if n in text]
        for _, phase in sorted(marks):
            if phase != "serving":
                self._enter(phase)
        marker = self.launch["ready"].get("marker")
        if marker and any(needle in text for needle in marker):
            self.answer = {"ready_at": time.time()}

    def _enter(self, phase: str) -> None:
        phases = self.status.get("phases", [])
        if not phases or phases[-1]["name"] != phase:
            used = {gpu["uuid"]: gpu.get("used_mib") for gpu in self.gpus.readings() if gpu.get("uuid")}
            self.update(phases=[*phases, {"name": phase, "time": time.time(), "used_mib": used}])

    def verify_readiness(self) -> None:
        """Ready means that a socket of this very server answered one real request."""
        pause, engine = 0.25, self.job["engines"][self.launch["engine"]]
        while self.launch["ready"].get("requests") and not self.status.get("ready_at"):
            members = None if self.launch["supervised"] else [pid for pid, _ in self.status["members"]]
            access = discovery.access(self.status["pid"], engine, self.records.secrets(self.run))
            endpoint = api.own_endpoint(self.status["pid"], members, self.status["port"], access)
            if endpoint:
                try:
                    api.verify(endpoint, self.launch["ready"])
                    self.answer = {"ready_at": time.time(), "unanswered": None}
                    return
                except AgentError as error:
                    self.answer = {"unanswered": str(error)}
                    pause = min(pause * 1.3, 15)  # each attempt costs the server a log line
            time.sleep(pause)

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
        except (AgentError, OSError) as error:
            message = masking.mask_text(str(error), self.job["secrets"])
            self.update(error=message, ended=time.time())
            locks.release(self.job["locks"])
            tell({"error": message})
            return
        locks.release(self.job["locks"])
        tell({"done": True})
        if child:
            in_background(self._await_exit, child)
            in_background(self.verify_readiness)
            self.record_until_end(child)


def main(sources: dict[str, str], job: Json) -> None:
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
