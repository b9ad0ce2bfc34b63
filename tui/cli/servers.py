"""`check`, `down`, `wait` and `logs`."""

import asyncio
import contextlib
import functools

import click

from servedeck.backends.engines.reading.lines import plain
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import ServerId
from servedeck.backends.operations import choosing, execution
from servedeck.backends.operations.choosing import Selection
from servedeck.backends.operations.deployments import deployment_of
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.logs import offset_at, whole_log
from servedeck.backends.operations.outcomes import Outcome, wait_for_outcome, wait_until_health_is_known
from servedeck.backends.operations.planning import plan_stop, wait_for_steady_state
from servedeck.backends.operations.rollback_plans import plan_restart
from servedeck.backends.protocol.operations.watching import LogSource
from servedeck.backends.protocol.report import Report
from servedeck.backends.serving.spans import TypedSpan
from servedeck.tui.cli.launch_output import Narrator, approve, fix_lines, outcome_lines
from servedeck.tui.cli.numbers import FiniteRange
from servedeck.tui.cli.printing import emit, emit_json, say, show
from servedeck.tui.cli.running import with_fleet
from servedeck.tui.cli.shared_options import (
    drain_option,
    json_option,
    node_argument,
    on_option,
    port_option,
    profile_argument,
    profile_option,
    require_run_or_server,
    set_option,
    since_option,
    until_option,
    yes_option,
)
from servedeck.tui.render.plans import plan_lines


@click.command(short_help="Show a profile's plan and checks; change nothing.")
@profile_argument()
@on_option
@set_option
@json_option
@with_fleet
async def check(fleet: Fleet, profile: str, on: str | None, edits: tuple[str, ...], as_json: bool) -> int:
    """Show what `up PROFILE` would do and what its checks find. Exits 1 if one is an error.

    \b
      servedeck check big --set tp-size=4
    """
    plan = await plan_restart(fleet, Draft.of_file(fleet.profiles.load(profile), on, list(edits)))
    emit(as_json, plan.document(), lambda width: [*plan_lines(plan, width), *fix_lines(plan)])
    return 1 if plan.errors or plan.refusal else 0


@click.command(short_help="Stop a server and confirm that it is gone.")
@node_argument
@port_option
@profile_option
@drain_option
@yes_option
@json_option
@with_fleet
async def down(
    fleet: Fleet, node: str | None, port: int | None, profile: str | None, drain: float, yes: bool, as_json: bool
) -> None:
    """Stop a server with its whole deployment: its processes, its port and its GPU memory.

    \b
      servedeck down box1 --port 30000
      servedeck down --profile big --yes
    """
    selection = Selection(node, port, profile)
    for server in await choosing.servers_to_stop(fleet, selection):
        await wait_for_steady_state(fleet.node(server.node))  # a rollback may be about to take its place
    servers = await choosing.servers_to_stop(fleet, selection)
    if port and not any(server.present for server in servers):  # success would say that the port is free
        await execution.refuse_if_port_is_held(await choosing.one_node(fleet, node), port)
    if not any(server.present or server.awaits_dismissal for server in servers):
        others = "; ".join(server.label for server in fleet.servers() if server.alive)
        say(f"Nothing is running there. Left running: {others}." if others else "Nothing is running there.")
    if not servers:
        if profile:
            fleet.profiles.locate(profile)  # a name that nothing has is a typing mistake
        if as_json:
            stopped = Report("", state="stopped").document()
            emit_json({**stopped, "engine": None, "pid": None, "port": port, "run": None, "members": []})
        return
    saved = fleet.profiles.find(profile) if profile else None
    plan = await plan_stop(fleet, servers, saved.profile if saved else None, drain)
    is_running = any(server.present for server in plan.stops)
    if is_running:
        await approve(plan, yes, force=False, may_replace=True)
    outcome = await execution.stop(fleet, plan, say if is_running else lambda step: None)
    for server in plan.stops:
        if server.awaits_dismissal and not server.present:
            say(f"Dismissed {server.label}, which `status` no longer lists.")
    if as_json:
        emit_json(outcome.document())
    elif is_running or outcome.lead.state != "failed":
        show(functools.partial(outcome_lines, outcome))


