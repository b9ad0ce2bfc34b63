"""Comparing runs, and staging one again."""

from typing import TYPE_CHECKING

from servedeck.backends.nodes.node import Node
from servedeck.backends.operations import staging
from servedeck.backends.operations.choosing import choose_server
from servedeck.backends.operations.draft import Draft, draft_of_record
from servedeck.backends.runs.diff import Diff, diff_named, diff_runs
from servedeck.backends.runs.lookup import open_run, server_of
from servedeck.backends.runs.run import Run
from servedeck.profiles.errors import ServedeckError
from servedeck.tui.actions.copying import save_and_copy
from servedeck.tui.actions.profiles import open_draft
from servedeck.tui.panes.pane import REPORT_WIDTH
from servedeck.tui.render.diff import diff_lines
from servedeck.tui.session import Session

if TYPE_CHECKING:
    from servedeck.tui.app import Console


def staging_key(app: "Console", what: str) -> dict[str, str]:
    return {} if app.session.fleet.readonly else {"u": f"stage {what}"}


def _show_own_profile(session: Session, run: Run) -> Draft:
    """The view goes to the run's own server or profile, since that is what R must then restart."""
    if run.stored.record is None:
        raise ServedeckError(f"The record of run {run.number} is damaged.")
    node = session.fleet.node(run.node)
    of = server_of(run)
    server = choose_server(one for one in node.servers if of.includes(one.record, one.port))
    opened = session.drafts.find_opened(node.name, run.name)
    if server and not (opened and opened is session.opened):
        session.show_server(server)
        return session.drafts.of_server(server)
    opened = opened or open_draft(session, draft_of_record(session.fleet, run.record, node.name), node.name)
    if not (opened.draft.on or run.record.role):  # a deployment's profile names its own nodes
        opened.draft.on = node.name
    session.show_opened(opened)
    return opened.draft


def stage(app: "Console", run: Run) -> None:
    draft = _show_own_profile(app.session, run)
    draft.stage_run(run, app.session.fleet.node(run.node).hello.env)
    app.say(f"Staged run {run.number} on {app.session.title}. Press R to start it.", "good")


async def _last_good(session: Session) -> Run:
    good = await session.archive.find_last_good(session.server)
    if good is None:
        raise ServedeckError("This server has no earlier good run. Press D to compare with a log file.")
    return good


async def stage_last_good(app: "Console") -> None:
    stage(app, app.session.archive.last_good or await _last_good(app.session))


async def _show_diff(app: "Console", diff: Diff, first: Run | None = None) -> None:
    title = f"{diff.a.label} against {diff.b.label}"
    is_from_file = diff.a.requested is None and bool(diff.a.report.flags)
    keys = {"c": "copy"} | (staging_key(app, diff.a.label) if first or is_from_file else {})
    match await app.show(title, lambda width: diff_lines(diff, width), keys):
        case "c":
            await save_and_copy(app, title, diff_lines(diff, REPORT_WIDTH))
        case "u" if first:
            stage(app, first)
        case "u":
            draft = app.session.require_draft()
            if draft.engine is not diff.a.engine:
                raise ServedeckError(f"That log is not from {draft.engine.title}, so nothing was staged.")
            staging.stage_logged_flags(draft, diff)
            app.say("Staged the log's values. Some of them may be the engine's own choices.", "good")


async def compare(app: "Console", node: Node, first: int, second: int) -> None:
    a = await open_run(node, first)
    b = await open_run(node, second)
    await _show_diff(app, await diff_runs(app.session.fleet, a, b), a)


async def diff_last_good(app: "Console") -> None:
    session = app.session
    node = session.node
    runs = session.archive.run_list.runs
    latest = runs[0].number if session.opened and runs else session.require_server().run
    failure = session.rolled_back
    good = await _last_good(session)
    if failure and failure.node == good.node:
        latest = failure.run
    await compare(app, node, good.number, latest or good.number)


async def diff_other(app: "Console") -> None:
    session = app.session
    server = session.require_server()
    if not server.run:
        raise ServedeckError("This server has no run record to compare.")
    own = f"{server.node}/{server.run}"
    others = [
        one for one in [*session.deployment_servers, *session.fleet.servers()] if one.run and one.role != "router"
    ]
    choices = {f"{one.node}/{one.run}": f"{one.label} {one.role}" for one in others}
    choices.pop(own, None)
    other = await app.choose(f"Compare {own} with", {**choices, "typed": "a log file or a run, by name"})
    if other == "typed":
        other = await app.ask_text("A log file on this machine, or a run such as box1/41")
    if other:
        await _show_diff(app, await diff_named(session.fleet, other.strip(), own, server.node))
