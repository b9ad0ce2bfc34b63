"""The charts of a server's traffic: of its last minutes, and of its recorded history."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from servedeck.backends.nodes.recent import STEP_S, TRAFFIC_S, TrafficPoint
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.traffic import Period, Traffic, traffic_of
from servedeck.tui.render.chart import Chart, Point, Series
from servedeck.tui.render.traffic import busiest_gpu, milliseconds

YOUNG_S = 300
"""The span of the charts until more than this has been seen."""
NO_TIMES = "No request was timed."


def count_label(value: float) -> str:
    if value >= 1_000_000:
        return f"{value / 1_000_000:.3g}M"
    return f"{value / 1000:.3g}k" if value >= 1000 else f"{value:.3g}"


def percent_label(value: float) -> str:
    return f"{value:.0f}%"


def _points(values: Iterable[tuple[float, float, float | None]]) -> tuple[Point, ...]:
    return tuple(Point(start, end, value) for start, end, value in values if value is not None)


def first_token_limit_ms(server: Server) -> float | None:
    limits = server.serving.limits if server.serving else None
    return limits.ttft_s * 1000 if limits and limits.ttft_s else None


def recent_charts(
    recent: tuple[TrafficPoint, ...], now: float, utc_offset: int, limit_ms: float | None
) -> tuple[Chart, Chart]:
    """Tokens a second, and the time to the first token. They move on once a step."""

    def points(value: Callable[[TrafficPoint], float | None]) -> tuple[Point, ...]:
        return _points((point.time - STEP_S, point.time, value(point)) for point in recent)

    until = now // STEP_S * STEP_S
    is_young = not recent or recent[0].time > until - YOUNG_S
    since = until - (YOUNG_S if is_young else TRAFFIC_S)
    waiting = f"A point comes every {STEP_S:g} s."
    decode = Series("decode", "area", points(lambda point: point.decode_tok_s), is_area=True)
    rate = Chart("Decode tokens a second", (decode,), since, until, utc_offset, count_label, waiting)
    first_token = replace(
        rate,
        title="Time to first token",
        series=(
            Series("p95 at most", "upper", points(lambda point: point.ttft_p95_ms)),
            Series("mean", "accent", points(lambda point: point.ttft_mean_ms)),
        ),
        label=milliseconds,
        why_empty=NO_TIMES if recent else waiting,
        limit=limit_ms,
    )
    return rate, first_token


def history_charts(periods: list[Period], frame: Chart, limit_ms: float | None) -> list[Chart]:
    """`frame` gives the span, the cursor and the marks."""
    figures = [(period, traffic_of(period)) for period in periods]

    def points(value: Callable[[Traffic], float | None]) -> tuple[Point, ...]:
        return _points((period.start, period.end, value(traffic)) for period, traffic in figures)

    decode = Series("decode", "area", points(lambda traffic: traffic.decode_tok_s), is_area=True)
    p95 = Series("p95 at most", "upper", points(lambda traffic: traffic.ttft_ms.p95 if traffic.ttft_ms else None))
    mean = Series("mean", "accent", points(lambda traffic: traffic.ttft_ms.mean if traffic.ttft_ms else None))
    running = Series("running", "area", points(lambda traffic: traffic.running), is_area=True)
    waiting = Series("waiting", "warn", points(lambda traffic: traffic.queued))
    kv = Series("KV cache", "area", points(lambda traffic: traffic.kv_used_pct), is_area=True)
    gpu = Series("busiest GPU", "use", _points((period.start, period.end, busiest_gpu(period)) for period in periods))
    return [
        replace(frame, title="Decode tokens a second", series=(decode,)),
        replace(
            frame,
            title="Time to first token",
            series=(p95, mean),
            label=milliseconds,
            limit=limit_ms,
            why_empty=NO_TIMES if periods else frame.why_empty,
        ),
        replace(frame, title="Requests", series=(running, waiting)),
        replace(frame, title="KV cache and GPU use", series=(kv, gpu), label=percent_label, top=100),
    ]
