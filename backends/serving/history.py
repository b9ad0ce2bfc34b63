"""What a server did over a span of time, across its runs."""

import functools
import itertools
import operator
from dataclasses import dataclass, replace
from typing import Any

from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.alerts import ServerEvent
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.operations.runs import RunsOf
from servedeck.backends.protocol.operations.serving import ReadHistory
from servedeck.backends.protocol.traffic import Period, Traffic, traffic_of
from servedeck.backends.serving.spans import DAY_S, TypedSpan
from servedeck.profiles.errors import InputError

SHOWN_PERIODS = 1500
"""The most periods that the node sends, unless it has no coarser ones. A week then comes in half hours."""
EVERY_PERIOD = 10**9
SHORTEST_GAP_S = 2
_STEPS_S = (10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, DAY_S, 2 * DAY_S, 7 * DAY_S)


@dataclass(frozen=True)
class Gap:
    """A time of which nothing is recorded: the server was not ready, or had no keeper."""

    start: float
    end: float


def joined(periods: list[Period]) -> Period:
    """One period with the totals of all."""
    return functools.reduce(operator.add, periods)


@dataclass(frozen=True)
class History:
    """A server's recorded periods and events within a span of time."""

    title: str
    since: float
    until: float
    utc_offset: int
    periods: list[Period]
    events: list[ServerEvent]
    simulated: bool = False

    @functools.cached_property
    def summary(self) -> Traffic:
        return traffic_of(joined(self.periods)) if self.periods else Traffic()

    @property
    def gaps(self) -> list[Gap]:
        """The times without a record. The time before the server's first launch is not a gap."""
        times = [*(event.time for event in self.events[:1]), *(period.start for period in self.periods[:1])]
        has_earlier_run = not (self.events and self.events[0].kind == "launched")
        position = self.since if has_earlier_run else min(times)
        gaps = []
        for start, end in [*((period.start, period.end) for period in self.periods), (self.until, self.until)]:
            if start - position >= SHORTEST_GAP_S:
                gaps.append(Gap(position, start))
            position = max(position, end)
        return gaps

    def step_for(self, rows: int) -> int:
        """The shortest round step that puts the recorded time in about this many rows."""
        seconds = sum(period.end - period.start for period in self.periods)
        return next((step for step in _STEPS_S if seconds / step <= rows), _STEPS_S[-1])

    def in_steps(self, step_s: int) -> list[Period]:
        """Joins the periods into steps of the node's local time, but never across a gap."""
        groups: list[list[Period]] = []
        steps = itertools.groupby(self.periods, lambda one: ((one.start + one.end) / 2 + self.utc_offset) // step_s)
        for _, periods in steps:
            groups.append([])
            for period in periods:
                if groups[-1] and period.start - groups[-1][-1].end >= SHORTEST_GAP_S:
                    groups.append([])
                groups[-1].append(period)
        return [joined(group) for group in groups]

    def document(self) -> dict[str, Any]:
        return {
            "summary": encode(self.summary),
            "samples": [sample_document(period) for period in self.periods],
            "events": [encode(event) for event in self.events],
            "gaps": encode(self.gaps),
            "since": self.since,
            "until": self.until,
            "simulated": self.simulated,
        }


def sample_document(period: Period) -> dict[str, Any]:
    gpus = [
        {
            "index": gpu.index,
            "utilization_pct": gpu.util,
            "memory_used_mib": gpu.used_mib,
            "power_w": gpu.power_w,
            "temperature_c": gpu.temp_c,
        }
        for gpu in period.gpus
    ]
    times = {"time": period.end, "start": period.start}
    return {**times, "run": period.run, "health": period.health, **encode(traffic_of(period)), "gpus": gpus}


async def read_history(
    node: Node, of: Server | int, typed: TypedSpan, name: str | None = None, most_periods: int = SHOWN_PERIODS
) -> History:
    """Of a server's last day, or of one run from its start, unless the span says otherwise.

    `name` is the profile to follow, in place of the server's own. An empty one takes every run on its port.
    """
    now = node.now()
    since, until = typed.on_clock(now, node.hello.utc_offset)
    if since is not None and since > now:
        raise InputError(f"--since {typed.since} is in the future, by the clock of {node.name}.")
    is_open_ended = until is None or until >= now
    if until is None or is_open_ended:
        until = now + DAY_S
    if isinstance(of, int):
        request = ReadHistory(since or 0, until, most_periods, run=of)
        title = f"run {of} on {node.name}"
    else:
        since = min(now, until) - DAY_S if since is None else since
        name = of.name if name is None else name
        request = ReadHistory(since, until, most_periods, name=name, role=of.record.role, port=of.port)
        title = f"{name or of.engine.title} on {node.name}:{of.port}"
    span = await node.ask(request)
    history = History(
        title, request.since, until, node.hello.utc_offset, span.periods, span.events, node.spec.simulated
    )
    times = [*(event.time for event in span.events), *(period.end for period in span.periods)]
    if is_open_ended:
        has_ended = isinstance(of, int) and not any(server.run == of and server.alive for server in node.state.servers)
        history = replace(history, until=max(times, default=now) if has_ended else max([now, *times]))
    return history if since else replace(history, since=min(times, default=history.until))


async def read_span(node: Node, of: RunsOf, since: float, until: float, most_periods: int) -> History:
    """The history of a server that need not be running."""
    span = await node.ask(ReadHistory(since, until, most_periods, name=of.name, role=of.role, port=of.port))
    title = f"{of.name or 'the server'} on {node.name}:{of.port}"
    until = min(until, node.now())
    return History(title, since, until, node.hello.utc_offset, span.periods, span.events, node.spec.simulated)
