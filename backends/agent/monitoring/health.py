"""The rules for a stall and for a broken limit."""

from __future__ import annotations

from dataclasses import dataclass

from servedeck.backends.protocol.alerts import Limits
from servedeck.backends.protocol.counts import Counts, Histogram
from servedeck.backends.protocol.limits import STALL_S

LONGEST_STEP_S = 300
"""How long one step may compute before it is taken for a hang. SGLang's own watchdog allows the same."""
FEWEST_REQUESTS = 3
CLEARING_SHARE = 0.5
"""A broken limit counts as met again only once the misses have fallen to this share of what is allowed."""
CLEARING_MEAN = 0.9


@dataclass(frozen=True)
class WorkSigns:
    """What one look at a server shows of its work."""

    progress: object
    """Changes with every token. None where progress cannot be seen."""
    waiting: int = 0
    is_computing: bool = False
    suspended: str = ""


class StallClock:
    """Times how long work has waited while nothing progressed."""

    def __init__(self, now: float) -> None:
        self.reason = ""
        """Why it is stalled; empty while it is not."""
        self.signs = WorkSigns(None)
        self._now = now
        self._quiet_since = now
        self._computed_at = now

    @property
    def quiet_s(self) -> float:
        return self._now - self._quiet_since

    def backdate(self, seconds: float) -> None:
        """Counts requests as having waited this long before the first look."""
        self._quiet_since -= seconds
        self._computed_at -= seconds

    def update(self, now: float, signs: WorkSigns) -> None:
        before = self.signs
        self.signs = signs
        self._now = now
        has_moved = signs.progress != before.progress and not (self.reason and signs.suspended)
        is_held_up = signs.suspended or (signs.waiting and signs.progress is not None)
        if has_moved or not is_held_up:
            self._quiet_since = self._computed_at = now
            if has_moved or before.suspended:
                self.reason = ""
            elif self.reason:  # its clients have given up, which does not mend it
                self.reason = "Its last requests got no token, and none has been answered since."
            return
        if signs.is_computing and not signs.suspended and self.quiet_s < LONGEST_STEP_S:
            self._computed_at = now
        if self.reason or now - self._computed_at >= STALL_S:
            self.reason = self._describe()

    def _describe(self) -> str:
        signs = self.signs
        if signs.waiting:
            requests = "1 request has" if signs.waiting == 1 else f"{signs.waiting} requests have"
            reason = f"{requests} waited with no token for {self.quiet_s:.0f} s."
        else:
            reason = "It cannot take a request."
        return f"{reason} {signs.suspended} is suspended; `kill -CONT` resumes it." if signs.suspended else reason


def time_text(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def _failing(counts: Counts, allowed_pct: float) -> str | None:
    errors = counts.errors or 0
    requests = max(errors, counts.requests or 0)
    if errors < FEWEST_REQUESTS or errors * 100 <= allowed_pct * requests:
        return None
    aborted = f", {counts.aborted} of them aborted by the server or its client" if counts.aborted else ""
    return f"{errors} of {requests} requests failed{aborted}."


def _too_slow(
    name: str, times: Histogram | None, limit_s: float | None, limits: Limits, was_broken: bool
) -> str | None:
    if times is None or limit_s is None or times.mean_s is None or times.samples < FEWEST_REQUESTS:
        return None
    allowed = times.samples * (100 - limits.target_pct) / 100 * (CLEARING_SHARE if was_broken else 1)
    mean = f"{name} averages {time_text(times.mean_s)}"
    surely = times.surely_over(limit_s)
    if surely > max(1, allowed):
        share = "all" if surely == times.samples else f"at least {surely * 100 // times.samples}%"
        return f"{mean}, and {share} are over the limit of {time_text(limit_s)}."
    # The limit may run through a bucket. Then the mean, which is exact, can still show that it is broken.
    possibly = sum(bucket.samples for bucket in times.in_order() if bucket.high_s > limit_s)
    if possibly > max(1, allowed) and times.mean_s > limit_s * (CLEARING_MEAN if was_broken else 1):
        return f"{mean}, against a limit of {time_text(limit_s)}."
    return None


def broken_limits(counts: Counts, limits: Limits, was_broken: bool) -> list[str]:
    """A sentence for each limit that is broken."""
    between_tokens = counts.tpot if counts.tpot and counts.tpot.samples else counts.itl
    found = [
        _failing(counts, limits.errors_pct * (CLEARING_SHARE if was_broken else 1)),
        _too_slow("Time to first token", counts.ttft, limits.ttft_s, limits, was_broken),
        _too_slow("Time between tokens", between_tokens, limits.tpot_s, limits, was_broken),
        _too_slow("End-to-end time", counts.e2e, limits.e2e_s, limits, was_broken),
    ]
    return [sentence for sentence in found if sentence]


def broken_by_queue(counts: Counts, limits: Limits, wait_s: float | None) -> list[str]:
    """Like `broken_limits`, adding the wait for a slot. It is for an engine whose own times leave that out."""
    sentences = []
    for name, times, limit_s in (("first token", counts.ttft, limits.ttft_s), ("answer", counts.e2e, limits.e2e_s)):
        if not (wait_s and limit_s and times and times.mean_s and times.samples >= FEWEST_REQUESTS):
            continue
        if times.mean_s + wait_s > limit_s:
            sentences.append(
                f"With the wait for a slot, each {name} takes about {time_text(times.mean_s + wait_s)}, "
                f"against a limit of {time_text(limit_s)}."
            )
    return sentences
