"""A simulated server's latencies, in the buckets that a real one has."""

import bisect
import math

from servedeck.backends.protocol.counts import Histogram, bucket_name

EDGES_S = (0.01, 0.02, 0.04, 0.06, 0.1, 0.2, 0.4, 0.6, 1, 2, 4, 6, 10, 20, 40, 60, math.inf)


def histogram_of(seconds: float, times: int = 1) -> Histogram:
    position = bisect.bisect_left(EDGES_S, seconds)
    low = EDGES_S[position - 1] if position else 0
    return Histogram(seconds * times, {bucket_name(low, EDGES_S[position]): times} if times else {})


def histogram_series(name: str, histogram: Histogram) -> dict[str, float]:
    series: dict[str, float] = {}
    buckets = histogram.in_order()
    for edge in EDGES_S:
        label = "+Inf" if math.isinf(edge) else edge
        series[f'{name}_bucket{{le="{label}"}}'] = sum(bucket.samples for bucket in buckets if bucket.high_s <= edge)
    return {**series, f"{name}_sum": histogram.total_s, f"{name}_count": histogram.samples}
