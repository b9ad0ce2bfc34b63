"""`status` and `doctor`: one look at a node."""

import asyncio
from typing import TYPE_CHECKING

import click

from servedeck.profiles.errors import UnreachableError
from servedeck.tui.cli.printing import emit, say
from servedeck.tui.cli.running import with_fleet
from servedeck.tui.cli.shared_options import json_option, node_argument

if TYPE_CHECKING:  # these load while the agent starts, and the views not at all for `--json`
    from servedeck.backends.nodes.fleet import Fleet
    from servedeck.backends.nodes.node import Node
    from servedeck.backends.nodes.server import Server
    from servedeck.backends.nodes.state import NodeState
    from servedeck.tui.render.text import Line


def _server_lines(node: "NodeState", server: "Server", width: int) -> "list[Line]":
    from servedeck.backends.runs.time_left import time_left
    from servedeck.tui.render import launch, traffic
    from servedeck.tui.render.text import dim, duration, line, wrapped

    report = server.report
    elapsed = f" {duration(server.elapsed_s)}" if server.pid and server.elapsed_s is not None else ""
    pid = f"  pid {server.pid}" if server.pid else ""
    state = traffic.state_word(server)
    rows = [line(f" {server.label}  ", state, elapsed, dim(f"{pid}  {server.note}"))]
    rows += wrapped(server.owner_text, width, "dim")
    if server.hold:
        rows += wrapped(f"It is {server.hold.describe(node.now, node.utc_offset)}", width, "warn")
    if server.state == "ready":
        rows += traffic.health_lines(server, width)
        rows += launch.rate_lines(server)
        rows += traffic.traffic_lines(server, width)
    elif server.state == "starting":
        rows.append(launch.phases_of(server, width))
        rows += launch.progress_lines(server, time_left(server, ()), width)
    return [
        *rows,
        *launch.cause_section(report, width),
        *launch.fixes_section(report, width),
        *launch.hint_lines(report.hints, width),
    ]


def _node_lines(node: "NodeState", width: int) -> "list[Line]":
    from servedeck.tui.render import gpu_panel
    from servedeck.tui.render.text import line, rule, wrapped

    rows = [line((node.name, "strong"))]
    if node.error:
        return [*rows, line((" unreachable", "bad"))]
    rows += wrapped(node.disk_note or "", width, "bad")
    legend = gpu_panel.memory_legend(is_brief=width < 110) if node.gpus else []
    rows += [
        rule("GPU", width, *legend),
        *gpu_panel.gpu_rows(gpu_panel.GpuView((node,), None, has_whole_commands=True), width),
    ]
    for server in node.shown_servers:
        rows += [[], *_server_lines(node, server, width)]
    if not node.shown_servers:
        rows += wrapped("No server is running.", width, "dim")
    return rows


async def _read_state(node: "Node", check: bool) -> "NodeState":
    from servedeck.backends.nodes.one_look import look_for_trouble, look_once

    look = look_for_trouble if check else look_once
    state = await look(node, say)
    if any(server.state == "failed" for server in state.servers):
        from servedeck.backends.runs.failures import add_fixes_from_last_good

        await add_fixes_from_last_good(node)
    return node.state


@click.command(short_help="Show GPUs and servers, once.")
@click.argument("nodes", nargs=-1)
@click.option(
    "--check", is_flag=True, help="Exit 1 if a server has failed, is stalled or degraded, or does not answer."
)
@json_option
@with_fleet
async def status(fleet: "Fleet", nodes: tuple[str, ...], check: bool, as_json: bool) -> int:
    """Show the GPUs and servers of NODES, once. Exits 3 if a node is out of reach, after reporting the others.

    \b
      servedeck status box1 box2 --json
      servedeck status --check > /dev/null
    """
    chosen = [fleet.node(name) for name in fleet.expand(list(nodes))]
    states = await asyncio.gather(*(_read_state(node, check) for node in chosen))
    document = {"nodes": [state.document() for state in states]}
    emit(as_json, document, lambda width: [row for state in states for row in _node_lines(state, width)])
    errors = [state.error for state in states if state.error]
    for error in errors:
        say(f"servedeck: {error}")
    troubled = [server for state in states for server in state.servers if check and server.trouble]
    for server in troubled:
        say(f"servedeck: {server.trouble}")
    if errors:
        return UnreachableError.status
    return 1 if troubled else 0


@click.command(short_help="Say what works on a node and what is missing.")
@node_argument
@json_option
@with_fleet
async def doctor(fleet: "Fleet", node: str | None, as_json: bool) -> None:
    """Say what works on NODE and what is missing.

    \b
      servedeck doctor box1
    """
    from servedeck.backends.operations.choosing import one_node
    from servedeck.backends.operations.doctor import examine
    from servedeck.backends.protocol.codec import encode
    from servedeck.tui.render.text import wrapped

    findings = await examine(await one_node(fleet, node))

    def draw(width: int) -> "list[Line]":
        rows = []
        for finding in findings:
            verdict, style = ("ok", "good") if finding.ok else ("no", "warn")
            rows += wrapped(finding.detail, width, lead=(f" {verdict:<4}{finding.name:<14}", style))
        return rows

    emit(as_json, {"findings": encode(findings)}, draw)
