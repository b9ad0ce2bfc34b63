"""Answers the operations for holds and presence."""

from __future__ import annotations

import time

from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.context import Context
from servedeck.backends.agent.handlers.table import handles
from servedeck.backends.agent.store import activity, holds, locks
from servedeck.backends.agent.store.shared_lists import one_line
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.operations.sharing import Announce, HoldServers, ReleaseHold
from servedeck.backends.protocol.sharing import LONGEST_REASON, Hold, clock_time


@handles(HoldServers)
def hold_servers(context: Context, request: HoldServers, call: Call[None]) -> Hold:
    """Takes the ports' locks, since a change that has already checked for holds would not notice this one."""
    held = locks.acquire([f"Port {port}" for port in request.ports], f"{context.user} (taking a hold)")
    try:
        running = [server for server in context.servers.refresh().values() if server.alive]
        if not set(request.ports) <= {server.port for server in running}:
            raise AgentError("The server has ended, so there is nothing to hold.", "refused")
        masks = [mask for server in running for mask in server.masks]
        reason = one_line(masking.mask_text(request.reason, masks), LONGEST_REASON)
        now = time.time()
        hold = Hold(context.user, reason, now, now + request.seconds, request.ports[0])
        holds.take(hold, request.ports)
    finally:
        locks.release(held)
    until = clock_time(hold.until, now, time.localtime().tm_gmtoff)
    activity.log(context.records, context.user, f"put a hold on {request.name} until {until}: {reason}")
    return hold


@handles(ReleaseHold)
def release_hold(context: Context, request: ReleaseHold, call: Call[None]) -> Hold | None:
    hold = holds.release(request.ports, request.holder)
    if hold:
        whose = "their" if holds.is_of(hold, context.user) else f"{hold.user}'s"
        activity.log(context.records, context.user, f"released {whose} hold on {request.name}")
    return hold


@handles(Announce)
def announce(context: Context, request: Announce, call: Call[None]) -> None:
    context.presences.announce(request.presences)
