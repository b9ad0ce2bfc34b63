"""`status` and `doctor`: one look at a node."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

import click

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.state import NodeState, Server
from servedeck.profiles.errors import UnreachableError
from servedeck.tui.cli.common import emit, json_option, one_node, say, with_fleet

if TYPE_CHECKING:
    from servedeck.tui.views.text import Line

PATIENCE_S = 4


def _is_known(node: Node, server: Server) -> bool:
    watch = node.watches[server.id]
    growth = watch.seen.get("log_growth")
    if growth and growth["bytes_s"] is None:
        return False
    if server.state == "ready":
        traffic = server.report.traffic
        polled = watch.meter.polls or not watch.request()["routes"]
        return bool(watch.info_read and polled and not (traffic and traffic.total_tok_s is None))
    return server.settled and not (watch.is_being_asked and server.state in ("unknown", "starting"))


async def _look(node: Node) -> NodeState:
    with contextlib.suppress(UnreachableError, TimeoutError):
        await node.connected()
        await node.until(lambda state: all(_is_known(node, server) for server in state.servers), PATIENCE_S)
    return node.state


def _node_lines(node: NodeState, width: int) -> "list[Line]":
    from servedeck.tui.views import gpus, launch
    from servedeck.tui.views.text import STATE_STYLES, dim, duration, line, wrapped

    rows = [line((node.name, "strong"))]
    if node.error:
        return [*rows, line((" unreachable", "bad"))]
    rows += wrapped(node.disk_note or "", width, "bad")
    rows += gpus.gpu_section([node], width)
    for server in node.shown_servers:
        rows += [
            [],
            line(
                f" {server.label}  ",
                (server.state.upper(), STATE_STYLES[server.state]),
                f" {duration(server.elapsed_s)}" * bool(server.pid and server.elapsed_s is not None),
                dim(f"  pid {server.pid}" * bool(server.pid) + f"  {server.note}"),
            ),
        ]
        if server.state == "ready":
            rows += [[span for span in row if span[1] not in ("accent", "good")] for row in launch.serving(server, 0)]
        elif server.state == "starting":
            rows += [
                launch.phase_chain(server.report, server.phase_s, list(server.engine.log.landmarks), width),
                *launch.progress(server, None, width),
            ]
        rows += (
            launch.cause(server.report, width) + launch.fixes(server.report, width) + launch.hints(server.report, width)
        )
    return rows + wrapped("No server is running." * (not node.shown_servers), width, "dim")


@click.command(short_help="Show GPUs and servers, once.")
@click.argument("nodes", nargs=-1)
@json_option
@with_fleet
async def status(fleet: Fleet, nodes: tuple[str, ...], as_json: bool) -> int:
    """Show the GPUs and servers of NODES, once. Exits 3 if a node is out of reach, after reporting the others.

    \b
      servedeck status box1 box2 --json
    """
    states = await asyncio.gather(*(_look(node) for node in [fleet.node(name) for name in fleet.expand(list(nodes))]))
    emit(
        as_json,
        {"nodes": [state.document() for state in states]},
        lambda width: [row for s in states for row in _node_lines(s, width)],
    )
    for state in states:
        if state.error:
            say(f"servedeck: {state.error}")
    return UnreachableError.status * any(state.error for state in states)


@click.command(short_help="Say what works on a node and what is missing.")
@click.argument("node", required=False)
@json_option
@with_fleet
async def doctor(fleet: Fleet, node: str | None, as_json: bool) -> None:
    """Say what works on NODE and what is missing.

    \b
      servedeck doctor box1
    """
    from servedeck.backends.operations.doctor import examine
    from servedeck.tui.views.text import wrapped

    findings = await examine(await one_node(fleet, node))

    def draw(width: int) -> "list[Line]":
        leads = [
            (f" {'ok' if finding['ok'] else 'no':<4}{finding['name']:<14}", "good" if finding["ok"] else "warn")
            for finding in findings
        ]
        return [
            row
            for lead, finding in zip(leads, findings, strict=True)
            for row in wrapped(finding["detail"], width, lead=lead)
        ]

    emit(as_json, {"findings": findings}, draw)
