"""What can be done with a row of the table: stage it, keep it in the profile, accept its answers, hide it."""

from dataclasses import replace

from servedeck.backends.measure import storing, verdicts
from servedeck.backends.measure.table import Row
from servedeck.backends.nodes.node import Node
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.setups import LAUNCH_KEYS
from servedeck.backends.protocol.operations.runs import AcceptAnswers, HideRuns
from servedeck.backends.protocol.results import AbResult
from servedeck.profiles.edits import apply_edits
from servedeck.profiles.errors import ServedeckError
from servedeck.profiles.store import ProfileFile, ProfileStore


def stage_row(draft: Draft, row: Row) -> None:
    """Stages exactly the row's set-up, replacing any staged edits. Secrets that the profile spells out are kept."""
    keys = {key: getattr(row.setup.profile, key) for key in LAUNCH_KEYS if f"other {key}" in row.other_differences}
    draft.become_whole(apply_edits(draft.saved.model_copy(update=keys), list(row.edits), draft.canonical))
    if row.edits:
        draft.secrets_from = [*reversed(row.runs), *draft.secrets_from]


def require_keepable(row: Row, saved: Draft) -> None:
    if row.is_profile:
        raise ServedeckError("That row is the profile as it is saved.")
    trial = saved.copy(saved.saved)
    stage_row(trial, row)
    if trial.profile == saved.saved:
        raise ServedeckError(f"That row is the profile itself, with {row.label}. No edit brings that back.")
    if not row.values:
        raise ServedeckError(f"{row.label} has no figure: {row.problem}.")
    if row.has_changed_answers:
        raise ServedeckError(f"The answers changed with {row.label}.", "Accept that first, with a or --accept.")


def keep_row(store: ProfileStore, draft: Draft, row: Row) -> ProfileFile:
    """Writes the row's set-up to the profile, and nothing else. The operator's own edits stay staged on top."""
    own_edits = draft.own_edits
    kept = draft.copy(draft.saved)
    stage_row(kept, row)
    file = kept.save(store)
    draft.reload()
    draft.become(apply_edits(draft.saved, own_edits, draft.canonical))
    return file


async def accept_answers(node: Node, row: Row, last: AbResult | None) -> None:
    """Accepts a row's changed answers. If they alone made the last comparison invalid, that is judged again."""
    if row.answers is None or row.answers.verdict != "changed":
        raise ServedeckError(f"No change of answers is known for {row.label}, so there is nothing to accept.")
    await node.ask(AcceptAnswers(row.runs))
    if last and last.finished and last.verdict == "invalid" and not last.failure:
        is_about_row = any(launch.side == last.best and launch.run in row.runs for launch in last.launches)
        if is_about_row and len(last.sides) == 2:
            await storing.store(node, verdicts.with_verdict(replace(last, allows_changed_answers=True)))


async def set_hidden(node: Node, row: Row, is_hidden: bool) -> None:
    if row.is_profile:
        raise ServedeckError("The profile's own row always stays.")
    await node.ask(HideRuns(row.runs, is_hidden))
