"""Stop a server, probe its GPUs, and start it again as it was."""

import contextlib
from dataclasses import dataclass

from servedeck.backends.measure.probe_plan import ProbeOptions, ProbePlan, plan_for_free_gpus, refuse_or_cap_if_busy
from servedeck.backends.measure.probe_run import Say, run_probe
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations import execution
from servedeck.backends.operations.plans import Plan
from servedeck.backends.operations.way_back import plan_relaunch
from servedeck.backends.protocol.operations.measuring import HasNccl
from servedeck.backends.protocol.results import ProbeResult
from servedeck.backends.runs.history import open_run
from servedeck.profiles.errors import RefusedError, ServedeckError


@dataclass(frozen=True)
class Pause:
    """A probe, and the restart that brings the server back afterwards."""

    probe: ProbePlan
    restart: Plan


async def plan_pause(fleet: Fleet, names: list[str], options: ProbeOptions) -> Pause:
    """Both the probe and the restart are checked before anything stops."""
    nodes = await fleet.connect_all(names)
    serving = [server for node in nodes for server in node.state.servers if server.alive and node.state.gpus_of(server)]
    if len({server.name or server.id for server in serving}) != 1 or not serving[0].run:
        raise RefusedError(
            "The GPUs are not held by exactly one server that could be started again.", "Free them yourself."
        )
    probe = await plan_for_free_gpus(fleet, names, options)
    for part in probe.parts:
        if not await part.node.ask(HasNccl(part.python, part.env)):
            raise ServedeckError(f"{part.node.name}: the torch of {part.python} has no NCCL. Nothing was stopped.")
    run = await open_run(fleet.node(serving[0].node), serving[0].run)
    return Pause(probe, (await plan_relaunch(fleet, run, serving))[1])


async def probe_in_pause(fleet: Fleet, pause: Pause, say: Say) -> ProbeResult:
    execution.require_no_errors(pause.restart, force=False)
    async with execution.paused(fleet, pause.restart, say):
        for part in pause.probe.parts:
            with contextlib.suppress(TimeoutError):
                await part.node.until(lambda state: not any(gpu.holders for gpu in state.gpus), 3)
        return await run_probe(refuse_or_cap_if_busy(pause.probe), say)
