"""`history` and `watch`."""

from pathlib import Path

import click

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations import choosing
from servedeck.backends.operations.choosing import Selection
from servedeck.backends.operations.exports import write_text_export
from servedeck.backends.serving import watching
from servedeck.backends.serving.history import EVERY_PERIOD, SHOWN_PERIODS, read_history
from servedeck.backends.serving.history_export import FORMATS, history_text
from servedeck.backends.serving.spans import TypedSpan
from servedeck.backends.serving.watching import Watched
from servedeck.tui.cli.export_option import export_option_for
from servedeck.tui.cli.printing import emit_json, say, show
from servedeck.tui.cli.running import with_fleet
from servedeck.tui.cli.shared_options import (
    json_option,
    node_argument,
    port_option,
    profile_option,
    require_run_or_server,
    since_option,
    until_option,
)
from servedeck.tui.render.history import history_lines


@click.command(short_help="Show a server's recorded traffic, GPUs and events.")
@node_argument
@port_option
@profile_option
@click.option("--run", "number", type=click.IntRange(1), help="One run, from its start.")
@since_option
@until_option
@export_option_for(FORMATS)
@json_option
@with_fleet
async def history(
    fleet: Fleet,
    node: str | None,
    port: int | None,
    profile: str | None,
    number: int | None,
    since: str | None,
    until: str | None,
    export: Path | None,
    as_json: bool,
) -> None:
    """Show what a server did, across its runs: by default over the last 24 hours. Times are the node's.

    \b
      servedeck history box1 --since 02:00 --until 05:00
      servedeck history --profile big --since 7d --export week.csv
    """
    require_run_or_server(number, port, profile)
    subject: Server | int = number or await watching.server_with_history(fleet, Selection(node, port, profile))
    source = fleet.node(subject.node) if isinstance(subject, Server) else await choosing.one_node(fleet, node)
    most_periods = EVERY_PERIOD if export else SHOWN_PERIODS
    file = fleet.profiles.find(profile) if profile else None
    name = file.name if file else profile
    found = await read_history(source, subject, TypedSpan(since, until), "" if port else name, most_periods)
    if export:
        write_text_export(export, history_text(found, export.suffix))
    if as_json:
        emit_json(found.document())
    else:
        show(lambda width: history_lines(found, width))
    if not found.periods:
        say("Nothing is recorded in that time. A keeper records a server while it is ready; `watch` gives it one.")


def _started_text(watched: Watched) -> str:
    label = watched.server.label
    text = f"A keeper now records {label}." if watched.has_changed else f"{label} has a keeper already."
    if watched.profile is None:
        return f"{text} For limits and on_alert, name a profile with --profile." if watched.has_changed else text
    profile = watched.profile.profile
    limits = ", ".join(f"{name} {value}" for name, value in profile.slo.model_dump(exclude_defaults=True).items())
    hook = f"runs {profile.on_alert[0]} for each alert" if profile.on_alert else "has no on_alert"
    slo = f"the limits {limits}" if limits else "no [slo]"
    text += f" From profile {watched.profile.name}, it has {slo} and {hook}."
    api = watched.server.engine.api
    if profile.slo.limits_times and not api.times_requests(watched.server.settings):
        text += f" Its times cannot be checked without the edit {api.metrics_edit}."
    return text


def _stopped_text(watched: Watched) -> str:
    if watched.has_changed:
        return f"{watched.server.label} is no longer recorded. It runs on, and its history stays."
    return f"{watched.server.label} was not being watched."


@click.command(short_help="Record a server that servedeck did not launch.")
@node_argument
@port_option
@profile_option
@click.option("--stop", is_flag=True, help="End the watch. The server runs on.")
@click.option("--test-alert", is_flag=True, help="Then run its on_alert once, with an event of kind `test`.")
@json_option
@with_fleet
async def watch(
    fleet: Fleet, node: str | None, port: int | None, profile: str | None, stop: bool, test_alert: bool, as_json: bool
) -> None:
    """Give a server a keeper, which records its history and raises its alerts with no console open.

    Limits and on_alert come from its profile. For a server that has a keeper, they are read again without a restart.

    \b
      servedeck watch box1 --port 30000
      servedeck watch --profile big --test-alert
    """
    if stop and test_alert:
        raise click.UsageError("Give --stop or --test-alert, not both.")
    selection = Selection(node, port, profile)
    documents = []
    for server in await watching.servers_to_watch(fleet, selection):
        watched = await (watching.stop_watch(fleet, server) if stop else watching.start_watch(fleet, server, selection))
        say(_stopped_text(watched) if stop else _started_text(watched))
        if test_alert:
            await watching.send_test_alert(fleet, server)
            say(f"on_alert ran on {server.node}, and exited with status 0.")
        place = {"node": server.node, "port": server.port, "run": server.run}
        documents.append({**place, "watched": not stop, "changed": watched.has_changed})
    if as_json:
        emit_json({"servers": documents})
