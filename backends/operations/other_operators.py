"""What a plan says of other operators: their holds, what they are doing, and changes of theirs that it undoes."""

import itertools
from dataclasses import replace

from servedeck.backends.engines.checks import Problem
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.checks import warning
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.plans import Plan
from servedeck.backends.operations.wording import first_few
from servedeck.backends.protocol.operations.runs import FindRuns, RunFilter
from servedeck.backends.protocol.sharing import Presence, clock_time
from servedeck.backends.protocol.summary import Summary
from servedeck.backends.runs.run import FlagChange, Run
from servedeck.profiles.values import same_value

MOST_NAMED = 4
RUNS_LOOKED_AT = 12


def with_holds(fleet: Fleet, plan: Plan) -> Plan:
    """Adds others' holds as a refusal, and one's own as a note.

    A failed server on a launch's port is not among the stops, but may be held too.
    """
    in_its_way = [server for server in fleet.servers() if server.address in plan.addresses]
    refusals: dict[str, str] = {}
    notes: list[str] = []
    for server in (*plan.stops, *in_its_way):
        hold = server.hold
        if hold is None:
            continue
        state = fleet.node(server.node).state
        if hold.user != fleet.user:
            refusals.setdefault(hold.user, hold.refusal(server.label, server.node, state.now, state.utc_offset))
        elif not notes:
            until = clock_time(hold.until, state.now, state.utc_offset)
            outcome = "The hold stays." if plan.launches else "Stopping it ends the hold."
            notes.append(f"You hold {server.label} until {until}: {hold.reason.rstrip('.')}. {outcome}")
    return replace(plan, hold_refusal=" ".join(refusals.values()), notes=notes)


def presence_warnings(fleet: Fleet, stops: list[Server]) -> list[Problem]:
    messages = []
    for server in stops:
        for presence in fleet.node(server.node).state.presences:
            if server.alive and presence.concerns(server.port, server.name):
                messages += _presence_messages(presence, server, fleet.user)
    return [warning(None, message) for message in dict.fromkeys(messages)]


def _presence_messages(presence: Presence, server: Server, operator: str) -> list[str]:
    who = "Another console or command of yours" if presence.user == operator else presence.user
    where = server.label if presence.port else server.node
    messages = []
    if presence.measuring:
        messages.append(f"{who} is running {presence.measuring} on {where}.")
    if presence.staged:
        messages.append(f"{who} has edits staged for {where}: {first_few(list(presence.staged), MOST_NAMED)}.")
    return messages


async def undo_warnings(node: Node, draft: Draft, server: Server, planned: list[FlagChange]) -> list[Problem]:
    """Warns where the launch reverts another operator's change.

    `planned` is how it differs from the running `server`.
    """
    runs = await _runs_up_to(node, server) if planned else []
    staged = [edit.key for edit, _ in draft.staged]
    undone: dict[int, list[str]] = {}
    for change in planned:
        run, made = _run_that_changed(draft, runs, change)
        if run is None or not _is_by_another_operator(run, node):
            continue
        role = run.record.role
        was_an_edit = _is_edited(draft, run.record.edits, change.name, role)
        returns_to_profile = was_an_edit and not _is_edited(draft, staged, change.name, role)
        returns_to_earlier = made is not None and same_value(change.after, made.before)
        if change.after is None or returns_to_earlier or returns_to_profile:
            theirs = made or FlagChange(change.name, change.after, change.before)
            undone.setdefault(run.number, []).append(str(theirs))
    return [_undo_warning(node, run, undone[run.number]) for run in runs if run.number in undone]


def _run_that_changed(draft: Draft, runs: list[Run], change: FlagChange) -> tuple[Run | None, FlagChange | None]:
    """The run that gave a flag its present value, and that change. For the oldest run, the change is not known."""
    for run, earlier in itertools.pairwise(runs):
        for made in run.changes_since(earlier):
            if made.name == change.name:
                return run, made
    if runs and _is_edited(draft, runs[-1].record.edits, change.name, runs[-1].record.role):
        return runs[-1], None
    return None, None


async def _runs_up_to(node: Node, server: Server) -> list[Run]:
    """The server's run, then its earlier ones that came up. A launch that failed changed nothing that lasted."""
    if server.run is None:
        return []
    where = RunFilter(name=server.name, role=server.record.role) if server.name else RunFilter(port=server.port)
    own = await node.ask(FindRuns(node.salt, 1, server.run + 1, RunFilter()))
    earlier = await node.ask(FindRuns(node.salt, RUNS_LOOKED_AT, server.run, replace(where, came_up=True)))
    return [Run(node.name, stored, Summary("unknown")) for stored in (*own.runs, *earlier.runs) if stored.record]


def _is_edited(draft: Draft, edits: list[str], name: str, role: str) -> bool:
    keys = [edit.partition("=")[0].removeprefix(f"roles.{role}.") for edit in edits]
    return name in keys or draft.canonical(name) in map(draft.canonical, keys)


def _is_by_another_operator(run: Run, node: Node) -> bool:
    """A server that was started by hand has a Unix user in its record, so our login counts as us too."""
    own_names = (node.user, node.hello.login) if run.record.adopted else (node.user,)
    return bool(run.record.user) and run.record.user not in own_names


def _undo_warning(node: Node, run: Run, changes: list[str]) -> Problem:
    when = clock_time(run.record.started, node.now(), node.hello.utc_offset)
    return warning(
        None,
        f"This undoes what {run.record.user} changed in run {run.number}, at {when}: {first_few(changes, MOST_NAMED)}.",
    )
