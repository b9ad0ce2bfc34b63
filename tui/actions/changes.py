"""Starting and stopping the server in view. Each shows a plan first, and only `y` confirms it."""

import asyncio
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from servedeck.backends.engines.checks import Problem
from servedeck.backends.nodes.server import ServerId
from servedeck.backends.operations import execution
from servedeck.backends.operations.checks import warning
from servedeck.backends.operations.choosing import choose_server
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.outcomes import Outcome
from servedeck.backends.operations.planning import plan_stop, wait_for_steady_state
from servedeck.backends.operations.plans import Plan
from servedeck.backends.operations.restarts import Listener, RestartInProgress
from servedeck.backends.operations.rollback_plans import plan_last_good, plan_restart, without_rollback
from servedeck.backends.operations.staging import stage_fix
from servedeck.backends.protocol.operations.watching import Refresh
from servedeck.backends.runs.failures import RolledBack
from servedeck.profiles.errors import LoginError, ServedeckError
from servedeck.tui.actions import profiles
from servedeck.tui.dialogs.text import TOGGLE_KEY
from servedeck.tui.render.plans import fix_offer_lines, plan_lines
from servedeck.tui.render.text import Line, wrapped

if TYPE_CHECKING:
    from servedeck.tui.app import Console

LOGIN_RETRY_S = 1
FORCE_KEY = "F"
FIX_KEY = "s"


def confirming_keys(verb: str, refused: bool, errors: bool) -> dict[str, str]:
    if refused:
        return {}
    return {FORCE_KEY: f"{verb} despite errors"} if errors else {"y": verb}


def rollback_key(enabled: bool) -> dict[str, str]:
    return {TOGGLE_KEY: "do not roll back" if enabled else "roll back"}


def _title(plan: Plan) -> str:
    name = plan.name or "the server"
    where = ", ".join(plan.nodes)
    as_it_was = f" as it was in run {plan.repeats_run}" if plan.repeats_run else ""
    if plan.verb == "replace":
        return f"Replace {', '.join(plan.replaced_names)} on {where} with {plan.name or 'a new server'}{as_it_was}?"
    return f"{plan.verb.capitalize()} {name} on {where}{as_it_was}?"


async def _confirm(app: "Console", plan: Plan) -> str | None:
    keys = confirming_keys(plan.verb, bool(plan.refusal), bool(plan.errors))
    fix = plan.fixes[0] if plan.fixes and keys and not plan.repeats_run else None
    if fix:
        keys = {FIX_KEY: "stage the fix"} | keys
    if keys and plan.launches and plan.fallbacks:
        keys |= rollback_key(plan.rollback.enabled)
    now = app.session.fleet.node(plan.nodes[0]).now()

    def draw(width: int) -> list[Line]:
        release = wrapped("To release the hold, press esc and then H." if plan.hold_refusal else "", width, "accent")
        return fix_offer_lines(fix, width) + plan_lines(plan, width, now) + release

    return await app.confirm(_title(plan), draw, keys)


async def _confirm_launch(app: "Console", draft: Draft, plan: Plan) -> tuple[str | None, Plan]:
    """Asks again whenever the operator turns rolling back off or on. Returns the key, and what was on screen."""
    plan = replace(plan, findings=[*plan.findings, *_edits_dropped(app, draft, plan), *_edits_that_failed(app, draft)])
    shown = plan
    while (key := await _confirm(app, shown)) == TOGGLE_KEY:
        shown = without_rollback(plan) if shown is plan else plan
    return key, shown


def _edits_dropped(app: "Console", draft: Draft, plan: Plan) -> list[Problem]:
    dropped = app.session.drafts.edits_dropped_by(draft, plan.addresses)
    if not dropped:
        return []
    return [warning(None, f"This drops the staged edits of {', '.join(dropped)}. Cancel and press w to save them.")]


def _edits_that_failed(app: "Console", draft: Draft) -> list[Problem]:
    """Warns of edits from a failed launch. The plan's own list of changes omits them, since that launch had them."""
    server = app.session.server
    if server is None or server.state != "failed" or draft is not app.session.existing_draft or not draft.inherited:
        return []
    return [
        warning(None, f"This keeps the edits of {server.record.user}'s launch, which failed: {draft.inherited_text}.")
    ]


