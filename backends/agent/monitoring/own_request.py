"""Our test of a server's readiness is no traffic. An engine counts a request only after it has answered it."""

from __future__ import annotations

import time

from servedeck.backends.agent.monitoring.instruments import Instruments
from servedeck.backends.engines.reading.meter import Meter

PAUSE_S = 0.1
LONGEST_WAIT_S = 3


def wait_until_counted(meter: Meter, instruments: Instruments) -> None:
    """Call it on the answer. It returns once the log shows the end of one more request than `meter` has counted."""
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
