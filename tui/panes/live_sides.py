"""The Live pane's side columns, on a wide screen."""

import os

from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.protocol.facts import CodeFacts
from servedeck.profiles.values import counted, show_value
from servedeck.tui.render import gpus, launch
from servedeck.tui.render.runs import outcome
from servedeck.tui.render.text import Cell, Line, dim, figure, length, line, rule, selected, size_text, table, wrapped
from servedeck.tui.session import Session

MOST_NODES, MOST_RUNS, MOST_FLAGS = 10, 5, 14


def left(session: Session, width: int) -> tuple[list[Line], list[NodeState]]:
    """The column, and the nodes in the order of its first rows."""
    position = session.nodes.index(session.node)
    run_list = session.archive.run_list
    server = session.server
    nodes = [
        node.state for node in session.nodes[max(0, min(position - 4, len(session.nodes) - MOST_NODES)) :][:MOST_NODES]
    ]
    listed = table([[node.name, gpus.node_status(node)] for node in nodes], "<<", width, shrink=[0])
    rows = [
        rule("Nodes", width),
        *(
            selected(row, width) if node.name == session.node.name else row
            for row, node in zip(listed, nodes, strict=True)
        ),
    ]
    if run_list.runs:
        runs: list[list[Cell]] = [
            [str(run.number), outcome(run), dim(figure(speed) if (speed := run_list.speed(run.number)) else "")]
            for run in run_list.runs[:MOST_RUNS]
        ]
        rows += [rule("Runs", width), *table(runs, "><>", width, shrink=[1])]
    if server and server.phase_s:
        earlier = session.last_good.summary.phase_s if session.last_good else {}
        rows += [rule("Launch times", width), *launch.phase_table(server, earlier, width)]
    return rows, nodes


def _flags(server: Server, width: int) -> list[Line]:
    engine, effective = server.engine, server.report.effective
    asked = engine.flags.settings(engine.requested(list(server.argv)))
    fields = [
        field
        for field in dict.fromkeys([*engine.flags.key_flags, *asked])
        if effective.get(field, asked.get(field)) is not None
    ]
    rows: list[list[Cell]] = [
        [
            field.replace("_", "-"),
            (_short(show_value(effective.get(field, asked.get(field)))), "" if field in asked else "accent"),
            dim("" if field in asked else "*"),
        ]
        for field in fields[:MOST_FLAGS]
    ]
    return (
        [rule("Flags", width, dim("* chosen by the engine")), *table(rows, "<<<", width, shrink=[1], gap=1)]
        if rows
        else []
    )


def key_flags(server: Server, width: int) -> list[Line]:
    """The same in one line, for a narrow screen."""
    settings = server.settings
    spans: Line = []
    for field in server.engine.flags.key_flags:
        pair = line(dim(f" {field.replace('_', '-')} "), f"{show_value(settings.get(field))} ")
        spans += pair if settings.get(field) is not None and length(spans + pair) <= width else []
    return [spans] if spans else []


def _short(value: str) -> str:
    return os.path.basename(value.rstrip("/")) if value.count("/") > 1 else value


def _local_edits(code: CodeFacts) -> str:
    if code.edited is None:
        return "unknown"
    return counted(len(code.edited), "file") if code.edited else "none"


def build(session: Session, width: int) -> list[Line]:
    code = session.run.facts.code if session.run else None
    if code is None:
        return []
    rows: list[list[Cell]] = [[dim(name), str(version)] for name, version in list(code.versions.items())[:5]]
    if code.revision:
        rows.append([dim("revision"), code.revision])
    if code.python:
        rows.append([dim("local edits"), _local_edits(code)])
    return [rule("Build", width), *table(rows, "<<", width, shrink=[1])]


def right(session: Session, width: int) -> list[Line]:
    server, archive = session.server, session.archive
    rows = _flags(server, width) + build(session, width) if server else []
    for comparison in archive.comparisons[:1]:
        rows += [
            rule("Last comparison", width),
            *wrapped(comparison.sides[-1], width, "accent")[:1],
            *wrapped(comparison.sentence or "interrupted", width)[:3],
        ]
    for probe in archive.probes[:1]:
        sizes = "  ".join(f"{size_text(row.bytes)} {figure(row.latency_us)} us" for row in probe.sizes[:2])
        rows += [
            rule("Allreduce", width, dim(f"{probe.backend}, {probe.world_size} ranks")),
            *wrapped(sizes or "failed", width),
        ]
    return rows
