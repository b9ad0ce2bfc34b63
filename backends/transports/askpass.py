"""Brings the system ssh's questions to servedeck, through SSH_ASKPASS and two FIFOs in a private folder."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from servedeck.profiles.errors import LoginError

# ssh takes a failed helper for an empty password and tries that, so with servedeck gone the helper ends ssh.
HELPER = r"""#!/bin/sh
[ "$SSH_ASKPASS_PROMPT" = none ] && exit
folder=${0%/*}
printf '%s\0' "$1" > "$folder/question" && IFS= read -r answer < "$folder/answer" || kill $PPID
printf '%s\n' "$answer"
"""


@dataclass(frozen=True)
class Askpass:
    """The channel for one login's questions, which come one at a time."""

    helper: Path
    questions: asyncio.StreamReader
    answers: int
    """A file descriptor."""

    def environment(self) -> dict[str, str]:
        """A jump host's ssh inherits these variables, whereas options do not reach it."""
        display = os.environ.get("DISPLAY") or "none"  # OpenSSH before 8.4 runs the helper only with a display
        return {**os.environ, "SSH_ASKPASS": str(self.helper), "SSH_ASKPASS_REQUIRE": "force", "DISPLAY": display}

    async def question(self) -> str:
        text = await self.questions.readuntil(b"\0")
        return text[:-1].decode(errors="replace").strip()

    def answer(self, text: str) -> None:
        line = text.partition("\n")[0].encode(errors="replace")
        os.write(self.answers, line[:1023] + b"\n")  # ssh reads no more, and the FIFO has room for this much


@contextlib.asynccontextmanager
async def open_askpass() -> AsyncIterator[Askpass]:
    with contextlib.ExitStack() as cleanup:
        try:
            temporary = tempfile.TemporaryDirectory(prefix="servedeck-", dir=_runnable_folder())
            folder = Path(cleanup.enter_context(temporary))
            helper = folder / "askpass"
            helper.write_text(HELPER)
            helper.chmod(0o700)
            questions = cleanup.enter_context(open(_open_fifo(folder / "question"), "rb", buffering=0))
            answers = _open_fifo(folder / "answer")
            cleanup.callback(os.close, answers)
        except OSError as error:
            raise LoginError(f"ssh's prompt helper cannot be written: {error}.", "Check $TMPDIR.") from None
        if not os.access(helper, os.X_OK):
            raise LoginError(
                f"ssh's prompt helper cannot be run from {folder.parent}.",
                "Set $TMPDIR to a folder that is not mounted noexec.",
            )
        reader = asyncio.StreamReader()
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), questions)
        cleanup.callback(transport.close)
        yield Askpass(helper, reader, answers)


def _runnable_folder() -> str | None:
    """The user's runtime folder, where the temporary one is mounted noexec."""
    if os.statvfs(tempfile.gettempdir()).f_flag & getattr(os, "ST_NOEXEC", 0):
        return os.environ.get("XDG_RUNTIME_DIR")
    return None


def _open_fifo(path: Path) -> int:
    """Open at both ends, so that neither we nor the helper wait for the other to open it."""
    os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR)
