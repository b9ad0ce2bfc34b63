"""The life of one service of Type=simple."""

import asyncio
import contextlib
import os
import signal
import socket
import time
import uuid
from pathlib import Path

import journal
import processes
import syntax

CLEAN_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)
CODES = {0: "(null)", os.CLD_EXITED: "exited", os.CLD_KILLED: "killed", os.CLD_DUMPED: "dumped"}
FAILURES = {os.CLD_EXITED: "exit-code", os.CLD_KILLED: "signal", os.CLD_DUMPED: "core-dump"}


class Service:
    def __init__(self, name, scope, unit, environment):
        self.name, self.scope, self.unit, self.environment = name, scope, unit, environment
        self.life, self.copiers, self.is_stopping = None, [], asyncio.Event()
        self.forget()

    def forget(self):
        """systemd unloads a unit that is inactive, and its history with it."""
        self.state, self.result, self.invocation = ("inactive", "dead"), "success", ""
        self.main_pid = self.last_pid = self.code = self.status = self.restarts = 0
        self.starts, self.started_at, self.ended_at = [], None, None

    @property
    def is_alive(self):
        return self.state[0] not in ("inactive", "failed")

    def say(self, text):
        """The manager's own lines belong to the unit, but not to _SYSTEMD_INVOCATION_ID."""
        journal.write(text.encode(), scope=self.scope, unit=self.name, SYSLOG_IDENTIFIER="systemd")

    async def start(self):
        """Returns whether it started. Between two tries it waits for the next one."""
        if self.state[0] == "active":
            return True
        while self.state[0] in ("activating", "deactivating"):
            await asyncio.sleep(0.01)
        self.restarts = 0
        if not self.is_alive:
            self.is_stopping.clear()
            output = self.launch()
            self.life = asyncio.create_task(self.supervise(output))
            return bool(output)
        return True

    async def stop(self):
        if self.is_alive:
            self.say(f"Stopping {self.name}...")
            self.is_stopping.set()
            await self.life
            self.say(f"Stopped {self.name}.")

    def kill(self):
        if self.state[0] in ("active", "deactivating"):
            processes.send(processes.members(self.last_pid, self.invocation), signal.SIGKILL)

    def variables(self):
        variables = {**self.environment, "INVOCATION_ID": self.invocation, **self.unit.environment}
        for path in self.unit.environment_files:
            with contextlib.suppress(OSError if path.startswith("-") else ()):
                variables |= syntax.environment_file(Path(path.removeprefix("-")).read_text())
        return variables

    def launch(self):
        """Returns the socket that its output comes from, or None."""
        now = time.monotonic()
        if self.starts and now - self.starts[0] > self.unit.limit_seconds:
            self.starts = []
        self.starts.append(now)
        if 0 < self.unit.limit_burst < len(self.starts):
            self.say(f"{self.name}: Start request repeated too quickly.")
            self.result = "start-limit-hit" if self.result == "success" else self.result
            self.settle()
            return None
        self.invocation, self.result, self.code, self.status = uuid.uuid4().hex, "success", 0, 0
        try:
            variables = self.variables()
        except OSError as error:
            self.say(f"{self.name}: Failed to load environment files: {error.strerror}")
            self.result = "resources"
            self.settle(may_restart=True)
            return None
        ours, theirs = socket.socketpair()
        directory = self.unit.directory or ("~" if self.scope == "user" else "/")
        with theirs:
            self.main_pid = self.last_pid = processes.spawn(self.unit.commands[0], directory, variables, theirs)
        self.state, self.started_at, self.ended_at = ("active", "running"), time.time(), None
        self.say(f"Started {self.name}.")
        return ours

    def settle(self, may_restart=False):
        has_failed = self.result != "success"
        if has_failed:
            self.say(f"{self.name}: Failed with result '{self.result}'.")
        if may_restart and (self.unit.restart == "always" or (self.unit.restart == "on-failure" and has_failed)):
            self.state = "activating", "auto-restart"
        elif has_failed and not self.unit.is_collected:
            self.state = "failed", "failed"
        else:
            self.forget()

    async def supervise(self, output):
        while True:
            if output:
                await self.run(output)
                self.settle(may_restart=not self.is_stopping.is_set())
            if self.state[1] != "auto-restart":
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.is_stopping.wait(), self.unit.restart_seconds)
                return self.forget()
            self.restarts += 1
            self.say(f"{self.name}: Scheduled restart job, restart counter is at {self.restarts}.")
            output = self.launch()

    async def run(self, output):
        """Returns when the main process has ended or was stopped, and no other is left."""
        fields = {"scope": self.scope, "unit": self.name, "_PID": str(self.main_pid)}
        self.copiers.append(asyncio.create_task(journal.copy(output, _SYSTEMD_INVOCATION_ID=self.invocation, **fields)))
        ended, stopping = asyncio.create_task(self.reap()), asyncio.create_task(self.is_stopping.wait())
        await asyncio.wait([ended, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        self.state, deadline = ("deactivating", "stop-sigterm"), time.monotonic() + self.unit.stop_seconds
        left = processes.members(self.last_pid, self.invocation)
        for number in (signal.SIGTERM, signal.SIGCONT):
            processes.send(left, number)
        while left := processes.members(self.last_pid, self.invocation):
            if time.monotonic() > deadline:
                self.result = "timeout" if self.result == "success" else self.result
                processes.send(left, signal.SIGKILL)
            await asyncio.sleep(0.02)
        await ended

    async def reap(self):
        ended = await processes.exit_of(self.main_pid)
        self.main_pid, self.code, self.status, self.ended_at = 0, ended.si_code, ended.si_status, time.time()
        is_clean = self.status in ((0,) if self.code == os.CLD_EXITED else CLEAN_SIGNALS)
        oom_mark = Path("oom", self.name)
        if oom_mark.exists() and not self.is_stopping.is_set():
            oom_mark.unlink()
            self.say(f"{self.name}: A process of this unit has been killed by the OOM killer.")
            self.result = "oom-kill"
        if not is_clean and not any("-" in command.prefixes for command in self.unit.commands):
            self.say(f"{self.name}: Main process exited, code={CODES[self.code]}, status={self.shown_status()}")
            self.result = FAILURES[self.code] if self.result == "success" else self.result

    def shown_status(self):
        if self.code == os.CLD_EXITED:
            return str(self.status)
        return f"{self.status}/{signal.Signals(self.status).name.removeprefix('SIG') if self.status else 0}"
