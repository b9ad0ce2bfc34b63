"""Pulls an image, and counts its layers as they arrive."""

from __future__ import annotations

import os
import re
import select
import subprocess
from collections import deque
from typing import Callable

from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.report import Progress

SILENT_S = 3600
"""One layer of an engine's image can have 10 GB, and nothing is printed while it comes."""
_LAYER = re.compile(r"(?:Copying blob (?:sha256:)?)?([0-9a-f]{12})[0-9a-f]*:? ?(.*)")
_ARRIVED = re.compile(r"Download complete|Pull complete|Already exists|done|skipped")
_ALL_ARRIVED = ("Copying config", "Writing manifest", "Digest:")


class Layers:
    """Counts a pull's layers. Docker reports each as it ends; Podman without a terminal only as it begins."""

    def __init__(self) -> None:
        self._has_arrived: dict[str, bool] = {}

    def read(self, line: str) -> None:
        layer = _LAYER.fullmatch(line.strip())
        if layer and not layer[2].startswith("Pulling from"):
            self._has_arrived[layer[1]] = self._has_arrived.get(layer[1], False) or bool(_ARRIVED.match(layer[2]))
        elif line.startswith(_ALL_ARRIVED):
            self._has_arrived = dict.fromkeys(self._has_arrived, True)

    @property
    def progress(self) -> Progress:
        return Progress("layers", sum(self._has_arrived.values()), len(self._has_arrived) or None)


def pull(argv: list[str], on_progress: Callable[[Progress], None]) -> None:
    layers = Layers()
    last_lines: deque[str] = deque(maxlen=1)
    on_progress(layers.progress)
    with subprocess.Popen(
        argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd="/"
    ) as process:
        assert process.stdout
        unfinished = b""
        while True:
            if not select.select([process.stdout], [], [], SILENT_S)[0]:
                process.kill()
                raise AgentError("The pull has shown no progress for an hour.")
            data = os.read(process.stdout.fileno(), 1 << 16)
            if not data:
                break
            *lines, unfinished = (unfinished + data).split(b"\n")
            for line in filter(None, lines):
                last_lines.append(line.decode(errors="replace"))
                layers.read(last_lines[-1])
            on_progress(layers.progress)
    if process.returncode != 0:
        raise AgentError(f"The image could not be pulled: {''.join(last_lines)[-400:]}")
