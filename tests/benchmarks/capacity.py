"""`capacity` on servers whose capacity is known."""

from servedeck.backends.measure.capacity_search import SearchOptions
from servedeck.backends.protocol.timings import LatencyLimits
from tests.benchmarks.measuring import Figure
from tests.support.queue_model import QueueModel

SERVERS = [
    ("TPOT", 40, "tpot=30.2ms", ["step-ms=10", "stream-ms=0.5"]),
    ("TPOT", 150, "tpot=50.1ms", ["step-ms=20", "stream-ms=0.2"]),
    ("slots", 24, "ttft=70ms", ["step-ms=40", "max-running-requests=24"]),
]
"""What limits each, and at how many streams."""


def known(box):
    box.profile()
    for limited_by, streams, slo, edits in SERVERS:
        box.up(*edits)
        found = box.json("capacity", f"--slo={slo}", "--input-tokens=200", "--output-tokens=40", "--spread=30")
        name = f"{streams} streams by {limited_by}"
        yield Figure(
            f"{name}: found {found['concurrency']}, error", 100 * abs(found["concurrency"] / streams - 1), "%", 10
        )
        yield Figure(f"{name}: levels", len(found["levels"]), "", 12)


def simulated(box):
    """Against 40,000 requests at each rate, on a queue in memory. Twenty seeds each."""
    limits = LatencyLimits(ttft_ms=500)
    for slots in (4, 16, 48, 256):
        streams = QueueModel(slots).true_streams(limits)
        rate = QueueModel(slots).true_rate(limits, 40_000)
        searches = [QueueModel(slots, seed).search(SearchOptions(limits)) for seed in range(20)]
        errors = [abs(search.answer().concurrency / streams - 1) for search in searches]
        rates = sorted(100 * ((search.answer().rate or 0) / rate - 1) for search in searches)
        yield Figure(f"{slots} slots: largest error of the streams", 100 * max(errors), "%", 10)
        yield Figure(f"{slots} slots: rate {rates[0]:+.0f} to {rates[-1]:+.0f}%, median", rates[10], "%")
        yield Figure(f"{slots} slots: most levels", max(len(search.levels) for search in searches), "", 12)
