"""Reads a few series out of a /metrics page, which can hold a thousand."""

from __future__ import annotations

import functools
import math
import re
from typing import Dict, Iterator, NamedTuple, Tuple

from servedeck.backends.protocol.counts import Histogram, bucket_name

Series = Tuple[Dict[str, str], float]
"""Its labels and its value."""
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_REPEATING = ("tp_rank", "pp_rank", "moe_ep_rank", "pid")
"""The ranks of one replica repeat each other's figures, where more than one of them reports."""
_REPLICA = ("dp_rank", "engine")


class _Labels(NamedTuple):
    values: dict[str, str]
    series: tuple[tuple[str, str], ...]
    """The labels without those of `_REPEATING`, so that all ranks' copies of a series have the same key."""


@functools.lru_cache(maxsize=1024)
def _parse_labels(text: str) -> _Labels:
    values = dict(_LABEL.findall(text))
    return _Labels(values, tuple(item for item in values.items() if item[0] not in _REPEATING))


class MetricsPage:
    """One answer from /metrics. A series that is missing, or has no finite value, gives None."""

    def __init__(self, text: str) -> None:
        self._text = f"\n{text}\n"
        self._series: dict[str, list[Series]] = {}

    def _lines(self, name: str) -> Iterator[tuple[_Labels, float]]:
        start = self._text.find(f"\n{name}")
        while start >= 0:
            end = self._text.index("\n", start + 1)
            rest = self._text[start + 1 + len(name) : end]
            start = self._text.find(f"\n{name}", end)
            if not rest.startswith(("{", " ")):  # a longer name
                continue
            labels, _, words = rest.rpartition("}")
            try:
                value = float(words.split()[0])
            except (ValueError, IndexError):
                continue
            if math.isfinite(value):
                yield _parse_labels(labels), value

    def series(self, name: str) -> list[Series]:
        """Every series of a metric, with its labels. Of the copies that a replica's ranks report, one is kept."""
        if name not in self._series:
            self._series[name] = self._read(name)
        return self._series[name]

    def _read(self, name: str) -> list[Series]:
        found: dict[object, Series] = {}
        for labels, value in self._lines(name):
            if labels.series not in found or value > found[labels.series][1]:
                found[labels.series] = (labels.values, value)
        return list(found.values())

    def counter(self, name: str, **wanted: str) -> int | None:
        """The sum of the series that have the `wanted` labels."""
        series = self.series(name)
        if not series:
            return None
        return round(sum(value for labels, value in series if wanted.items() <= labels.items()))

    def gauges(self, name: str) -> list[float]:
        """One value for each replica.

        If a gauge is also broken down by another label, its largest value is the total.
        """
        largest: dict[object, float] = {}
        for labels, value in self.series(name):
            replica = tuple(map(labels.get, _REPLICA))
            largest[replica] = max(value, largest.get(replica, value))
        return list(largest.values())

    def gauge_total(self, name: str) -> int | None:
        values = self.gauges(name)
        return round(sum(values)) if values else None

    def histogram(self, name: str) -> Histogram | None:
        """The bucket edges are taken from the page, since flags can change them."""
        up_to: dict[float, float] = {}
        for labels, value in self.series(f"{name}_bucket"):
            edge = float(labels["le"])
            up_to[edge] = up_to.get(edge, 0) + value
        if not up_to:
            return None
        buckets = {}
        low = 0.0
        below = 0.0
        for high, reached in sorted(up_to.items()):
            if reached > below:
                buckets[bucket_name(low, high)] = round(reached - below)
            low = high
            below = reached
        return Histogram(sum(value for _, value in self.series(f"{name}_sum")), buckets)
