"""Finds out whether a server that no keeper has launched is ready, and puts that on its record."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Callable, Iterator

from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.server_api.readiness import Reach, Readiness, ReadyResult
from servedeck.backends.agent.servers.server import TrackedServer
from servedeck.backends.protocol.counts import Counts
from servedeck.backends.protocol.engines import Metering, ReadyCheck
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.records import RunStatus

FIRST_PAUSE_S = 0.5
LONGEST_PAUSE_S = 30


class Confirmer:
    """Sends readiness requests to one server until it answers."""

    def __init__(self, server: TrackedServer, check: ReadyCheck, metering: Metering, gpus: Gpus) -> None:
        self.server = server
        self.on_change: Callable[[], None] = lambda: None
        self._metering = metering
        self._gpus = gpus
        self._readiness = Readiness(check, server.engine)

    def read(self, log_text: str) -> None:
        self._readiness.read(log_text)

    def attempts(self) -> Iterator[float]:
        """Gives the pause before each further attempt, until the server is ready or has ended."""
        pause = FIRST_PAUSE_S
        while self.server.is_launching:
            answer = ReadyResult() if self.server.observed.has_keeper else self._ask()
            if answer.ready_at:
                return
            if answer.unanswered:
                pause = min(pause * 1.5, LONGEST_PAUSE_S)
            yield pause

    def _ask(self) -> ReadyResult:
        reach = self.server.reach()
        before = self.server.status
        answer = self._attempt(reach) or ReadyResult(unanswered=before.unanswered, unproved=reach.unproved)
        was_launched_by_us = not self.server.record.adopted

        def with_answer(status: RunStatus) -> RunStatus:
            return replace(answer.added_to(status), ready_seen_late=bool(answer.ready_at) and was_launched_by_us)

        if with_answer(before) != before:
            self.server.data.update(with_answer)
            self.on_change()
        if answer.ready_at:
            self.server.bookkeeper.mark_log()
        return answer

    def _attempt(self, reach: Reach) -> ReadyResult | None:
        """Also stores what our request adds to the server's totals, so that it is not counted as traffic."""
        if reach.endpoint is None or not any(trial.body for trial in self._readiness.check.requests):
            return self._readiness.attempt(reach)
        from servedeck.backends.agent.monitoring.instruments import NodeInstruments
        from servedeck.backends.agent.monitoring.own_request import wait_until_counted
        from servedeck.backends.engines.reading.registry import meter_for

        meter = meter_for(self._metering)
        instruments = NodeInstruments(self.server, self._gpus)

        def totals() -> Counts:
            news = instruments.read_log()
            meter.read_log(news.text if news else "")
            with contextlib.suppress(AgentError):
                meter.update(instruments.getter())
            return meter.counts

        with contextlib.closing(instruments):
            before = totals()
            answer = self._readiness.attempt(reach)
            if answer and answer.ready_at:
                wait_until_counted(meter, instruments)
                ours = totals() - before
                was_alone = (ours.requests or 0) <= len(self._readiness.check.requests) and not meter.gauges.queued
                is_small = (ours.decode_tokens or 0) <= 2
                self.server.data.set_own_traffic(ours if was_alone and is_small else Counts(requests=1))
        return answer
