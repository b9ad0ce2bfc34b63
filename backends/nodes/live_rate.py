"""A server's live rate: from its counters if it has any, or else from its log while that is fresh."""

from dataclasses import replace

from servedeck.backends.protocol.report import Throughput

LONGEST_LINE_GAP_S = 30
IDLE = Throughput(0.0, 0)


class LiveRate:
    """Joins a server's logged rate with its polled figures. Its times are on the monotonic clock."""

    def __init__(self, lifetime_s: float) -> None:
        self.lifetime_s = lifetime_s
        self.steps_per_line = 1
        self._logged: Throughput | None = None
        self._logged_at = 0.0
        self._line_gap = 0.0

    def logged(self, throughput: Throughput | None, now: float, age_s: float = 0) -> None:
        previous = self._logged
        if throughput is None or (previous and _without_rate(throughput) == _without_rate(previous)):
            return
        gap = (throughput.at or 0) - (previous.at or 0) if previous else 0
        diluted = previous is not None and gap > self._lifetime()  # its interval includes the idle time before it
        is_regular_gap = gap < LONGEST_LINE_GAP_S and not (diluted and self._line_gap)
        self._line_gap = gap if is_regular_gap else 0
        self._logged = _without_rate(throughput) if diluted else throughput
        self._logged_at = now - age_s

    def _lifetime(self) -> float:
        return max(self.lifetime_s, 2 * self._line_gap)

    def current(self, polled: Throughput | None, now: float, silence_is_idle: bool) -> Throughput | None:
        fresh = self._logged if self._logged and now - self._logged_at <= self._lifetime() else None
        if fresh and fresh.per_request_tok_s and self.steps_per_line / fresh.per_request_tok_s > LONGEST_LINE_GAP_S:
            fresh = _without_rate(fresh)  # so long an interval has idle time in it, though we saw no earlier line
        if polled is None:
            return IDLE if fresh is None and silence_is_idle else fresh
        if fresh is None:
            return polled
        joined = replace(polled, graphs=fresh.graphs, accept_length=polled.accept_length or fresh.accept_length)
        if polled.source == "counters" or polled.running == 0 or fresh.total_tok_s is None:
            return joined
        return replace(joined, total_tok_s=fresh.total_tok_s, per_request_tok_s=fresh.per_request_tok_s, source="log")


def _without_rate(throughput: Throughput) -> Throughput:
    return replace(throughput, total_tok_s=None, per_request_tok_s=None)
