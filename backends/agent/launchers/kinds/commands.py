"""A server under any supervisor, through its profile's `command`, `stop_command` and `log_command`."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time

from servedeck.backends.agent.background import run_command
from servedeck.backends.agent.launchers.kinds.base import Launch, Launcher, Started, Stopping
from servedeck.backends.agent.launchers.kinds.process import WRAPPER_APPEAR_S, Child, detach
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.launchers import OwnerStatus

SUPERVISOR_APPEAR_S = 60
STOP_COMMAND_S = 300


def _end(log_reader: subprocess.Popen[bytes] | None) -> None:
    if log_reader and log_reader.poll() is None:
        time.sleep(1)  # the last lines are still on their way
        with contextlib.suppress(ProcessLookupError):
            os.killpg(log_reader.pid, signal.SIGTERM)


class _StartCommand(Child):
    def __init__(
        self, child: subprocess.Popen[bytes], log_reader: subprocess.Popen[bytes] | None, is_supervised: bool
    ) -> None:
        super().__init__(child)
        self.log_reader = log_reader
        self.is_supervised = is_supervised
        self.appear_s = SUPERVISOR_APPEAR_S if is_supervised else WRAPPER_APPEAR_S

    def helper_pids(self) -> list[int]:
        return [self.log_reader.pid] if self.log_reader else []

    def finish(self) -> OwnerStatus:
        _end(self.log_reader)
        return super().finish()


class CommandLauncher(Launcher):
    def __init__(self, stop_command: list[str], log_command: list[str]) -> None:
        self.stop_command = stop_command
        self.log_command = log_command

    def start(self, launch: Launch, log: int) -> Started:
        log_reader = detach(self.log_command, launch, log) if self.log_command else None
        try:
            return _StartCommand(detach(launch.command.argv, launch, log), log_reader, bool(self.stop_command))
        except (OSError, ValueError):
            _end(log_reader)
            raise

    def stop(self, stopping: Stopping) -> None:
        stopping.step(f"running stop_command ({self.stop_command[0]}) for up to {STOP_COMMAND_S} s")
        status, output = run_command(self.stop_command, STOP_COMMAND_S)
        if status != 0 and not stopping.wait_until_gone(0):
            raise AgentError(f"stop_command failed, and nothing was signalled: {output.strip()[-300:]}")
        if not stopping.wait_until_gone(1):
            stopping.step(f"stop_command has returned; the processes have {STOP_COMMAND_S} s to end")
            stopping.wait_until_gone(STOP_COMMAND_S)
