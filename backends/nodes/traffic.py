"""The live rate: from counters where there are any, else from the log, and never a rate that has expired."""

from dataclasses import replace

from servedeck.backends.engines.api import Counters
from servedeck.backends.protocol.report import Traffic

ADJACENT_POLLS_S = 8
STALE_GAUGES_S = 40
"""SGLang 0.5.9 keeps its gauges for about 30 s after the last request."""
LONGEST_LINE_GAP_S = 30


class TrafficMeter:
    """One server's rate, from its logged lines and its polls. Its times are on the monotonic clock."""

    def __init__(self, lifetime_s: float) -> None:
        self.lifetime_s = lifetime_s
        self.error: str | None = None
        self.polls = 0
        self._logged: Traffic | None = None
        self._logged_at = 0.0
        self._line_gap = 0.0
        self._counters: Counters | None = None
        self._polled_at = 0.0
        self._poll_clock = 0.0
        self._moved_at = 0.0
        self._rate: float | None = None
        self._accept: float | None = None

    def logged(self, traffic: Traffic | None, now: float, age_s: float = 0) -> None:
        previous = self._logged
        if traffic is None or (previous and replace(traffic, total_tok_s=previous.total_tok_s) == previous):
            return
        gap = (traffic.at or 0) - (previous.at or 0) if previous else 0
        diluted = previous is not None and gap > self._lifetime()  # its interval includes the idle time before it
        self._line_gap = gap if gap < LONGEST_LINE_GAP_S and not (diluted and self._line_gap) else 0
        self._logged = replace(traffic, total_tok_s=None) if diluted else traffic
        self._logged_at = now - age_s

    def polled(self, counters: Counters | None, clock: float, now: float, error: str | None = None) -> None:
        before = self._counters
        seconds = clock - self._poll_clock
        self.polls += 1
        self.error = error
        self._rate = None
        self._counters = counters
        self._poll_clock = clock
        self._polled_at = now
        if not (counters and before and counters.tokens is not None and before.tokens is not None):
            self._moved_at = now
            return
        grown = sum(max(0, count - before.tokens.get(key, 0)) for key, count in counters.tokens.items())
        if 0 < seconds <= ADJACENT_POLLS_S and (seconds < 3.5 or before.gauges.running or not grown):
            self._rate = grown / seconds
        if grown or not counters.gauges.running or not before.gauges.running:
            self._moved_at = now
        self._accept = accept_length(before, counters) or self._accept

    def _lifetime(self) -> float:
        return max(self.lifetime_s, 2 * self._line_gap)

    def stalled_s(self, now: float) -> float | None:
        """For how long requests have been running without a token."""
        running = self._counters and self._counters.gauges.running
        return now - self._moved_at if running and now - self._moved_at > STALE_GAUGES_S else None

    def current(self, now: float, has_log: bool) -> Traffic | None:
        fresh = self._logged if self._logged and now - self._logged_at <= self._lifetime() else None
        if self._counters is None:
            idle = Traffic(0.0, 0) if has_log and not self.error else None
            return fresh or idle
        logged = fresh or Traffic()
        accepted = self._counters.gauges.accept_length or self._accept or logged.accept_length
        gauges = replace(self._counters.gauges, graphs=logged.graphs, accept_length=accepted)
        if self._rate:
            return replace(gauges, total_tok_s=round(self._rate, 1), source="counters")
        if fresh and self._logged_at > self._polled_at:
            return fresh
        if not gauges.running or self._rate == 0:
            running = gauges.running if not gauges.running or self.stalled_s(now) else None
            return replace(gauges, total_tok_s=0.0, running=running, source="counters")
        return gauges if gauges.total_tok_s is not None else replace(gauges, total_tok_s=logged.total_tok_s)


def accept_length(before: Counters, after: Counters) -> float | None:
    """Tokens for each verify pass between two polls."""
    drafts = (after.drafts or 0) - (before.drafts or 0)
    return 1 + ((after.accepted or 0) - (before.accepted or 0)) / drafts if drafts > 0 else None
