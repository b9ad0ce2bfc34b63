"""Types and limits that all of the agent shares."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from typing import Any, Callable, Dict

Json = Dict[str, Any]

MAX_MESSAGE_BYTES = 32 << 20
MAX_RESPONSE_BYTES = 8 << 20
SCOPE_VARIABLE = "SERVEDECK_SCOPE"
"""An agent sees only the servers that have its own value of this variable. It keeps simulated nodes apart."""
CHANGING = {
    *("change", "load", "probe"),
    *("annotate", "set_baseline", "prune", "save_result", "mark_imported", "forget_inherited"),
}
"""The requests that a read-only console may not make."""


PAUSED = "stopped; it starts again after the probe"
WITHHELD = "its log is withheld, since it may hold secrets that only its owner can mask"


class AgentError(Exception):
    """A failure to show to the operator. The kind is `failed`, `input` or `refused`."""

    def __init__(self, message: str, kind: str = "failed") -> None:
        super().__init__(message)
        self.kind = kind


class Call:
    """One request in progress."""

    def __init__(self, progress: Callable[[Json], None]) -> None:
        self.progress = progress
        self.cancelled = threading.Event()


def in_background(function: Callable[..., Any], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def run_command(
    argv: list[str], timeout: float, env: dict[str, str] | None = None, cwd: str | None = None
) -> tuple[int | None, str]:
    """A helper's exit status and output. The status is None where it could not start or ran out of time."""
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=env,
            cwd=cwd or None,
            start_new_session=True,
        )
    except OSError as error:
        return None, f"{argv[0]}: {error.strerror}"
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return None, f"{argv[0]} did not finish in {timeout:.0f} s"
    return process.returncode, output[-MAX_RESPONSE_BYTES:].decode(errors="replace")
