"""Threads and helper programs."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from typing import Any, Callable

from servedeck.backends.protocol.limits import MAX_RESPONSE_BYTES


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
