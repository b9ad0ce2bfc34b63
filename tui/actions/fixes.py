"""Staging a fix, on top of the launch that it is for."""

from typing import TYPE_CHECKING

from servedeck.backends.operations.draft import Draft, draft_of_record
from servedeck.backends.operations.staging import stage_fix
from servedeck.backends.protocol.report import Fix
from servedeck.backends.runs.failures import RolledBack
from servedeck.profiles.edits import parse_edit
from servedeck.profiles.values import counted
from servedeck.tui.session import Session

if TYPE_CHECKING:
    from servedeck.tui.app import Console


def stage(app: "Console", fix: Fix) -> None:
    session = app.session
    record = (session.rolled_back or session.require_server()).record
    draft, fixed = _drafts_for(session, session.rolled_back)
    own_keys = {edit.key for edit in draft.own_edits}
    stage_fix(fixed, fix, record.role)
    draft.become(fixed.profile)  # in one step, so that one undo gives back what was staged before
    if draft is not session.draft:
        session.use_draft(draft)

    if session.is_running and not session.staged_count:
        app.say(f"It is running with {', '.join(fix.edits)} already, so no restart is needed.", "good")
        return
    fixed_names = {draft.canonical(parse_edit(edit).name) for edit in fix.edits}
    others = {edit.key for edit, _ in draft.staged if draft.canonical(edit.name) not in fixed_names}
    more = f" and {counted(len(others), 'more edit')}" if others else ""
    if record.user != session.fleet.user and others - own_keys:
        more += f", {len(others - own_keys)} from {record.user}'s launch"
    verb = "restarts" if session.is_running else f"starts {draft.name or 'it'}"
    app.say(f"Staged. R {verb} with {', '.join(fix.edits)}{more}.", "good")


def _drafts_for(session: Session, failure: RolledBack | None) -> tuple[Draft, Draft]:
    """The draft that gets the fix, and a scratch one with all that the fix goes on top of."""
    in_view = session.require_draft()
    if failure is None:
        return in_view, in_view.copy()
    if kept := session.drafts.kept_after(failure):
        return kept, kept.copy()
    launched = draft_of_record(session.fleet, failure.record, failure.node)
    if not _is_same_profile(launched, in_view):
        return launched.copy(launched.saved), launched
    launched.stage(in_view.own_edits)
    return in_view, launched


def _is_same_profile(one: Draft, other: Draft) -> bool:
    return one.name == other.name and one.engine is other.engine
