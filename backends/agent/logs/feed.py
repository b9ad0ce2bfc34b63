"""A server's log as masked pieces, from whichever file holds it at the moment."""

from __future__ import annotations

from dataclasses import dataclass

from servedeck.backends.agent.logs import files
from servedeck.backends.agent.logs.following import Follower
from servedeck.backends.agent.processes import procs
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.masking import Mask
from servedeck.backends.protocol.messages import LogPiece, LogPosition
from servedeck.backends.protocol.records import ProcessId


@dataclass(frozen=True)
class LogFile:
    """Where a server's log is now, and how it must be read."""

    path: str | None
    masks: list[Mask]
    finished: bool
    appended: bool
    """Whether the file may hold earlier launches too."""
    writer: ProcessId | None = None
    """The process that writes it, set only for a hand-started server's own file.

    Once that process is gone, the next launch may overwrite the file.
    """
    has_copy: bool = False


class LogFeed:
    """Gives the pieces that are new since the last call."""

    def __init__(self, engine: EngineTraits, resume: LogPosition | None = None) -> None:
        self.engine = engine
        self.follower: Follower | None = None
        self._resume = resume
        self._overwritten = False

    def read(self, log: LogFile) -> list[LogPiece]:
        if log.path and (self.follower is None or self.follower.path != log.path):
            self.close()
            self.follower = Follower(log.path, self.engine, self._resume, log.appended)
            self._resume = None
        pieces = self.follower.read(log.finished) if self.follower else []
        if not pieces or self._belong_to_next_launch(log, pieces):
            return []
        return files.masked(pieces, log.masks)

    def _belong_to_next_launch(self, log: LogFile, pieces: list[LogPiece]) -> bool:
        if log.writer is None or procs.is_running(*log.writer):
            return False
        if any(piece.kind == "restarted" for piece in pieces):
            self._overwritten = True
        return self._overwritten or log.has_copy

    def close(self) -> None:
        if self.follower:
            self.follower.close()
