"""The operator's on_ready and on_failed commands."""

import asyncio
import contextlib
import os
import signal

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.states import State
from servedeck.backends.transports.pipe import kill_group
from servedeck.profiles.config import Config

HOOK_S = 60
TERM_S = 2
"""How long a hook has to clean up, between TERM and KILL."""


async def run_hook(fleet: Fleet, server: Server) -> str | None:
    """Run the configured on_ready or on_failed command on the operator's machine. Returns what went wrong."""
    name = f"on_{server.state}"
    command = _hook_command(fleet.config, server.state)
    if not command:
        return None
    quiet = asyncio.subprocess.DEVNULL
    try:
        # In its own session, so that its children can be ended with it.
        process = await asyncio.create_subprocess_exec(
            *command, env=_environment(server), stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
        )
    except OSError as error:
        return f"{name} did not run: {error.strerror}"
    try:
        async with asyncio.timeout(HOOK_S):
            status = await process.wait()
    except TimeoutError:
        return f"{name} was ended after {HOOK_S} s, with the processes that it had started"
    finally:
        if process.returncode is None:  # out of time, or servedeck is closing
            await _end(process)
    return f"{name} exited with status {status}" if status else None


def _hook_command(config: Config | None, state: State) -> list[str]:
    if config and state == "ready":
        return config.on_ready
    if config and state == "failed":
        return config.on_failed
    return []


def _environment(server: Server) -> dict[str, str]:
    return {
        **os.environ,
        "SERVEDECK_STATE": server.state,
        "SERVEDECK_NODE": server.node,
        "SERVEDECK_PROFILE": server.name,
        "SERVEDECK_RUN": str(server.run or ""),
        "SERVEDECK_CAUSE": server.report.cause or "",
    }


async def _end(process: asyncio.subprocess.Process) -> None:
    kill_group(process, signal.SIGTERM)
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TERM_S):
                await process.wait()
    finally:
        kill_group(process)
