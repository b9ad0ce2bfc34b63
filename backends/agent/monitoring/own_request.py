"""Keeps servedeck's readiness request out of a server's traffic. An engine counts a request only after answering it."""

from __future__ import annotations

import time

from servedeck.backends.agent.monitoring.instruments import Instruments
from servedeck.backends.engines.reading.meter import Meter

PAUSE_S = 0.1
LONGEST_WAIT_S = 3


def wait_until_counted(meter: Meter, instruments: Instruments) -> None:
    """Call it when the answer has come. It returns once the log shows one more finished request than `meter` had."""
    requests_before = meter.counts.requests or 0
    deadline = time.monotonic() + LONGEST_WAIT_S
    time.sleep(PAUSE_S)
    while meter.logs_request_at_its_end and time.monotonic() < deadline:
        news = instruments.read_log()
        meter.read_log(news.text if news else "")
        meter.update(None)
        if not meter.logs_requests or (meter.counts.requests or 0) > requests_before:
            return
        time.sleep(PAUSE_S)
