"""`check`, `down`, `wait` and `logs`."""

import asyncio
import contextlib
import sys

import click

from servedeck.backends.engines.reading.lines import plain
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.state import Server
from servedeck.backends.operations import deploy
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.logs import whole_log
from servedeck.backends.operations.plans import DRAIN_S, Plan, deployment_of, plan_launch, plan_stop
from servedeck.backends.protocol.report import Report
from servedeck.profiles.errors import RefusedError, ServedeckError
from servedeck.tui.cli import common
from servedeck.tui.cli.common import chosen_server, confirm, emit, say, show, with_fleet
from servedeck.tui.cli.numbers import LONGEST_WAIT_S, FiniteRange
from servedeck.tui.views import launch
from servedeck.tui.views.plans import plan_lines
from servedeck.tui.views.text import STATE_STYLES, Line, as_text, dim, line

drain_option = click.option(
    "--drain",
    type=FiniteRange(0, LONGEST_WAIT_S),
    default=DRAIN_S,
    show_default=True,
    metavar="SECONDS",
    help="How long requests in flight may take to finish.",
)
node_argument = click.argument("node", required=False)


class Narrator(common.Changing):
    """A line for each step of a launch."""

    def __init__(self, fleet: Fleet) -> None:
        super().__init__()
        self.fleet = fleet

    def watch(self, servers: list[Server]) -> None:
        for server in servers:
            report, node = server.report, self.fleet.node(server.node).state
            bar = (
                report.shards
                if report.phase == "weights"
                else report.capture
                if report.phase == "graph_capture"
                else None
            )
            text = (
                launch.PHASE_NAMES.get(report.phase or "", "starting") if server.state == "starting" else server.state
            )
            text += f" {bar.done}/{bar.total} {bar.size}".rstrip() if bar and server.state == "starting" else ""
            minutes = int((server.quiet_s or 0) // 60) if server.state == "starting" else 0
            if node.disk_note:
                self(f"{server.node}: {node.disk_note}", (server.node, "disk"))
            if node.stale:
                self(
                    f"{server.label}: the link is lost; the launch goes on, and so does this once it is back", server.id
                )
            elif minutes and self.last.get((server.id, "quiet")) != str(minutes):
                self.last[server.id, "quiet"] = str(minutes)
                say(as_text(launch.quiet(server, 120)))
            elif server.settled:
                self(
                    f"{server.label}: {text} {server.note * (server.state in ('starting', 'unknown'))}".rstrip(),
                    server.id,
                )


def outcome_lines(outcome: deploy.Outcome, width: int) -> list[Line]:
    rows = [
        line(
            f" {s.label}  ",
            (s.state.upper(), STATE_STYLES[s.state]),
            dim(f"  pid {s.pid}" * bool(s.alive and s.pid) + f"  {s.note}"),
        )
        for s in outcome.members
    ]
    lead = outcome.lead
    return rows + (
        launch.report_lines(lead.report, lead.phase_s, list(lead.engine.log.landmarks), width)
        if lead.state != "stopped"
        else []
    )


async def approve(plan: Plan, yes: bool, force: bool, may_replace: bool) -> None:
    show(lambda width: plan_lines(plan, width), err=True)
    if plan.refusal:
        raise RefusedError("Refused. Nothing was changed.")
    if plan.strangers and not may_replace and (yes or not sys.stdin.isatty()):
        raise RefusedError(
            f"{plan.strangers[0].label} is on that port and is not this profile's. Nothing was changed.",
            "Add --replace to stop it.",
        )
    if plan.errors and not force:
        raise ServedeckError("A check failed. Nothing was changed.", "Correct it, or add --force.")
    await confirm(f"{plan.verb.capitalize()}?", yes)


@click.command(short_help="Show a profile's plan and checks; change nothing.")
@common.profile_argument()
@common.on_option
@common.set_option
@common.json_option
@with_fleet
async def check(fleet: Fleet, profile: str, on: str | None, edits: tuple[str, ...], as_json: bool) -> int:
    """Show what `up PROFILE` would do and what its checks find. Exits 1 if one is an error.

    \b
      servedeck check big --set tp-size=4
    """
    plan = await plan_launch(fleet, Draft.of_file(fleet.profiles.load(profile), on, list(edits)))
    emit(as_json, plan.document(), lambda width: plan_lines(plan, width))
    return int(bool(plan.errors or plan.refusal))


@click.command(short_help="Stop a server and confirm that it is gone.")
@node_argument
@common.port_option
@common.profile_option
@drain_option
@common.yes_option
@common.json_option
@with_fleet
async def down(
    fleet: Fleet, node: str | None, port: int | None, profile: str | None, drain: float, yes: bool, as_json: bool
) -> None:
    """Stop a server with its whole deployment: its processes, its port and its GPU memory.

    \b
      servedeck down box1 --port 30000
      servedeck down --profile big --yes
    """
    servers = await common.matching_servers(fleet, node, port, profile)
    if not (port or profile):  # it may be the failed one that is meant
        common.require_one_launch([*servers, *common.failures_beside(fleet, servers)])
    if port and not any(server.present for server in servers):  # success would say that the port is free
        await deploy.refuse_stranger(await common.one_node(fleet, node), port)
    if not any(server.present or server.awaits_dismissal for server in servers):
        others = "; ".join(server.label for server in fleet.servers() if server.alive)
        say("Nothing is running there." + f" Left running: {others}." * bool(others))
        if profile and not servers:
            fleet.profiles.locate(profile)  # a name that nothing has is a typing mistake
    if not servers:
        nothing = {
            **Report("", state="stopped").document(),
            "engine": None,
            "pid": None,
            "port": port,
            "run": None,
            "members": [],
        }
        emit(as_json, nothing, lambda width: [])
        return
    saved = fleet.profiles.find(profile) if profile else None
    plan = await plan_stop(fleet, servers, saved.profile if saved else None, drain)
    is_running = any(server.present for server in plan.stops)
    if is_running:
        await approve(plan, yes, False, True)
    dismissed = [server for server in plan.stops if server.awaits_dismissal and not server.present]
    outcome = await deploy.stop(fleet, plan, say if is_running else lambda step: None)
    for server in dismissed:
        say(f"Dismissed {server.label}, which `status` no longer lists.")
    is_news = is_running or outcome.lead.state != "failed"
    emit(as_json, outcome.document(), lambda width: outcome_lines(outcome, width) if is_news else [])


@click.command(short_help="Wait until a server is ready.")
@node_argument
@common.port_option
@common.profile_option
@click.option("--timeout", type=FiniteRange(0), metavar="SECONDS", help="Give up waiting; the launch goes on.")
@common.json_option
@with_fleet
async def wait(
    fleet: Fleet, node: str | None, port: int | None, profile: str | None, timeout: float | None, as_json: bool
) -> int:
    """Wait until a server has answered a real request. Exits 1 if it fails or the time runs out.

    \b
      servedeck wait box1 --timeout 900
    """
    places: list[deploy.Place] = []
    with contextlib.suppress(TimeoutError):
        await common.matching_servers(fleet, node, port, profile)  # connecting does not count against the time
        async with asyncio.timeout(timeout):
            while timeout and not await common.matching_servers(fleet, node, port, profile):
                await asyncio.sleep(0.3)
            chosen = await chosen_server(fleet, node, port, profile)
            if not (port or profile):  # a later launch that has failed at once may be the one that is awaited
                later = [s for s in common.failures_beside(fleet, [chosen]) if (s.run or 0) > (chosen.run or 0)]
                common.require_one_launch([chosen, *later])
            members = await deployment_of(fleet, [chosen])
            places = [(server.node, server.id) for server in members]
            await deploy.settled(fleet, places, Narrator(fleet).watch)
    outcome = deploy.Outcome(deploy.find(fleet, places) or [await chosen_server(fleet, node, port, profile)])
    emit(as_json, outcome.document(), lambda width: outcome_lines(outcome, width))
    if outcome.lead.state == "unknown" and outcome.lead.unproved:
        say(f"servedeck: whether it is ready cannot be known: {outcome.lead.note}.")
    elif outcome.lead.state in ("starting", "unknown"):
        say(f"servedeck: not ready after {timeout or 0:g} s. The launch goes on.")
    return int(not outcome.ready)


@click.command(short_help="Print a server's log.")
@node_argument
@common.port_option
@common.profile_option
@click.option("--run", "number", type=click.IntRange(1), help="A past run's log.")
@click.option("--follow", "-f", is_flag=True, help="Go on until the server ends.")
@common.json_option
@with_fleet
async def logs(
    fleet: Fleet,
    node: str | None,
    port: int | None,
    profile: str | None,
    number: int | None,
    follow: bool,
    as_json: bool,
) -> None:
    """Print a server's whole log, with secrets masked and terminal escapes removed.

    \b
      servedeck logs box1 -f
      servedeck logs --run 41
    """
    if follow and as_json:
        raise click.UsageError("--json gives one document, so it cannot go with --follow.")
    server = None if number else await chosen_server(fleet, node, port, profile)
    source = fleet.node(server.node) if server else await common.one_node(fleet, node)
    if server and not server.has_log and profile and (saved := fleet.profiles.find(profile)):
        await source.follow_until_quiet(server, saved.profile.log_command)
    lines = []
    async for text in whole_log(
        source, {"server": server and server.id, "run": server.run if server else number}, follow
    ):
        rows = [plain(row) for row in text.replace("\r\n", "\n").replace("\r", "\n").splitlines() if row]
        if as_json:
            lines += rows
        elif rows:
            click.echo("\n".join(rows))
    if as_json:
        emit(True, {"node": source.name, "run": server.run if server else number, "lines": lines}, lambda width: [])
