"""Reads a span of one run's recorded traffic, from whichever resolutions still hold it."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Iterator, Tuple

from servedeck.backends.agent.store.period_files import RESOLUTIONS, PeriodFile, Resolution
from servedeck.backends.protocol import wire
from servedeck.backends.protocol.traffic import Period

Span = Tuple[float, float]
SLACK_S = 0.25
"""The end of one period and the start of the next can differ by this much."""
_TIMES = re.compile(rb'\{"start":(\d{1,12}(?:\.\d+)?),"end":(\d{1,12}(?:\.\d+)?),')


def _holes(periods: list[Period], span: Span) -> list[Span]:
    holes = []
    position, until = span
    for period in sorted(periods, key=lambda period: period.start):
        if period.start - position > SLACK_S:
            holes.append((position, period.start))
        position = max(position, period.end)
    return [*holes, (position, until)] if until - position > SLACK_S else holes


def _touching(files: list[PeriodFile], resolution: Resolution, holes: list[Span]) -> Iterator[tuple[Span, Span, bytes]]:
    """Yields each line that overlaps a hole, with that hole and the line's own span. It parses no JSON."""
    seen = set()
    for file in files:
        near = [(start, end) for start, end in holes if start < file.end and end > file.start]
        if file.resolution != resolution or not near:
            continue
        for line in file.lines():
            times = _TIMES.match(line)
            if times is None or line in seen:  # a file can be there both plain and compressed
                continue
            seen.add(line)
            start, end = float(times[1]), float(times[2])
            for hole in near:
                if start < hole[1] and end > hole[0]:
                    yield hole, (start, end), line
                    break


def _cut_to(period: Period, span: Span) -> Period:
    """Trims an idle period to a span. A busy one is left whole, since it is unknown when its requests came."""
    start = max(period.start, span[0])
    end = min(period.end, span[1])
    if not period.is_idle or (start, end) == (period.start, period.end):
        return period
    share = (end - start) / (period.end - period.start)
    return replace(
        period,
        start=start,
        end=end,
        seconds=round(period.seconds * share, 2),
        joules=period.joules and period.joules * share,
        uncounted_s=period.uncounted_s and period.uncounted_s * share,
    )


def read_periods(files: list[PeriodFile], span: Span, wanted: Resolution) -> list[Period]:
    """Finer periods fill in the span's edges and its latest minutes, and coarser ones what has been thinned."""
    position = RESOLUTIONS.index(wanted)
    order = [*reversed(RESOLUTIONS[: position + 1]), *RESOLUTIONS[position + 1 :]]
    periods: list[Period] = []
    for resolution in order:
        may_overhang = resolution == RESOLUTIONS[0] or resolution.step_s > wanted.step_s
        periods += _fitting(files, resolution, _holes(periods, span), span, may_overhang)
    for resolution in RESOLUTIONS[1 : position + 1]:  # an edge whose finer periods are gone
        periods += _fitting(files, resolution, _holes(periods, span), span, may_overhang=True)
    return sorted((_cut_to(period, span) for period in periods), key=lambda period: period.start)


def _fitting(
    files: list[PeriodFile], resolution: Resolution, holes: list[Span], span: Span, may_overhang: bool
) -> list[Period]:
    """A period never overlaps one that has been taken. With `may_overhang` it can reach past the span."""
    periods = []
    for hole, (start, end), line in _touching(files, resolution, holes):
        starts_in = start >= hole[0] - SLACK_S or (may_overhang and hole[0] == span[0])
        ends_in = end <= hole[1] + SLACK_S or (may_overhang and hole[1] == span[1])
        period = wire.from_line(Period, line) if starts_in and ends_in else None
        if period and period.end > period.start:
            periods.append(period)
    return periods
