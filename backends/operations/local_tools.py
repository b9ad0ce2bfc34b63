"""The few things that the console does on the operator's own machine."""

import asyncio
import os
import shlex
from pathlib import Path

from servedeck.profiles.errors import ServedeckError


async def copy_through_tmux(text: str) -> bool:
    """tmux drops the terminal's own clipboard sequence by default, but passes its buffer on."""
    if not os.environ.get("TMUX"):
        return False
    quiet = asyncio.subprocess.DEVNULL
    try:
        process = await asyncio.create_subprocess_exec(
            "tmux", "load-buffer", "-w", "-", stdin=asyncio.subprocess.PIPE, stdout=quiet, stderr=quiet
        )
        await process.communicate(text.encode(errors="replace"))
    except OSError:
        return False
    return process.returncode == 0


async def edit_file(path: Path) -> None:
    editor = shlex.split(os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi")
    try:
        process = await asyncio.create_subprocess_exec(*editor, str(path))
        status = await process.wait()
    except OSError as error:
        raise ServedeckError(f"Cannot run the editor {editor[0]}: {error.strerror}.", "Set $EDITOR.") from None
    if status:
        raise ServedeckError(f"The editor exited with status {status}.")
