"""Fills in the minutes before a console was opened, from what a keeper has recorded."""

from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.recent import (
    LATENCY_S,
    STEP_S,
    TRAFFIC_S,
    TrafficPoint,
    WeightedRates,
    end_of_step,
    point_of,
    weighted_mean,
)
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.operations.serving import ReadHistory
from servedeck.backends.protocol.traffic import Period, Traffic, traffic_of
from servedeck.backends.serving.history import EVERY_PERIOD, joined
from servedeck.profiles.errors import ServedeckError


def _seconds_in_step(period: Period, step_end: int) -> float:
    return min(period.end, step_end) - max(period.start, step_end - STEP_S)


def _point(step_end: int, periods: list[Period], figures: list[Traffic]) -> TrafficPoint:
    loads = []
    last_minute = []
    for period, traffic in zip(periods, figures, strict=True):
        seconds = _seconds_in_step(period, step_end)
        if seconds > 0:
            rates = (traffic.decode_tok_s, traffic.prefill_tok_s)
            loads.append(WeightedRates(seconds, *rates, traffic.running, traffic.queued))
        if seconds > 0 or step_end - LATENCY_S <= (period.start + period.end) / 2 < step_end:
            last_minute.append(period)
    of_last_run = [period for period in last_minute if period.run == last_minute[-1].run]
    return point_of(step_end, loads, traffic_of(joined(of_last_run)))


def _gpu_means(step_end: int, periods: list[Period]) -> dict[int, float | None]:
    utils: dict[int, list[tuple[float, float | None]]] = {}
    for period in periods:
        seconds = _seconds_in_step(period, step_end)
        if seconds > 0:
            for gpu in period.gpus:
                utils.setdefault(gpu.index, []).append((seconds, gpu.util))
    return {index: weighted_mean(values) for index, values in utils.items()}


async def fill_recent(node: Node, server: Server) -> None:
    """Adds the steps that were not seen live, so it can be called again, as after a lost link."""
    now = node.now()
    since = now - TRAFFIC_S - LATENCY_S
    request = ReadHistory(
        since, now + STEP_S, EVERY_PERIOD, name=server.name, role=server.record.role, port=server.port
    )
    try:
        periods = (await node.ask(request)).periods
    except ServedeckError:  # a URL has no history, and a lost link is shown elsewhere
        return
    watch = node.watches.get(server.id)
    if watch is None or not periods:
        return
    steps = range(end_of_step(now - TRAFFIC_S), end_of_step(now), STEP_S)
    recorded = [end for end in steps if any(_seconds_in_step(period, end) > 0 for period in periods)]
    figures = [traffic_of(period) for period in periods]
    watch.recent.fill(_point(end, periods, figures) for end in recorded)
    node.recent_gpu_use.fill({end: _gpu_means(end, periods) for end in recorded})
    node.touch()
