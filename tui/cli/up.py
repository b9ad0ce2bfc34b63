"""`up`."""

import asyncio
import contextlib
import functools
import signal
from typing import Any

import click

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.hooks import run_hook
from servedeck.backends.operations.outcomes import Outcome
from servedeck.backends.operations.plans import Plan
from servedeck.backends.operations.restarts import Listener, RestartInProgress, RestartResult
from servedeck.backends.operations.rollback_plans import (
    RollBackTo,
    launch_to_go_back_to,
    plan_restart,
    without_rollback,
)
from servedeck.backends.protocol.operations.watching import Refresh
from servedeck.backends.protocol.report import Report
from servedeck.profiles.errors import InterruptError, ServedeckError
from servedeck.tui.cli.launch_output import Narrator, approve, outcome_lines
from servedeck.tui.cli.printing import emit_json, say, show
from servedeck.tui.cli.running import cancel_on, with_fleet
from servedeck.tui.cli.shared_options import (
    drain_option,
    force_option,
    json_option,
    on_option,
    profile_argument,
    replace_option,
    set_option,
    yes_option,
)

_ROLL_BACK_TO: dict[bool | None, RollBackTo] = {None: "what_it_stops", True: "last_good", False: "nothing"}


@click.command(short_help="Start or restart a profile's servers.")
@profile_argument()
@on_option
@set_option
@click.option(
    "--rollback/--no-rollback",
    "roll_back",
    default=None,
    help="By default, a failed launch brings back the working servers that it stopped. With --rollback, one that "
    "stopped none falls back to the last good launch. --no-rollback leaves the failure as it is.",
)
@replace_option
@force_option
@click.option(
    "--detach", is_flag=True, help="Do not wait until it is ready. On several nodes, this turns rollback off."
)
@drain_option
@yes_option
@json_option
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
    draft = Draft.of_file(fleet.profiles.load(profile), on, list(edits))
    plan = await plan_restart(fleet, draft, drain, _ROLL_BACK_TO[roll_back])
    if detach and plan.returning and not plan.outlives_console and not plan.rollback.problems:
        if roll_back:
            raise click.UsageError(
                "On several nodes, --rollback must see the launch end, so it cannot go with --detach."
            )
        plan = without_rollback(plan, "with --detach, several nodes cannot roll back")
    try:
        await approve(plan, yes, force, may_replace)
    except ServedeckError as error:
        if as_json and error.status == ServedeckError.status:
            emit_json(_unlaunched(plan))
        raise
    restart = RestartInProgress(fleet, plan, draft.profile)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a closed terminal must not cost several nodes their rollback
    cancel_on(signal.SIGTERM)
    try:
        await restart.start(say, force)
        result = await (_as_started(restart, as_json) if detach else _follow(restart, as_json))
    except asyncio.CancelledError:
        raise _interruption(plan, profile) from None
    await _say_what_serves(restart, result, profile)
    if as_json:
        emit_json(_document(result))
    return 1 if result.launch.failed or result.launch.lead.state == "stopped" else 0


def _unlaunched(plan: Plan) -> dict[str, Any]:
    """The JSON of a launch that a failed check has prevented."""
    spec = plan.launches[0].spec
    return {
        **Report(spec.engine.name, state="failed").document(),
        "cause": plan.errors[0].cause or "unknown",
        "pid": None,
        "port": spec.port,
        "run": None,
        "members": [],
        **plan.document(),
    }


def _document(result: RestartResult) -> dict[str, Any]:
    document = result.launch.document()
    if result.launch.failed:
        document["rolled_back"] = result.restored[0].document() if result.restored else None
    return document


def _interruption(plan: Plan, profile: str) -> InterruptError:
    if not plan.returning:
        return InterruptError("Interrupted. The launch goes on by itself.")
    if plan.outlives_console:
        return InterruptError("Interrupted. The restart goes on by itself, and the node rolls it back if it fails.")
    return InterruptError(
        "Interrupted. The restart goes on by itself, but nothing rolls it back now.",
        f"If it fails, `servedeck up {profile} --rollback` or G in the console brings a working server back.",
    )


def _show_outcome(outcome: Outcome, as_json: bool) -> None:
    if as_json and not (outcome.failed or outcome.lead.state == "stopped"):
        return
    with contextlib.suppress(OSError):  # the terminal may have closed
        show(functools.partial(outcome_lines, outcome), err=as_json)
    if outcome.error:
        say(outcome.error)


async def _as_started(restart: RestartInProgress, as_json: bool) -> RestartResult:
    outcome = await restart.as_started()
    _show_outcome(outcome, as_json)
    await _run_hook(restart.fleet, outcome)
    return RestartResult(outcome)


async def _follow(restart: RestartInProgress, as_json: bool) -> RestartResult:
    """A slow on_failed command does not hold the rollback up."""
    hooks = []

    def on_outcome(outcome: Outcome) -> None:
        _show_outcome(outcome, as_json)
        hooks.append(asyncio.create_task(_run_hook(restart.fleet, outcome)))

    narrator = Narrator(restart.fleet)
    result = await restart.follow(Listener(narrator.on_progress, on_outcome, on_rollback_step=say))
    await asyncio.gather(*hooks)
    for restored in result.restored:
        if not restored.ready:
            show(functools.partial(outcome_lines, restored), err=True)
        await _run_hook(restart.fleet, restored)
    return result


async def _run_hook(fleet: Fleet, outcome: Outcome) -> None:
    if problem := await run_hook(fleet, outcome.lead):
        say(problem)


async def _say_what_serves(restart: RestartInProgress, result: RestartResult, profile: str) -> None:
    """Ends with the cause and with what runs now, since the rollback's own steps push the diagnosis up the screen."""
    lead = result.launch.lead
    was_cut_short = lead.state == "stopped" and bool(restart.plan.returning)
    if was_cut_short:
        say(f"{lead.stop.user if lead.stop else 'Somebody'} stopped this launch, so it is not rolled back.")
    if result.restored and lead.report.failure:
        say(f"Run {lead.run} failed: {lead.report.failure.summary}")
    for restored in result.restored:
        back = restored.lead
        if restored.ready:
            say(f"Rolled back: {back.label} is ready.")
        else:
            say(f"The rollback did not work either: {back.label} is {back.state}, and does not serve.")
    is_back = any(restored.ready for restored in result.restored)
    if is_back or not (lead.state == "failed" or was_cut_short):
        return
    node = restart.fleet.node(lead.node)
    await node.ask(Refresh())
    on_its_port = [server for server in node.state.servers if server.port == lead.port]
    if successor := next((server for server in on_its_port if server.state in ("ready", "starting")), None):
        say(f"{successor.label} is {successor.state} on that port.")
    elif good := await launch_to_go_back_to(restart.fleet, lead):
        say(
            f"Nothing serves in its place. The last good launch is run {good.number}: G in the console starts it, "
            f"and `servedeck up {profile} --rollback` falls back to it."
        )
