"""The line at the top of every pane: the server in view, and trouble anywhere else."""

from collections.abc import Sequence
from dataclasses import dataclass

from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.protocol.readings import URL_SERVER
from servedeck.tui.render.text import Line, Span, badge, dim, duration, left_and_right, length, line, rough_duration
from servedeck.tui.render.traffic import state_word

WIDE = 110


@dataclass(frozen=True)
class Header:
    node: NodeState
    server: Server | None
    profile: str
    """The name of the profile in view, where it has no server."""
    nodes: Sequence[NodeState]
    modes: Sequence[str]
    """Such as READ-ONLY."""
    news: Sequence[Span]
    """What has just happened to other servers. Each item is shown for a few seconds."""


def link_trouble(node: NodeState) -> Span | None:
    if node.stale:
        return f"STALE {rough_duration(node.age_s or 0)}", "warn"
    return ("UNREACHABLE", "bad") if node.error else None


def _short_name(server: Server, node: NodeState, node_in_view: str) -> str:
    """The shortest name that tells the server from the others."""
    if node.name == node_in_view:
        return server.record.role or server.name or f"port {server.port}"
    return node.name if len(node.shown_servers) < 2 else f"{node.name}:{server.port}"


def _troubles(nodes: Sequence[NodeState], node_in_view: str, in_view: Server | None) -> list[Span]:
    """The worst first. The server in view and its node's link are left out, since the header's left side has them."""
    found = []
    for node in nodes:
        if link := link_trouble(node):
            if node.name != node_in_view:
                found.append((f"{node.name} {link[0]}", link[1]))
            continue
        for server in node.servers:
            is_in_view = in_view is not None and server.full_id == in_view.full_id
            if (server.is_in_trouble or server.owes_an_answer) and not is_in_view:
                word, style = state_word(server)
                found.append((f"{_short_name(server, node, node_in_view)} {word}", style))
        if gpu := next((gpu for gpu in node.gpus if gpu.trouble), None):
            found.append((f"{node.name} GPU {gpu.index} FAULT", "bad"))
        if node.disk_note:
            found.append((f"{node.name} DISK FULL", "bad"))
    return sorted(found, key=lambda trouble: trouble[1] != "bad")


def _elapsed(server: Server) -> str:
    if server.elapsed_s is None or server.state == "stopped" or server.health not in (None, "ok"):
        return ""
    if server.state == "failed":
        return f"after {duration(server.elapsed_s)}"
    return rough_duration(server.elapsed_s) if server.state == "ready" else duration(server.elapsed_s)


def _unnamed(server: Server) -> str:
    return server.engine.title if server.id == URL_SERVER else f"{server.engine.title}:{server.port}"


def _subject(header: Header, width: int) -> Line:
    """A long name gives way to the state."""
    server = header.server
    name = line((f" {header.node.name}", "strong"))
    state: Line = []
    if server:
        run = f"run {server.run}" if server.run else ""
        words = [server.name or _unnamed(server), server.record.role, run]
        name += line(f"  {' '.join(filter(None, words))}")
        word, style = state_word(server)
        state = line(" ", badge(word, "dim" if header.node.stale else style))
    elif header.profile:
        name += line(f"  {header.profile}")
        state = line(" ", badge("NOT RUNNING", "dim"))
    if link := link_trouble(header.node):
        state += line(" ", badge(*link))
    if length(name + state) > width:
        return left_and_right(name, state, width)
    spans = name + state
    for detail in _details(header):
        if length([*spans, detail]) <= width:
            spans.append(detail)
    return spans


def _details(header: Header) -> list[Span]:
    server = header.server
    if server is None:
        return []
    details = [(f" {_elapsed(server)}", "")]
    if server.record.user:
        details.append(dim(f"  by {server.record.user}"))
    return details


def _connections(header: Header) -> Span:
    nodes = header.nodes
    connected = sum(node.age_s is not None and not node.stale for node in nodes)
    if len(nodes) > 1:
        return f"{connected} of {len(nodes)} nodes connected", "dim" if connected == len(nodes) else "warn"
    if connected:
        return dim(f"{header.node.link} ok")
    return dim("" if link_trouble(header.node) else "connecting")


def _end_of(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"…{text[1 - longest :]}"


def header_line(header: Header, width: int) -> Line:
    most = 3 if width >= WIDE else 1
    others = _troubles(header.nodes, header.node.name, header.server)
    others += header.news[: max(0, most - len(others))]
    right: Line = []
    if header.server and header.server.hold:
        right += line(badge(f"HELD by {header.server.hold.user}", "warn"), " ")
    for text, style in others[:most]:
        right += line(badge(_end_of(text, width // 2), style), " ")
    if len(others) > most:
        _, worst_style = others[most]
        right.append((f"+{len(others) - most} ", worst_style))
    right += [(f" {mode} ", "warn") for mode in header.modes]
    connections = line(" ", _connections(header), " ")
    if length(_subject(header, width)) + length(right + connections) < width:
        right += connections
    room = width - length(right) - 1
    if room < width // 4:  # on a very narrow screen the server in view comes first
        right = right[:2]
        room = width - length(right) - 1
    return left_and_right(_subject(header, room), right, width)
