"""Staging a fix, on top of the launch that it is for."""

from typing import TYPE_CHECKING

from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.staging import stage_fix
from servedeck.backends.protocol.report import Fix
from servedeck.backends.runs.failures import RolledBack
from servedeck.profiles.edits import parse_edit
from servedeck.tui.session import Session

if TYPE_CHECKING:
    from servedeck.tui.app import Console


def stage(app: "Console", fix: Fix) -> None:
    session = app.session
    server = session.require_server()
    failure = session.rolled_back
    if failure:
        brought_along = _stage_on_failed_launch(session, failure, fix)
    else:
        stage_fix(session.require_draft(), fix, server.record.role)
        brought_along = []
    draft = session.require_draft()
    fixed = {draft.canonical(parse_edit(edit).name) for edit in fix.edits}
    others = [edit.key for edit, _ in draft.staged if draft.canonical(edit.name) not in fixed]
    user = (failure or server).record.user
    theirs = [key for key in others if key in brought_along and user != session.fleet.user]
    named = [*(f"{user}'s {key}" for key in theirs), *(key for key in others if key not in theirs)]
    on_top = f", on top of {', '.join(named)}" if named else ""
    verb = f"starts {draft.name or 'it'}" if session.opened else "restarts"
    app.say(f"Staged. R {verb} with {', '.join(fix.edits)}{on_top}.", "good")


def _stage_on_failed_launch(session: Session, failure: RolledBack, fix: Fix) -> list[str]:
    """Returns the keys of the edits that come along from that launch."""
    failed = session.drafts.of_failure(failure)
    own = session.require_draft()
    if failed is own:
        stage_fix(own, fix, failure.record.role)
        return []
    brought_along = [edit.key for edit, _ in failed.staged]
    if _is_same_profile(failed, own):
        failed.stage(own.own_edits)
        stage_fix(failed, fix, failure.record.role)
        own.become(failed.profile)  # in one step, so that one undo gives back what was staged before
    else:
        stage_fix(failed, fix, failure.record.role)
        session.take_up(failed)
    return brought_along


def _is_same_profile(one: Draft, other: Draft) -> bool:
    return one.name == other.name and one.engine is other.engine
