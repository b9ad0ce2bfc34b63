"""Puts a fix, a past run or a log's values into a draft, and saves a draft under a new name."""

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.importing import from_log, from_record
from servedeck.backends.operations.planning import deployment_of
from servedeck.backends.operations.redaction import without_secrets
from servedeck.backends.operations.server_specs import nodes_of
from servedeck.backends.protocol.report import Fix
from servedeck.backends.protocol.states import Role
from servedeck.backends.runs.diff import Diff
from servedeck.backends.runs.history import mark_imported
from servedeck.backends.runs.run import Run
from servedeck.profiles.edits import changes, parse_edit
from servedeck.profiles.errors import InputError, ServedeckError
from servedeck.profiles.model import Profile
from servedeck.profiles.store import ProfileFile


def stage_fix(draft: Draft, fix: Fix, role: Role) -> None:
    """In a deployment, only the role that failed gets it."""
    prefix = f"roles.{role}." if role else ""
    draft.stage([parse_edit(prefix + edit) for edit in fix.edits])


def stage_run(node: Node, run: Run, draft: Draft | None) -> Draft:
    """Returns the draft that holds it, which is a new one where the run was another server's."""
    if run.stored.record is None:
        raise ServedeckError(f"The record of run {run.number} is damaged.")
    if draft is None or (run.name != draft.name and (node.name, run.port) != draft.replaces):
        draft = Draft(run.name, from_record(run.record, node.name, node.hello.env).profile, on=node.name)
    draft.stage_run(run, node.hello.env)
    return draft


def stage_logged_flags(draft: Draft, diff: Diff) -> None:
    """The flags that differ get their values from the diff's first side, which is a log."""
    logged = from_log(diff.a.report, draft.catalog).profile.flags
    differing = {draft.canonical(one.name) for one in diff.differences if one.section == "flags"}
    kept = {name: value for name, value in draft.profile.flags.items() if draft.canonical(name) not in differing}
    taken = {name: value for name, value in logged.items() if name in differing}
    draft.become(draft.profile.model_copy(update={"flags": kept | taken}))


def open_on_node(draft: Draft, node: Node, server: Server | None) -> None:
    """A profile that names no node is for this one. It stands for `server` if that has its name and its address."""
    nodes = nodes_of(draft.profile)
    draft.on = node.name if len(nodes) == 1 and not draft.profile.nodes else None
    port = draft.profile.flags.get("port", draft.engine.program.default_port)
    if server is None or server.node != (draft.on or nodes[0]) or server.port != port:
        return
    if server.record.supervisor:
        node.follow_with(server, draft.profile.log_command)
    if server.name == draft.name:
        draft.replaces = server.address


def _secrets_in_clear(profile: Profile) -> list[str]:
    public = without_secrets(profile)
    commands = ("command", "stop_command", "log_command", "on_alert")
    keys = [edit.key for edit, _ in changes(profile, public)]
    return keys + [key for key in commands if getattr(profile, key) != getattr(public, key)]


async def save_as(fleet: Fleet, draft: Draft, name: str, server: Server | None) -> ProfileFile:
    """Saves the draft as a new profile of this operator's. It still replaces `server`, whose secrets it gets."""
    fleet.profiles.path_of_new(name)
    draft.require_no_typed_secret()
    in_clear = _secrets_in_clear(draft.profile)
    if in_clear and not (server and server.run):
        raise InputError(
            f"Nothing was written, since the copy would lack {', '.join(in_clear)}. Secrets are never copied.",
            "Launch it first, so that the node keeps them.",
        )
    if server and not fleet.readonly:
        for member in await deployment_of(fleet, [server]):
            await mark_imported(fleet.node(member.node), member, name)
    file = draft.save_as(fleet.profiles, name)
    if server:
        draft.replaces = server.address
    return file