@click.command(short_help="Wait until a server is ready.")
@node_argument
@port_option
@profile_option
@click.option("--timeout", type=FiniteRange(0), metavar="SECONDS", help="Give up after this long. The launch goes on.")
@json_option
@with_fleet
async def wait(
    fleet: Fleet, node: str | None, port: int | None, profile: str | None, timeout: float | None, as_json: bool
) -> int:
    """Wait until a server has answered a real request. Exits 1 if it fails or is stalled, or the time runs out.

    \b
      servedeck wait box1 --timeout 900
    """
    selection = Selection(node, port, profile)
    awaited: list[ServerId] = []
    with contextlib.suppress(TimeoutError):
        await choosing.selected_servers(fleet, selection)  # connecting does not count against the time
        async with asyncio.timeout(timeout):
            while timeout and not await choosing.selected_servers(fleet, selection):
                await asyncio.sleep(0.3)
            chosen = await choosing.server_to_wait_for(fleet, selection)
            awaited = [server.full_id for server in await deployment_of(fleet, [chosen])]
            await wait_for_outcome(fleet, awaited, Narrator(fleet).on_progress)
            await wait_until_health_is_known(fleet, awaited)
    outcome = Outcome(fleet.find(awaited) or [await choosing.selected_server(fleet, selection)])
    emit(as_json, outcome.document(), lambda width: outcome_lines(outcome, width))
    for server in outcome.servers:
        if server.serving and server.serving.health == "stalled" and server.state != "failed":
            say(f"servedeck: {server.trouble}")
            return 1
        if server.serving and server.serving.is_in_doubt:
            say(f"servedeck: after {timeout or 0:g} s, {server.label} is making no progress on its requests.")
            return 1
    if outcome.lead.state == "unknown" and outcome.lead.status.unproved:
        say(f"servedeck: whether it is ready cannot be known: {outcome.lead.note}.")
    elif outcome.lead.state in ("starting", "unknown"):
        say(f"servedeck: not ready after {timeout or 0:g} s. The launch goes on.")
    return 0 if outcome.ready else 1


@click.command(short_help="Print a server's log.")
@node_argument
@port_option
@profile_option
@click.option("--run", "number", type=click.IntRange(1), help="A past run's log.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the server ends.")
@since_option
@until_option
@json_option
@with_fleet
async def logs(
    fleet: Fleet,
    node: str | None,
    port: int | None,
    profile: str | None,
    number: int | None,
    follow: bool,
    since: str | None,
    until: str | None,
    as_json: bool,
) -> None:
    """Print a server's whole log, with secrets masked and terminal escapes removed.

    \b
      servedeck logs box1 -f
      servedeck logs --run 41 --since 03:00 --until 03:10
    """
    if follow and as_json:
        raise click.UsageError("--json gives one document, so it cannot go with --follow.")
    if follow and until:
        raise click.UsageError("--until cannot go with --follow.")
    require_run_or_server(number, port, profile)
    if number:
        source_node = await choosing.one_node(fleet, node)
        source = LogSource(run=number)
    else:
        server = await choosing.selected_server(fleet, Selection(node, port, profile))
        source_node = fleet.node(server.node)
        source = LogSource(server.id, server.run)
        saved = fleet.profiles.find(profile) if profile else None
        if saved and not server.has_log:
            await source_node.follow_until_quiet(server, saved.profile.log_command)
    first, last = TypedSpan(since, until).on_clock(source_node.now(), source_node.hello.utc_offset)
    start = 0 if first is None else await offset_at(source_node, source, first)
    end = None if last is None else await offset_at(source_node, source, last + 1)
    if end is not None and end <= start:
        say(f"Run {source.run or '-'} logged nothing in that time. `servedeck history` shows which run was there.")
    lines = []
    async for text in whole_log(source_node, source, follow, start, end):
        rows = [plain(row) for row in text.splitlines() if row]
        if as_json:
            lines += rows
        elif rows:
            click.echo("\n".join(rows))
    if as_json:
        emit_json({"node": source_node.name, "run": source.run, "lines": lines})
