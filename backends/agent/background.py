"""Threads, waiting, and helper programs."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import time
from typing import Any, Callable

from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.limits import MAX_RESPONSE_BYTES

ASK_S = 20


def in_background(function: Callable[..., Any], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def wait_until(is_done: Callable[[], bool], seconds: float, pause_s: float = 0.1) -> bool:
    """Returns False if the time runs out first. The condition is tested at least once."""
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause_s)
    return True


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """Kills a process that has a session of its own, with its children, and waits for it."""
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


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
        kill_group(process)
        return None, f"{argv[0]} did not finish in {timeout:.0f} s"
    return process.returncode, output[-MAX_RESPONSE_BYTES:].decode(errors="replace")


def output_of(argv: list[str], timeout: float = ASK_S, env: dict[str, str] | None = None) -> str:
    """Runs a program and returns its stdout. If it fails, raises with the end of its stderr."""
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout,
            env={**os.environ, **(env or {})},
            cwd="/",
            start_new_session=True,
        )
    except FileNotFoundError:
        raise AgentError(f"{argv[0]} is not on the node's PATH.") from None
    except OSError as error:
        raise AgentError(f"{argv[0]}: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        raise AgentError(f"{argv[0]} did not answer in {timeout:.0f} s.") from None
    if done.returncode == 0:
        return done.stdout.decode(errors="surrogateescape")
    reason = error_summary(done.stderr.decode(errors="replace")) or f"exit status {done.returncode}"
    raise AgentError(f'{argv[0]} says "{reason}".')


def error_summary(output: str) -> str:
    """The last two lines of a failed program's output, leaving out warnings and hints to read its --help."""
    said = [line for line in output.splitlines() if line.strip() and "--help" not in line and "level=warn" not in line]
    return " ".join(" ".join(said[-2:]).split())[-400:].rstrip(".")
