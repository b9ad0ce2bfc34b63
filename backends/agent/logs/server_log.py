"""What one run's log says, kept up to date by the engine's reader."""

from __future__ import annotations

import time

from servedeck.backends.agent.logs.feed import LogFeed, LogFile
from servedeck.backends.engines.reading.registry import reader_for
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.messages import LogPiece
from servedeck.backends.protocol.records import RunStatus
from servedeck.backends.protocol.report import Report, Throughput


class ServerLog:
    """The reader sees only masked text, so its report can hold no secret."""

    def __init__(self, engine_name: str, engine: EngineTraits) -> None:
        reader_class = reader_for(engine_name)
        assert reader_class
        self.report = Report(engine_name)
        self.throughput_logged: float | None = None
        self._reader_class = reader_class
        self._reader = reader_class()
        self._feed = LogFeed(engine)
        self._reported_ending: tuple[bool, bool] | None = None

    @property
    def written(self) -> float | None:
        return self._feed.follower.written if self._feed.follower else None

    def close(self) -> None:
        self._feed.close()

    def advance(self, log: LogFile, status: RunStatus) -> list[LogPiece]:
        """Reads what is new, and returns it."""
        pieces = self._feed.read(log)
        for piece in pieces:
            self._take(piece)
        exited_badly = log.finished and bool(status.exit)
        if pieces or self._reported_ending != (log.finished, exited_badly):
            self._reported_ending = (log.finished, exited_badly)
            if log.finished:
                self._reader.finish()
            earlier_throughput = self.report.throughput
            self.report = self._reader.report(exited=exited_badly)
            if self.report.throughput and self.report.throughput != earlier_throughput:
                is_catching_up = any(piece.kind == "reset" for piece in pieces)
                self.throughput_logged = (
                    self._logged_at(self.report.throughput, status) if is_catching_up else time.time()
                )
        return pieces

    def _take(self, piece: LogPiece) -> None:
        if piece.kind == "text":
            self._reader.feed(piece.text)
        elif piece.kind == "reset":
            self._reader = self._reader_class()
        else:  # after a rotation the server goes on, so what was read of its launch still holds
            self._reader.skip(piece.lines)

    def _logged_at(self, throughput: Throughput, status: RunStatus) -> float | None:
        """When a line that was already in the log was written.

        It goes by the line's timestamp, but is never later than the file's last change.
        """
        if not throughput.at:
            return None
        now = time.time()
        uptime = now - (status.launched or now)
        age = self._reader.age(throughput.at, now + time.localtime().tm_gmtoff, uptime)
        return min(now - age, self.written or now)
