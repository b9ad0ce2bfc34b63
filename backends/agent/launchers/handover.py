"""Starts a keeper for a confirmed change, and relays the keeper's progress."""

from __future__ import annotations

import subprocess
import sys
from dataclasses import dataclass

from servedeck.backends.agent import boot
from servedeck.backends.agent.calls import Call
from servedeck.backends.protocol import wire
from servedeck.backends.protocol.errors import AgentError, ErrorKind
from servedeck.backends.protocol.messages import AgentSettings
from servedeck.backends.protocol.operations.launching import ChangeResult, ChangeServers, Step


@dataclass(frozen=True)
class Job:
    """All that a keeper is told."""

    settings: AgentSettings
    change: ChangeServers


@dataclass(frozen=True)
class KeeperMessage:
    """One line from a keeper: a step, the final result, or the reason why nothing was done."""

    step: Step | None = None
    result: ChangeResult | None = None
    refusal: str | None = None
    refusal_kind: ErrorKind = "failed"


def start_keeper(bundle: boot.Bundle, module: str, job: object) -> subprocess.Popen[bytes]:
    """Once this returns, the keeper no longer needs the agent."""
    keeper = subprocess.Popen(
        [sys.executable, *boot.PYTHON_ARGUMENTS],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/",
        start_new_session=True,
    )
    assert keeper.stdin
    keeper.stdin.write(bundle.pack(module) + wire.to_line(job))
    keeper.stdin.flush()
    return keeper


def follow(keeper: subprocess.Popen[bytes], call: Call[Step]) -> ChangeResult:
    """Cancelling the call ends the keeper's pause, and nothing else."""
    assert keeper.stdin and keeper.stdout
    keeper.wait()  # its first process, which only forks
    last_line = ""
    with keeper.stdin, keeper.stdout:
        for line in keeper.stdout:
            message = wire.from_line(KeeperMessage, line)
            if message is None:
                last_line = line.decode(errors="replace").strip()
            elif message.refusal:
                raise AgentError(message.refusal, message.refusal_kind)
            elif message.result:
                return message.result
            elif message.step:
                call.progress(message.step)
                if message.step.paused:
                    call.cancelled.wait()
                    keeper.stdin.close()
    raise AgentError(f"The keeper ended unexpectedly. {last_line}".strip())
