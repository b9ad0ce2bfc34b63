"""How many requests a server has at this moment.

An engine's gauges lag, so its connections are used to correct them.
"""

from __future__ import annotations

from dataclasses import replace

from servedeck.backends.agent.processes.connections import Client
from servedeck.backends.engines.reading.meter import Gauges, Meter

WAITING_S = 1
"""A connection that has been silent this long is no quick health check."""
STREAMING_S = 2.5


def corrected_gauges(meter: Meter, clients: list[Client] | None, has_moved: bool) -> Gauges:
    """`has_moved` says that it has made progress since the poll before."""
    gauges = meter.gauges
    if clients is None or gauges.running is None:
        return gauges
    if not clients:
        if has_moved and gauges.open_requests is None:  # work can also come by other ways than this port
            return gauges
        return replace(gauges, running=0, queued=0, open_requests=0, tok_s=None)
    requests = sum(client.is_unanswered or client.silent_s < STREAMING_S for client in clients)
    if gauges.queued is None and meter.queues_silently:
        unanswered = sum(client.is_unanswered for client in clients)
        has_no_free_slot = gauges.running >= (meter.slots or 0) > 0
        return replace(gauges, queued=min(unanswered, max(0, requests - gauges.running)) if has_no_free_slot else 0)
    if not gauges.running and gauges.open_requests:
        return replace(gauges, running=max(0, min(gauges.open_requests, requests) - (gauges.queued or 0)))
    return gauges


def waiting_requests(meter: Meter, clients: list[Client] | None, has_unstarted_stream: bool, is_quiet: bool) -> int:
    """The number of requests that have had no byte for a while.

    Once the server `is_quiet`, a new request counts at once. Otherwise clients that give up and retry would hide a
    stall.
    """
    in_flight = meter.gauges.in_flight
    if clients is None:
        return in_flight
    if has_unstarted_stream and is_quiet:
        return len(clients)
    held = [client for client in clients if client.silent_s >= WAITING_S or (is_quiet and client.is_unanswered)]
    unanswered = sum(client.is_unanswered for client in held)
    return len(held) if has_unstarted_stream else max(unanswered, min(len(held), in_flight))
