"""The two commands that open the console."""

import asyncio
import contextlib
import gc
import signal
import sys
from typing import Any

import click

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations.choosing import Selection
from servedeck.profiles.errors import InputError
from servedeck.tui.cli.numbers import FiniteRange
from servedeck.tui.cli.printing import show, terminal_look
from servedeck.tui.cli.shared_options import since_option, ssh_option, until_option

FIRST_SAMPLE_S = 0.2
LONGEST_SAMPLE_S = 2.5
"""Whatever the refresh, so that alerts and the steps of a restart do not wait long for a sample."""
refresh_option = click.option(
    "--refresh",
    type=FiniteRange(1, 60),
    metavar="SECONDS",
    help="Draw new figures only this often, for a poor link. Keys still answer at once.",
)
mouse_option = click.option("--no-mouse", is_flag=True, help="Leave the mouse to the terminal, for selecting text.")


def _require_terminal(names: tuple[str, ...]) -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        import difflib

        from servedeck.tui.cli.commands import COMMANDS

        close = difflib.get_close_matches(names[0], list(COMMANDS), n=1) if names else []
        advice = (
            f"Did you mean `servedeck {close[0]}`?" if close else "Use `servedeck status`, or `ssh -t` for a terminal."
        )
        raise InputError("The console needs a terminal.", advice)


async def _run(fleet: Fleet, names: list[str], no_mouse: bool, **options: Any) -> None:
    look = terminal_look(sys.stdout)
    first = fleet.node(names[0])
    if first.spec.link == "local":  # it asks no questions, so its agent can start while Textual is loaded
        await first.start_agent()
    from servedeck.tui.app import Console, Options
    from servedeck.tui.terminal import survive_closed_output

    if first.spec.link == "local":  # one frame with figures comes sooner than an empty one and then that
        with contextlib.suppress(TimeoutError):
            await first.until(lambda state: state.age_s is not None or state.error is not None, FIRST_SAMPLE_S)
    survive_closed_output()
    app = Console(fleet, names, Options(look, **options))
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda *_: app.exit())
    gc.freeze()  # what is loaded by now lives as long as the console, and need not be scanned again
    gc.set_threshold(20_000)
    await app.run_async(mouse=not no_mouse)
    if app.crash:
        raise app.crash


def _nodes_to_open(fleet: Fleet, nodes: tuple[str, ...], selection: Selection) -> list[str]:
    """With no node given, a profile's own are among them."""
    if selection.port and selection.profile:
        raise InputError("Give --port or --profile, not both.")
    names = fleet.expand(list(nodes))
    file = fleet.profiles.find(selection.profile) if selection.profile and not nodes else None
    if file and (file.profile.nodes or file.profile.roles):
        from servedeck.backends.operations.server_specs import nodes_of

        configured = names if fleet.config and fleet.config.nodes else []
        names = [*nodes_of(file.profile), *configured]
    return list(dict.fromkeys(fleet.node(name).name for name in names))


@click.command(short_help="Open the console (the default).")
@click.argument("nodes", nargs=-1)
@click.option("--profile", metavar="NAME", help="Open on this profile's server, in place of the one last shown.")
@click.option("--port", type=click.IntRange(1, 65535), help="Open on the server with this port.")
@click.option("--readonly", is_flag=True, help="Watch only: nothing can be started, stopped, measured or written.")
@refresh_option
@mouse_option
@ssh_option
def console(
    nodes: tuple[str, ...],
    profile: str | None,
    port: int | None,
    readonly: bool,
    refresh: float | None,
    no_mouse: bool,
    ssh_config: str | None,
) -> None:
    """Open the console on NODES: by default the configured ones, else this machine.

    \b
      servedeck box1 box2
      servedeck --profile big
      servedeck --readonly --refresh 5 ops@gpu7
    """
    fleet = Fleet(ssh_config=ssh_config, readonly=readonly)
    fleet.sample_s = min(refresh or fleet.sample_s, LONGEST_SAMPLE_S)
    selection = Selection(port=port, profile=profile)
    names = _nodes_to_open(fleet, nodes, selection)
    _require_terminal(nodes)
    asyncio.run(_run(fleet, names, no_mouse, selection=selection, refresh_s=refresh))


@click.command(short_help="Open the console on simulated nodes.")
@refresh_option
@mouse_option
@click.option("--history", is_flag=True, help="Print a simulated server's last day, as `history` would, and end.")
@since_option
@until_option
def demo(refresh: float | None, no_mouse: bool, history: bool, since: str | None, until: str | None) -> None:
    """Open the console on simulated nodes. It needs no GPU and leaves nothing behind."""
    from servedeck.backends.demo.world import World
    from servedeck.backends.serving.spans import TypedSpan
    from servedeck.tui.render.history import history_lines

    if (since or until) and not history:
        raise click.UsageError("--since and --until go with --history.")
    if history:
        with World() as world:
            night = asyncio.run(world.last_night(TypedSpan(since, until)))
        show(lambda width: history_lines(night, width))
        return
    _require_terminal(())
    with World() as world:
        names = world.fleet.expand([])
        asyncio.run(
            _run(world.fleet, names, no_mouse, refresh_s=refresh, opening=world.open_scenes, stories=world.stories)
        )
