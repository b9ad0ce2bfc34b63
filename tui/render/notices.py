"""What the operator must know of a server before its figures: trouble, limits, holds, and what others are doing."""

from collections.abc import Sequence

from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.protocol.sharing import Presence
from servedeck.profiles.values import counted
from servedeck.tui.render.text import Line, Span, wrapped
from servedeck.tui.render.traffic import health_lines

MOST_NAMED = 4


def notice(text: str | None, width: int, style: str) -> list[Line]:
    lead: Span = (" · " if style == "dim" else " ! ", style)
    return wrapped(text or "", width, style, lead)


def presences_at(node: NodeState, server: Server | None) -> list[Presence]:
    return [one for one in node.presences if one.port is None or (server and one.concerns(server.port, server.name))]


def presence_text(presence: Presence) -> str:
    doings = [f"is running {presence.measuring}"] if presence.measuring else []
    if presence.staged:
        doings.append(f"has staged {counted(len(presence.staged), 'edit')}")
    return f"{presence.user} {' and '.join(doings)}"


def sharing_lines(node: NodeState, server: Server | None, width: int) -> list[Line]:
    rows = []
    if server and server.hold:
        rows += notice(f"It is {server.hold.describe(node.now, node.utc_offset)}", width, "warn")
    for presence in presences_at(node, server):
        names = f": {', '.join(presence.staged)}" if presence.staged else ""
        rows += notice(f"{presence_text(presence)}{names}.", width, "accent")
    return rows


def _peer_failure(peer: Server, in_view: Server) -> str:
    summary = peer.report.failure.summary if peer.report.failure else ""
    key = "s" if peer.node == in_view.node else "]"
    return f"The {peer.record.role or 'server'} on {peer.node}:{peer.port} failed. {summary} Press {key} to open it."


def node_notices(node: NodeState, width: int) -> list[Line]:
    error = f"{' '.join(node.error.split())} Press r to try again now." if node.error else ""
    return notice(error, width, "bad") + notice(node.disk_note, width, "bad")


def _sentence(note: str) -> str:
    return f"{note[0].upper()}{note[1:].rstrip('.')}."


def server_notices(server: Server, peers: Sequence[Server], is_stale: bool, width: int) -> list[Line]:
    rows = []
    for peer in peers:
        if peer.state == "failed" and peer.full_id != server.full_id:
            rows += notice(_peer_failure(peer, server), width, "bad")
    if not server.alive and server.processes and not server.reading.is_retried:
        left = ", ".join(f"{process.title} ({process.pid})" for process in server.processes[:MOST_NAMED])
        return rows + notice(f"Leftover processes: {left}. Press X to end them.", width, "warn")
    if not is_stale:
        rows += health_lines(server, width)
    is_explained = server.state == "stopped" or (server.state == "unknown" and server.is_in_trouble)
    if server.report.failure:
        is_explained = not (server.present or server.missed_its_rollback or server.reading.restarts)
    if server.note and not is_explained:
        rows += notice(_sentence(server.note), width, "dim" if server.state in ("ready", "starting") else "warn")
    return rows


def no_server_text(profile: str, port: int | None) -> str:
    if profile:
        return f"{profile} is not running. Press R to start it; the plan names any server that it replaces."
    if port:
        return f"No server is on port {port}. Press s for the node's next server, or 0 for all."
    return "No server here. Press o to serve one of this node's models, 0 for your saved profiles, or paste a command."


def story_lines(story: str, width: int) -> list[Line]:
    return wrapped(story, width, "accent", (" DEMO ", "key"))
