"""The few things that the console does on the operator's own machine."""

import asyncio
import os
import shlex
from pathlib import Path

from servedeck.profiles.errors import ServedeckError


async def copy_through_tmux(text: str) -> bool:
    """Copies text by way of tmux's buffer, since tmux drops the terminal's own clipboard sequence by default."""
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


def _editor_command() -> list[str]:
    for variable in ("VISUAL", "EDITOR"):
        try:
            if words := shlex.split(os.environ.get(variable, "")):
                return words
        except ValueError as error:
            raise ServedeckError(f"${variable} is not a command: {error}.", "Correct its quotes.") from None
    return ["vi"]


async def edit_file(path: Path) -> None:
    editor = _editor_command()
    try:
        process = await asyncio.create_subprocess_exec(*editor, str(path))
        status = await process.wait()
    except OSError as error:
        raise ServedeckError(f"Cannot run the editor {editor[0]}: {error.strerror}.", "Set $EDITOR.") from None
    if status:
        raise ServedeckError(f"The editor exited with status {status}.")
