"""What the keys do with a row of the table of experiments."""

from typing import TYPE_CHECKING

from servedeck.backends.measure import row_actions
from servedeck.backends.measure.table import Row, Table, edit_label
from servedeck.backends.measure.table_export import change_text
from servedeck.backends.nodes.node import Node
from servedeck.backends.protocol.results import AbResult
from servedeck.profiles.errors import ServedeckError
from servedeck.tui.actions import profiles, runs, trials
from servedeck.tui.actions.copying import copy_command
from servedeck.tui.render.answers import answers_lines

if TYPE_CHECKING:
    from servedeck.tui.app import Console


def _require_same_profile(app: "Console", table: Table) -> None:
    """A row's edits are against the profile as it was when the table was read."""
    if not table.is_for(trials.editable_draft(app.session).saved):
        raise ServedeckError("The profile has changed since the table was drawn. Check it, then try again.")


def stage(app: "Console", table: Table, row: Row) -> None:
    _require_same_profile(app, table)
    draft = app.session.require_draft()
    row_actions.stage_row(draft, row)
    app.say(f"Staged {row.label}. Press R to launch it.", "good")


async def keep(app: "Console", table: Table, row: Row) -> None:
    session = app.session
    _require_same_profile(app, table)
    draft = session.require_draft()
    row_actions.require_keepable(row, draft)
    if row.problem or table.is_behind_profile(row):
        reason = f"had {row.problem}" if row.problem else f"is behind the profile: {change_text(row)}"
        if not await app.confirm("Keep it anyway?", f"{row.label} {reason}.", {"y": "write it"}):
            return
    if draft.file is None:
        row_actions.stage_row(draft, row)
        await profiles.save(app)
    elif await profiles.may_write(app, draft):
        session.keep_draft(draft)
        file = row_actions.keep_row(session.fleet.profiles, draft, row)
        advice = "" if row.is_running else "Press R to launch it. "
        if staged := ", ".join(edit_label(edit) for edit, _ in draft.staged):
            advice = f"Still staged on top of it: {staged}. Press U to undo that. "
        app.say(f"{advice}Wrote {row.label} to {file.path}", "good")


async def confirm(app: "Console", table: Table, row: Row) -> None:
    _require_same_profile(app, table)
    draft = app.session.require_draft()
    trial = draft.copy(draft.saved)
    row_actions.stage_row(trial, row)
    await trials.confirm_trial(app, trial, allows_changed_answers=bool(row.accepted_by))


async def diff(app: "Console", node: Node, table: Table, row: Row) -> None:
    own = row.latest_run
    profile = table.profile_row.latest_run
    if row.is_profile:
        raise ServedeckError("That row is the profile. Highlight another to compare with it.")
    if own is None or profile is None:
        raise ServedeckError("The profile has not been launched as it is saved, so there is no run to compare with.")
    await runs.compare(app, node, profile.number, own.number)


async def copy(app: "Console", row: Row) -> None:
    if row.command is None:
        raise ServedeckError("The profile has not been launched as it is saved, so it has no command yet.")
    await copy_command(app, row.command, row.label)


async def show_answers(app: "Console", node: Node, row: Row, last: AbResult | None) -> None:
    answers = row.answers
    if answers is None:
        reason = "Run a trial, or press b while it runs and again while the profile does."
        if row.is_profile:
            reason = "The other rows are compared with it."
        raise ServedeckError(f"{row.label} has no answers to compare. {reason}")
    keys = {"y": "accept the change"} if row.has_changed_answers and not app.session.fleet.readonly else {}
    ask = app.confirm if keys else app.show
    if await ask(
        f"Answers with {row.label}", lambda width: answers_lines(answers, ("the profile", row.label), width), keys
    ):
        await row_actions.accept_answers(node, row, last)
        app.say(f"Accepted the changed answers of {row.label}. It can now rank as the best.", "good")
