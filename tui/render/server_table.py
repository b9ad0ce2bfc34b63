"""The Servers pane's table: every server, every saved profile that is not running, and nodes that have neither."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from servedeck.backends.nodes.phase_names import PHASE_NAMES
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.protocol.cause_names import cause_name
from servedeck.tui.render.header import link_trouble
from servedeck.tui.render.live import model_of
from servedeck.tui.render.notices import presence_text, presences_at
from servedeck.tui.render.text import Cell, Line, Span, dim, figure, heading, joined, number_range, table
from servedeck.tui.render.traffic import milliseconds, state_word

WIDE = 130
MEDIUM = 70
_URGENCY = {"bad": 0, "warn": 1, "accent": 2, "good": 2}
_NOT_URGENT = 3


@dataclass(frozen=True)
class ServerRow:
    node: str
    state: Span
    profile: str = ""
    role: str = ""
    port: int | None = None
    is_server: bool = False
    model: str = ""
    gpus: str = ""
    tok_s: float | None = None
    queued: int | None = None
    ttft_ms: float | None = None
    note: Span = ("", "")

    @property
    def key(self) -> tuple[str, int | str | None]:
        return self.node, self.port if self.is_server else self.profile

    @property
    def urgency(self) -> int:
        """Lowest first. A note of trouble counts as much as a state that warns."""
        _, state_style = self.state
        _, note_style = self.note
        urgency = _URGENCY.get(state_style, _NOT_URGENT)
        return min(urgency, _URGENCY["warn"]) if note_style == "bad" else urgency

    def matches(self, text: str) -> bool:
        words = f"{self.node} {self.profile} {self.role} {self.model} {self.port or ''} {self.state[0]} {self.note[0]}"
        return all(word in words.lower() for word in text.lower().split())


def _highest_first(value: float | None) -> float:
    return math.inf if value is None else -value


ORDERS: dict[str, Callable[[ServerRow], Any]] = {
    "trouble first": lambda row: row.urgency,
    "by node": lambda row: row.node,
    "by profile": lambda row: (not row.profile, row.profile),
    "by model": lambda row: (not row.model, row.model.lower()),
    "by tok/s": lambda row: _highest_first(row.tok_s),
    "by queue": lambda row: _highest_first(row.queued),
    "by first token": lambda row: _highest_first(row.ttft_ms),
}


def _gpu_trouble(node: NodeState) -> str:
    return next((f"GPU {gpu.index}: {gpu.trouble}" for gpu in node.gpus if gpu.trouble), "")


def _note(node: NodeState, server: Server) -> Span:
    if server.report.cause and server.state == "failed":
        return cause_name(server.report.cause), "bad"
    if server.is_in_trouble and server.serving:
        return server.serving.reason, "warn"
    if trouble := _gpu_trouble(node):
        return trouble, "bad"
    held = f"held by {server.hold.user}" if server.hold else ""
    if sharing := joined(held, *map(presence_text, presences_at(node, server))):
        return sharing, "warn"
    if server.state == "starting":
        return dim(PHASE_NAMES[server.report.phase or "init"])
    return dim("" if server.state == "ready" else server.note)


def row_of_server(node: NodeState, server: Server) -> ServerRow:
    throughput = None if node.stale else server.report.throughput
    traffic = None if node.stale else server.traffic
    return ServerRow(
        node.name,
        link_trouble(node) or state_word(server),
        server.name,
        server.record.role,
        server.port,
        is_server=True,
        model=model_of(server),
        gpus=number_range([gpu.index for gpu in node.gpus_of(server)], ","),
        tok_s=throughput.total_tok_s if throughput else None,
        queued=throughput.queued if throughput else None,
        ttft_ms=traffic.ttft_ms.mean if traffic and traffic.ttft_ms else None,
        note=_note(node, server),
    )


def row_of_node(node: NodeState) -> ServerRow:
    state = link_trouble(node) or dim("connecting" if node.age_s is None else "no server")
    if node.error:
        return ServerRow(node.name, state, note=(node.error.split("\n")[0].partition(": ")[2], "bad"))
    if trouble := _gpu_trouble(node):
        return ServerRow(node.name, state, note=(trouble, "bad"))
    free = sum(not gpu.holders for gpu in node.gpus)
    return ServerRow(node.name, state, note=dim(f"{free} of {len(node.gpus)} GPUs are free" if node.gpus else ""))


def _cells(row: ServerRow) -> dict[str, Cell]:
    style = "" if row.is_server else "dim"
    return {
        "node": (row.node, "strong" if row.is_server else "dim"),
        "profile": (f"{row.profile} {row.role}".strip() or "-", style),
        "model": (row.model.rstrip("/").rpartition("/")[2] or "-", style),
        "port": (str(row.port or "-"), style),
        "state": row.state,
        "GPUs": (row.gpus or "-", style),
        "tok/s": (figure(row.tok_s), style),
        "queue": (figure(row.queued), "warn" if row.queued else style),
        "TTFT": (milliseconds(row.ttft_ms), style),
        "note": row.note,
    }


def server_table(rows: Sequence[ServerRow], width: int) -> list[Line]:
    names = ["node", "profile", "model", "port", "state", "GPUs", "tok/s", "queue", "TTFT", "note"]
    if width < MEDIUM:
        names = ["node", "profile", "state", "tok/s"]
    elif width < WIDE:
        names.remove("note")
    align = "".join(">" if name in ("port", "tok/s", "queue", "TTFT") else "<" for name in names)
    shrink = [position for position, name in enumerate(names) if name in ("node", "profile", "model", "note")]
    cells = [[by_name[name] for name in names] for by_name in map(_cells, rows)]
    return table([heading(*names), *cells], align, width, shrink, gap=3 if width >= WIDE else 2)