async def launch(app: "Console", draft: Draft, plan: Plan | None = None) -> None:
    session = app.session
    view_changes = session.view_changes
    subject = session.title
    with app.working("checking", cancellable=True):
        plan = plan or await plan_restart(session.fleet, draft)
    key, plan = await _confirm_launch(app, draft, plan)
    if key == FIX_KEY:
        stage_fix(draft, plan.fixes[0], "")
        await launch(app, draft)
        return
    if not key:
        return
    confirmed_at = time.monotonic()
    restart = RestartInProgress(session.fleet, plan, draft.profile)
    with app.working("restarting" if plan.verb == "restart" else "starting") as job:
        job.subject = subject
        job.outlives_console = plan.outlives_console
        if session.view_changes == view_changes:
            await app.main.show_pane("Live")
        await restart.start(app.jobs.progress, force=key == FORCE_KEY)
    session.drafts.launched(draft, plan.addresses, confirmed_at)
    if session.view_changes == view_changes:
        session.follow_launch(plan.addresses)
    with session.drafts.own_restart([*plan.addresses, *(server.address for server in plan.stops)]):
        problems = await _follow(app, restart, draft)
    if problems:
        raise ServedeckError(" ".join(problems))


async def _follow(app: "Console", restart: RestartInProgress, draft: Draft) -> list[str]:
    """Returns what went wrong, other than a failure that the Live pane shows."""
    session = app.session

    def on_outcome(outcome: Outcome) -> None:
        if outcome.failed:
            session.drafts.keep_edits(outcome.lead, draft)
        if outcome.failed and restart.plan.returning:
            _show_failure(app, outcome)

    def on_restoring(outcome: Outcome, returning: list[list[ServerId]]) -> None:
        app.guarded_launches.discard(restart)
        if returning and (servers := session.fleet.find(returning[0])):
            session.follow_rollback(servers[0], outcome.lead)

    listener = Listener(
        on_outcome=on_outcome, on_rollback_step=lambda text: app.say(text, "warn"), on_restoring=on_restoring
    )
    if restart.plan.returning and not restart.plan.outlives_console:
        app.guarded_launches.add(restart)
    try:
        while True:
            try:
                result = await restart.follow(listener)
            except LoginError:  # until the operator logs in again
                await asyncio.sleep(LOGIN_RETRY_S)
            else:
                return [result.launch.error, *result.problems] if result.launch.error else result.problems
    finally:
        app.guarded_launches.discard(restart)


def _show_failure(app: "Console", outcome: Outcome) -> None:
    failed = outcome.lead
    if outcome.error:
        app.say(f"{outcome.error} Rolling back.", "warn")
    elif failed.run:
        app.session.note_failure(RolledBack(failed.node, failed.run, failed.record, failed.report))
        app.say(f"{failed.label} has failed. Rolling back.", "warn")


async def restart(app: "Console") -> None:
    draft = app.session.draft
    if draft is None:
        await profiles.choose(app)
        return
    if draft.file and draft.changed_on_disk:
        draft.reload()
    await launch(app, draft)


async def go_back(app: "Console") -> None:
    session = app.session
    server = session.require_server()
    servers = session.deployment_servers
    if not any(one.state == "failed" for one in servers):
        raise ServedeckError(f"{session.title} has not failed. Press u to stage its last good run, then R.")
    draft = session.drafts.of_server(server)
    with app.working("checking the last good run of", cancellable=True):
        back, plan = await plan_last_good(session.fleet, servers, draft.profile)
    await launch(app, back, plan)


async def stop(app: "Console", was_shown_running: bool) -> None:
    """A failed server is dismissed without a question, so that happens only if the screen already showed it failed."""
    session = app.session
    view_changes = session.view_changes
    node = session.node
    subject = session.title
    server = session.require_server()
    await node.ask(Refresh())
    async with session.fleet.rolling_back:  # during a rollback, the operator means the server that comes back
        await wait_for_steady_state(node)
    if session.view_changes == view_changes:
        server = session.require_server()
    else:
        server = choose_server(one for one in node.servers if one.port == server.port) or server
    deployment = [one for one in session.fleet.servers() if one.launch_id == server.launch_id]
    if not any(one.present or one.awaits_dismissal for one in deployment):
        raise ServedeckError(f"{server.label} is not running.")
    plan = await plan_stop(session.fleet, [server], session.drafts.of_server(server).profile)
    if not any(one.present for one in plan.stops):
        if was_shown_running:
            raise ServedeckError(f"{server.label} has failed meanwhile. Press X again to dismiss it.")
        await execution.stop(session.fleet, plan, lambda step: None)
        app.say(f"Dismissed {server.label}, which had failed. Its run stays on the Runs pane.")
    elif await _confirm(app, plan):
        with app.working("stopping") as job:
            job.subject = subject
            job.outlives_console = plan.is_on_one_node
            await execution.stop(session.fleet, plan, app.jobs.progress)
        app.say(f"Stopped {server.label}: processes gone, port free.", "good")
