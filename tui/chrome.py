"""The lines around every pane: the header, the tabs, the activity line and the footer."""

from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.protocol.readings import Activity
from servedeck.tui.actions import ACTIONS, PANES, Action, key_name
from servedeck.tui.dialogs import key_hints
from servedeck.tui.host import Job
from servedeck.tui.render.gpus import node_status
from servedeck.tui.render.text import (
    Cell,
    Line,
    clock,
    dim,
    duration,
    ends,
    length,
    line,
    meter,
    rule,
    table,
)
from servedeck.tui.render.traffic import state_word


def header(node: NodeState, server: Server | None, nodes: list[NodeState], flags: list[str], width: int) -> Line:
    left = line((f" {node.name}", "strong"))
    if server:
        word, style = state_word(server)
        state = f"{word} after" if server.state == "failed" else word
        is_timed = server.elapsed_s is not None and server.state != "stopped" and server.health in (None, "ok")
        what = [
            server.name or f"{server.engine.name}:{server.port}",
            server.record.role,
            f"run {server.run}" * bool(server.run),
        ]
        left += line(f"  {' '.join(filter(None, what))}", (f"  {state}", "dim" if node.stale else style))
        left += line(f" {duration(server.elapsed_s)}" if is_timed else "")
        if server.record.user and width >= 100:
            left += line(dim(f"  by {server.record.user}"))
    fresh = sum(other.age_s is not None and not other.stale for other in nodes)
    link = node_status(node) if node.stale or node.age_s is None else dim(f"{node.link} ok")
    right = line(*[(f"{flag}  ", "warn") for flag in flags], link, " ")
    if len(nodes) > 1:
        right = line(
            *right[:-1] if link[1] != "dim" or width >= 100 else right[:-2],
            (f"  {fresh}/{len(nodes)} fresh ", "dim" if fresh == len(nodes) else "warn"),
        )
    return ends(left, right, width)


def tab_labels(width: int) -> list[str]:
    return [f" {number} {name} " if width >= 62 else f" {number} " for number, name in enumerate(PANES, 1)]


def tabs(current: str, staged: int, width: int) -> Line:
    labels = [
        (label, "key+selected" if name == current else "dim")
        for label, name in zip(tab_labels(width), PANES, strict=True)
    ]
    return ends(labels, line((f"staged edits: {staged} ", "warn" if staged else "dim")), width)


def activity_line(entry: Activity, utc_offset: int) -> Line:
    return line(dim(f" {clock(entry.time, utc_offset)} "), f"{entry.user} {entry.text}")


def job_line(job: Job) -> Line:
    progress = [(" ", ""), *meter(job.done / job.total, 10), (f" {job.done}/{job.total}", "")] if job.total else []
    return line((f" ▸ {job.title} on {job.node}", "accent"), *progress, f"  {job.text}")


def footer(actions: list[Action], width: int) -> Line:
    always = key_hints({"?": "help", "q": "quit"})
    hints: Line = []
    for action in actions:
        hint = key_hints({key_name(action.key): action.label})
        hints += hint if length(hints + hint + always) <= width else []
    return hints + always


def help_lines(width: int, readonly: bool) -> list[Line]:
    everywhere: list[list[Cell]] = [
        [("1-6", "key"), "Panes"],
        [("j k", "key"), "Move; also the arrows, page keys and mouse wheel"],
    ]
    rows = []
    for pane in ("", *PANES):
        own: list[list[Cell]] = [
            [(key_name(a.key).ljust(5), "key"), a.help]
            for a in ACTIONS
            if a.pane == pane and not (readonly and a.changes)
        ]
        rows += [rule(pane or "Everywhere", width), *table(everywhere * (not pane) + own, "<<", width)] if own else []
    return rows
