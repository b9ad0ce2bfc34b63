"""`hold`."""

import click

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations.choosing import Selection, selected_server
from servedeck.backends.operations.holds import DEFAULT_HOLD_S, hold_server, release_hold
from servedeck.backends.protocol.codec import encode
from servedeck.profiles.durations import parse_duration
from servedeck.tui.cli.printing import emit
from servedeck.tui.cli.running import with_fleet
from servedeck.tui.cli.shared_options import json_option, port_option, profile_option
from servedeck.tui.render.text import wrapped


def _seconds(typed: str | None) -> float:
    seconds = DEFAULT_HOLD_S if typed is None else parse_duration(typed)
    if seconds is None:
        raise click.BadParameter("write it as 90s, 10m, 8h or 7d.", param_hint="--for")
    return seconds


def _node_and_reason(fleet: Fleet, words: tuple[str, ...]) -> tuple[str | None, str]:
    if len(words) > 2:
        raise click.UsageError("Put the reason in quotes.")
    if len(words) == 2:
        return words[0], words[1]
    if not words or words[0] in ("local", *fleet.expand([])):
        raise click.UsageError("Give a reason, or --release.")
    return None, words[0]


@click.command(short_help="Keep others from changing a server.")
@click.argument("words", nargs=-1, metavar="[NODE] REASON")
@port_option
@profile_option
@click.option(
    "--for", "duration", metavar="DURATION", help=f"How long, up to 7d.  [default: {DEFAULT_HOLD_S // 3600}h]"
)
@click.option("--release", is_flag=True, help="End the hold, whoever has it. That is logged under your name.")
@json_option
@with_fleet
async def hold(
    fleet: Fleet,
    words: tuple[str, ...],
    port: int | None,
    profile: str | None,
    duration: str | None,
    release: bool,
    as_json: bool,
) -> None:
    """Keep other operators from restarting or stopping a server, until the hold expires or anyone releases it.

    \b
      servedeck hold box1 "eval run for the release" --for 8h
      servedeck hold box1 --release
    """
    if release:
        if duration is not None or len(words) > 1:
            raise click.UsageError("--release takes neither a reason nor --for.")
        server = await selected_server(fleet, Selection(words[0] if words else None, port, profile))
        held = await release_hold(fleet, server)
        whose = "your" if held.user == fleet.user else f"{held.user}'s"
        text = f"Released {whose} hold on {server.label}: {held.reason}"
    else:
        node, reason = _node_and_reason(fleet, words)
        seconds = _seconds(duration)
        server = await selected_server(fleet, Selection(node, port, profile))
        held = await hold_server(fleet, server, reason, seconds)
        text = f"{server.label} is {held.describe(held.since, fleet.node(server.node).hello.utc_offset)}"
    document = {"node": server.node, "port": server.port, "run": server.run, "hold": encode(held), "released": release}
    emit(as_json, document, lambda width: wrapped(text, width))
