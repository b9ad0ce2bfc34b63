"""Puts a fix or a log's values into a draft, and saves a draft under a new name."""

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.deployments import deployment_of
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.importing import from_log
from servedeck.backends.operations.redaction import without_secrets
from servedeck.backends.operations.server_specs import nodes_of, port_of
from servedeck.backends.protocol.report import Fix
from servedeck.backends.protocol.states import Role
from servedeck.backends.runs.diff import Diff
from servedeck.backends.runs.lookup import mark_imported
from servedeck.profiles.edits import changes, parse_edit
from servedeck.profiles.errors import InputError
from servedeck.profiles.model import Profile
from servedeck.profiles.store import ProfileFile


def stage_fix(draft: Draft, fix: Fix, role: Role) -> None:
    """Stages a fix. In a deployment, only the role that failed gets it."""
    prefix = f"roles.{role}." if role else ""
    draft.stage([parse_edit(prefix + edit) for edit in fix.edits])


def stage_logged_flags(draft: Draft, diff: Diff) -> None:
    """The flags that differ get their values from the diff's first side, which is a log."""
    logged = from_log(diff.a.report, draft.catalog).profile.flags
    differing = {draft.canonical(one.name) for one in diff.differences if one.section == "flags"}
    kept = {name: value for name, value in draft.profile.flags.items() if draft.canonical(name) not in differing}
    taken = {name: value for name, value in logged.items() if name in differing}
    draft.become(draft.profile.model_copy(update={"flags": kept | taken}))


def _names_no_node(profile: Profile) -> bool:
    return not (profile.nodes or any(role.nodes for role in profile.roles.values()))


def node_for(profile: Profile, default: str) -> str:
    """The profile's first node, or `default` if it names none."""
    return default if _names_no_node(profile) else nodes_of(profile)[0]


def open_on_node(draft: Draft, node: Node, server: Server | None) -> None:
    """Ties a draft to the node in view if it names none, and to `server` if that has its name and its address."""
    if _names_no_node(draft.profile):
        draft.on = node.name
    if server is None or server.address != (node_for(draft.profile, node.name), port_of(draft.profile)):
        return
    if server.record.adopted and server.owner.is_supervisor:
        node.follow_with(server, draft.profile.log_command)
    if server.name == draft.name:
        draft.replaces = server.address


def _secrets_in_clear(profile: Profile) -> list[str]:
    public = without_secrets(profile)
    commands = ("command", "stop_command", "log_command", "on_alert", "launcher")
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
        for one in await deployment_of(fleet, [server]):
            await mark_imported(fleet.node(one.node), one, name)
    file = draft.save_as(fleet.profiles, name)
    if server:
        draft.replaces = server.address
    return file
