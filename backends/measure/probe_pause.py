"""Stops a server, probes its GPUs, and starts it again as it was."""

import contextlib
from dataclasses import dataclass

from servedeck.backends.measure.probe_plan import (
    NodePart,
    ProbeOptions,
    ProbePlan,
    plan_for_free_gpus,
    refuse_or_cap_if_busy,
    why_part_is_busy,
)
from servedeck.backends.measure.probe_run import run_probe
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations import execution
from servedeck.backends.operations.execution import Say
from servedeck.backends.operations.plans import Plan
from servedeck.backends.operations.rollback_plans import plan_relaunch
from servedeck.backends.protocol.operations.measuring import HasNccl
from servedeck.backends.protocol.probe_results import ProbeResult
from servedeck.backends.runs.lookup import open_run
from servedeck.profiles.errors import RefusedError, ServedeckError

IDLE_WAIT_S = 10


@dataclass(frozen=True)
class Pause:
    """A probe, and the restart that brings the server back afterwards."""

    probe: ProbePlan
    restart: Plan


def _servers_in_the_way(part: NodePart) -> list[Server]:
    """The servers that hold the probe's GPUs. The probed server counts even if the driver does not list it."""
    state = part.node.state
    holding = {holder.server for gpu in part.gpus_now for holder in gpu.holders}
    if part.server and part.server.running and part.server.gpus:
        holding.add(part.server.running.id)
    alive = [server for server in state.servers if server.alive]
    launches = {server.launch_id for server in alive if server.id in holding}
    # Prefill and decode servers were launched together, and so start again together.
    return [one for one in alive if one.id in holding or (one.launch_id in launches and state.gpus_of(one))]


async def plan_pause(fleet: Fleet, names: list[str], options: ProbeOptions) -> Pause:
    """Checks both the probe and the restart before anything stops."""
    probe = await plan_for_free_gpus(fleet, names, options)
    serving = [server for part in probe.parts for server in _servers_in_the_way(part)]
    if len({server.name or server.id for server in serving}) != 1 or not serving[0].run:
        raise RefusedError(
            "The GPUs are not held by exactly one server that could be started again.",
            "Free them yourself, or use --force in place of --restart.",
        )
    for part in probe.parts:
        if not await part.node.ask(HasNccl(part.python, part.env, part.launcher)):
            raise ServedeckError(f"{part.node.name}: the torch of {part.python} has no NCCL. Nothing was stopped.")
    run = await open_run(fleet.node(serving[0].node), serving[0].run)
    _, restart = await plan_relaunch(fleet, run, serving)
    return Pause(probe, restart)


async def _wait_until_idle(plan: ProbePlan, part: NodePart) -> None:
    with contextlib.suppress(TimeoutError):
        await part.node.until(lambda state: not why_part_is_busy(plan, part), IDLE_WAIT_S)


async def probe_in_pause(fleet: Fleet, pause: Pause, say: Say) -> ProbeResult:
    execution.require_no_errors(pause.restart, force=False)
    async with execution.paused(fleet, pause.restart, say):
        for part in pause.probe.parts:
            await _wait_until_idle(pause.probe, part)
        return await run_probe(refuse_or_cap_if_busy(pause.probe), say)
