"""What a failed probe leaves behind: the error in a rank's output, and a log that outlasts it."""

from __future__ import annotations

import contextlib
import os
import re
import time

from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store.folder import StateFolder
from servedeck.backends.protocol import masking

LONGEST_QUOTE = 400
KEPT_LOGS = 10
KEPT_CHARACTERS = 1 << 18
"""How much of the end of each part of a log is kept."""
_RANK_PREFIX = re.compile(r"\[rank\d+\]: ?")
_EXCEPTION = re.compile(r"[\w.]+(Error|Exception)\b")
_NO_MESSAGE = ("Exception raised from", "frame #", "Traceback", "[")
"""What torch writes next where NCCL has left `Last error:` empty."""


def _quote(text: str) -> str:
    return masking.mask_text(text)[:LONGEST_QUOTE]


def is_exception(line: str) -> bool:
    return bool(_EXCEPTION.match(_RANK_PREFIX.sub("", line).strip()))


def error_in(output: list[str]) -> str:
    """A rank's last exception, or nothing. For NCCL that is only a class of errors, and the cause follows it."""
    lines = [_RANK_PREFIX.sub("", line).strip() for line in output]
    places = [place for place, line in enumerate(lines) if is_exception(line)]
    if not places:
        return ""
    error, *following = lines[places[-1] :]
    for line, cause in zip(following, following[1:]):
        if line == "Last error:" and cause and not cause.startswith(_NO_MESSAGE):
            return f"{_quote(error)} {line} {_quote(cause)}"
    return _quote(error)


def last_line(output: list[str]) -> str:
    return _quote(output[-1]) if output else ""


def first_warning(nccl_log: str) -> str:
    """NCCL's first warning. Later ones mostly follow from it."""
    match = re.search(r"NCCL WARN (.+)", nccl_log)
    return _quote(match[1]) if match else ""


def keep_log(state: StateFolder, parts: dict[str, str]) -> str | None:
    """Writes the parts under their titles, and returns the path. None where the disk refuses."""
    texts = {title: masking.mask_text(text[-KEPT_CHARACTERS:]) for title, text in parts.items() if text}
    if not texts:
        return None
    now = time.time()
    second = time.strftime("%Y%m%dT%H%M%S", time.gmtime(now))
    path = state.path("probe-logs", f"{second}.{int(now % 1 * 1000):03}.log")
    try:
        with os.fdopen(state.open_file(path, os.O_WRONLY | os.O_TRUNC), "wb") as file:
            for title, text in texts.items():
                file.write(f"== {title}\n{text}\n".encode(errors="replace"))
    except OSError:
        return None
    _remove_old_logs(path)
    return path


def _remove_old_logs(newest: str) -> None:
    folder, own_name = os.path.split(newest)
    others = sorted((name for name in procs.listing(folder) if name != own_name), reverse=True)
    for name in others[KEPT_LOGS - 1 :]:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(folder, name))
