"""Plans a restart with its rollback, and the relaunch of a past run."""

from dataclasses import replace
from typing import Literal

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.checks import error
from servedeck.backends.operations.draft import Draft, draft_to_relaunch
from servedeck.backends.operations.lost_commands import require_command
from servedeck.backends.operations.orders import launch_orders, resolve_specs
from servedeck.backends.operations.other_operators import with_holds
from servedeck.backends.operations.outcomes import Outcome
from servedeck.backends.operations.planning import plan_launch
from servedeck.backends.operations.plans import Plan, RollbackPlan
from servedeck.backends.protocol.limits import DRAIN_S
from servedeck.backends.protocol.operations.launching import Relaunch
from servedeck.backends.protocol.operations.runs import RunFilter
from servedeck.backends.runs.lookup import find_runs, last_good, open_run, run_to_go_back_to
from servedeck.backends.runs.run import Run
from servedeck.profiles.errors import ServedeckError, UnreachableError
from servedeck.profiles.model import Profile

RollBackTo = Literal["what_it_stops", "last_good", "nothing"]
"""`last_good` is like `what_it_stops`, but falls back to the last good launch if no working server is stopped."""


def without_rollback(plan: Plan, why_not: str = RollbackPlan.why_not) -> Plan:
    return replace(plan, rollback=RollbackPlan(enabled=False, why_not=why_not))


async def plan_restart(
    fleet: Fleet, draft: Draft, drain_s: float = DRAIN_S, roll_back_to: RollBackTo = "what_it_stops"
) -> Plan:
    """Plans a launch, with all that its rollback needs."""
    async with fleet.rolling_back:
        plan = await plan_launch(fleet, draft, drain_s)
    if roll_back_to == "nothing":
        return without_rollback(plan)
    if roll_back_to == "last_good":
        spec = plan.launches[0].spec
        good = await run_to_go_back_to(fleet.node(spec.node), plan.name, spec.role, spec.port)
        plan = replace(plan, rollback=RollbackPlan(last_good=good))
    return await with_relaunches(fleet, plan, draft.profile)


async def with_relaunches(fleet: Fleet, plan: Plan, profile: Profile) -> Plan:
    """Adds the orders with which the keeper rolls back. It can do that only if everything is on one node."""
    relaunches = []
    problems = []
    for fallback in plan.returning:
        try:
            run = await open_run(fleet.node(fallback.node), fallback.run)
            require_command(run.record.argv)
            if not plan.is_on_one_node:
                continue
            if len({server.node for server in run.record.deployment_servers}) > 1:
                return plan
            relaunches.append(await _relaunch_of(fleet, run, profile))
        except UnreachableError:
            raise
        except ServedeckError as problem:
            reason = f"{fallback.label} could not be brought back if this launch fails. {problem.problem}"
            problems.append(error(None, f"{reason} To launch anyway, turn rolling back off."))
    return replace(plan, rollback=replace(plan.rollback, relaunches=relaunches, problems=problems))


async def _relaunch_of(fleet: Fleet, run: Run, profile: Profile) -> Relaunch:
    """The orders that start a run again. No checks are run, since it worked until a moment ago."""
    runs = await _deployment_runs(fleet, run)
    draft = draft_to_relaunch(fleet, runs, profile)
    inspected = await launch_orders(fleet, draft, await resolve_specs(fleet, draft))
    if refusal := next(filter(None, (one.install.inspection.preview.refusal for one in inspected)), ""):
        raise ServedeckError(refusal)
    others = [other.number for other in runs if other.number != run.number]
    summary = f"rolled back to {draft.name or draft.engine.title}"
    return Relaunch([run.number, *others], [one.order for one in inspected], summary)


async def _deployment_runs(fleet: Fleet, run: Run) -> list[Run]:
    """A run with the others that were launched together with it."""
    servers = run.record.deployment_servers
    if len(servers) < 2:
        return [run]
    runs = []
    for node in await fleet.connect_all([server.node for server in servers]):
        runs += await find_runs(node, RunFilter(deployment=run.record.deployment_id), limit=len(servers))
    return runs or [run]


async def plan_relaunch(
    fleet: Fleet, run: Run, in_place_of: list[Server], supervised_by: Profile | None = None
) -> tuple[Draft, Plan]:
    """Plans to start a past launch again. It stops what is left of `in_place_of`, on whichever port that is."""
    draft = draft_to_relaunch(fleet, await _deployment_runs(fleet, run), supervised_by)
    plan = await plan_launch(fleet, draft)
    leaving = {server.full_id for server in in_place_of}
    planned = {server.full_id for server in plan.stops}
    more = [server for server in fleet.find(leaving - planned) if server.present]
    other_servers = [server for server in plan.other_servers if server.full_id not in leaving]
    return draft, with_holds(fleet, replace(plan, stops=[*plan.stops, *more], other_servers=other_servers))


async def launch_to_go_back_to(fleet: Fleet, failed: Server) -> Run | None:
    node = fleet.node(failed.node)
    stopped = await _other_profile_stopped_for(node, failed)
    return stopped or await run_to_go_back_to(node, failed.name, failed.record.role, failed.port, failed.run)


async def _other_profile_stopped_for(node: Node, failed: Server) -> Run | None:
    """Another profile's run that the failed launch replaced: it ended after that launch's record was made."""
    earlier = await last_good(node, "", failed.record.role, failed.port, failed.run)
    if earlier is None or earlier.name == failed.name:
        return None
    return earlier if (earlier.status.ended or 0) >= failed.record.started else None


async def plan_last_good(fleet: Fleet, servers: list[Server], profile: Profile) -> tuple[Draft, Plan]:
    """Plans to start the last good launch in place of a failed one."""
    failed = Outcome(servers).lead
    good = await launch_to_go_back_to(fleet, failed)
    if good is None:
        raise ServedeckError(f"{failed.node} has no earlier good run of this server to go back to.")
    draft, plan = await plan_relaunch(fleet, good, servers, profile)
    return draft, await with_relaunches(fleet, replace(plan, repeats_run=good.number), profile)
