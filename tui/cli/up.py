"""`up`."""

import asyncio
import contextlib
import functools
import signal
from typing import Any

import click

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations import deploy, rollback
from servedeck.backends.operations.deploy import Outcome
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.hooks import run_hook
from servedeck.backends.operations.plans import Plan, plan_launch
from servedeck.backends.operations.rollback import Rollback
from servedeck.backends.protocol.report import Report
from servedeck.backends.runs.history import last_good_before
from servedeck.profiles.errors import InterruptError, ServedeckError
from servedeck.tui.cli import common
from servedeck.tui.cli.common import emit, say, show, with_fleet
from servedeck.tui.cli.servers import Narrator, approve, drain_option, outcome_lines

Json = dict[str, Any]


def _unlaunched(plan: Plan) -> Json:
    member = plan.launches[0].member
    report = Report(member.engine.name, state="failed").document()
    place: Json = {"pid": None, "port": member.port, "run": None, "members": []}
    return {**report, "cause": plan.errors[0].cause or "unknown", **place, **plan.document()}


@click.command(short_help="Start or restart a profile's servers.")
@common.profile_argument()
@common.on_option
@common.set_option
@click.option(
    "--rollback/--no-rollback",
    "roll_back",
    default=None,
    help="If the launch fails, the working servers that it stopped come back. --rollback also falls back to the last "
    "good launch where it stopped none; --no-rollback leaves the failure as it is.",
)
@click.option("--replace", "may_replace", is_flag=True, help="Stop another engine server that is on the port.")
@common.force_option
@click.option("--detach", is_flag=True, help="Return once it has been started. It then cannot roll back.")
@drain_option
@common.yes_option
@common.json_option
@with_fleet
async def up(
    fleet: Fleet,
    profile: str,
    on: str | None,
    edits: tuple[str, ...],
    roll_back: bool | None,
    may_replace: bool,
    force: bool,
    detach: bool,
    drain: float,
    yes: bool,
    as_json: bool,
) -> int:
    """Check PROFILE, show the plan, then start or restart it and follow it until it is ready or has failed.

    \b
      servedeck up big --on box1 --set mem-fraction-static=0.88
      servedeck up ./big.toml --no-rollback --yes --json
    """
    if roll_back and detach:
        raise click.UsageError("--rollback needs to see the launch end, so it cannot go with --detach.")
    draft = Draft.of_file(fleet.profiles.load(profile), on, list(edits))
    plan = await plan_launch(fleet, draft, drain)
    if detach:
        plan = rollback.turned_off(plan, "with --detach it cannot roll back")
    elif roll_back is False:
        plan = rollback.turned_off(plan)
    elif roll_back:
        plan = await rollback.with_last_good(fleet, plan)
    try:
        await approve(plan, yes, force, may_replace)
    except ServedeckError as error:
        if as_json and error.status == 1:
            emit(True, _unlaunched(plan), lambda width: [])
        raise
    way_back = Rollback.of_plans(fleet, [plan], draft.profile)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a closed terminal must not cost the rollback
    common.cancel_on(signal.SIGTERM)
    try:
        outcome = await _launch(fleet, plan, way_back, force, detach)
    except asyncio.CancelledError:
        if not way_back.runs:
            raise InterruptError("Interrupted. The launch goes on by itself.") from None
        raise InterruptError(
            "Interrupted. The restart goes on by itself, but nothing rolls it back now.",
            f"If it fails, `servedeck up {profile} --rollback` or G in the console brings a working server back.",
        ) from None
    document, failed = outcome.document(), outcome.lead.state in ("failed", "stopped")
    if not as_json or failed:
        with contextlib.suppress(OSError):
            show(lambda width: outcome_lines(outcome, width), err=as_json)
    hook = asyncio.create_task(_run_hook(fleet, outcome))
    if outcome.lead.state == "failed":
        document["rolled_back"] = await _roll_back(way_back, outcome, hook, profile)
    elif outcome.ready:
        await way_back.finish()
    elif outcome.lead.state == "stopped" and way_back.runs:
        say("Somebody stopped or replaced this launch, so this command rolls nothing back.")
    await hook
    if as_json:
        emit(True, document, lambda width: [])
    return int(failed)


async def _launch(fleet: Fleet, plan: Plan, way_back: Rollback, force: bool, detach: bool) -> Outcome:
    places = await rollback.start_guarded(fleet, plan, way_back, say, force)
    if not detach:
        return await deploy.settled(fleet, places, Narrator(fleet).watch)
    await asyncio.gather(*(fleet.node(name).connected() for name, _ in places))
    return Outcome(deploy.find(fleet, places))


async def _run_hook(fleet: Fleet, outcome: Outcome) -> None:
    if problem := await run_hook(fleet, outcome.lead):
        say(problem)


async def _roll_back(way_back: Rollback, outcome: Outcome, hook: asyncio.Task[None], profile: str) -> Json | None:
    """Ends with the cause and with what runs now, since the rollback's own steps push the diagnosis up the screen."""
    fleet, failed = way_back.fleet, outcome.lead
    returning = await way_back.start(say, failed)
    restored = await rollback.settled_all(fleet, returning, Narrator(fleet).watch)
    await way_back.finish_if_back(restored)
    await hook
    for back in restored:
        if not back.ready:
            show(functools.partial(outcome_lines, back), err=True)
        await _run_hook(fleet, back)
    if restored and failed.report.failure:
        say(f"Run {failed.run} failed ({failed.report.cause}): {failed.report.failure.summary}")
    for back in restored:
        if back.ready:
            say(f"Rolled back: {back.lead.label} is ready.")
        else:
            say(f"The rollback did not work either: {back.lead.label} is {back.lead.state}, and does not serve.")
    node = fleet.node(failed.node)
    is_served = any(server.state == "ready" and server.port == failed.port for server in node.state.servers)
    good = None if restored or is_served else await last_good_before(node, failed)
    if good:
        say(
            f"Nothing serves in its place. The last good launch is run {good.number}: G in the console starts it, "
            f"and `servedeck up {profile} --rollback` falls back to it."
        )
    return restored[0].document() if restored else None
