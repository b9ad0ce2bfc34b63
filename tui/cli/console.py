"""The two commands that open the console."""

import asyncio
import gc
import io
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any

import click

from servedeck.backends.nodes.fleet import Fleet
from servedeck.profiles.errors import InputError
from servedeck.tui.cli.common import show, since_option, ssh_option, terminal_look, until_option

Opening = Callable[[], Coroutine[Any, Any, None]]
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


class _Terminal(io.FileIO):
    """Textual's writer dies of a terminal that has closed, and the app then waits for it for ever."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


async def _run(fleet: Fleet, names: list[str], no_mouse: bool, opening: Opening | None = None) -> None:
    look = terminal_look(sys.stdout)
    first = fleet.node(names[0])
    if first.spec.link == "local":  # it asks no questions, so its agent can start while Textual is loaded
        await first.start_agent()
    from servedeck.tui.app import Console

    screen = io.BufferedWriter(_Terminal(sys.stderr.fileno(), "w", closefd=False))
    sys.__stderr__ = io.TextIOWrapper(screen, sys.stderr.encoding, "replace")  # type: ignore[misc]
    app = Console(fleet, names, look, opening)
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda *_: app.exit())
    gc.freeze()  # what is loaded by now lives as long as the console, and need not be scanned again
    await app.run_async(mouse=not no_mouse)
    if app.crash:
        raise app.crash


@click.command(short_help="Open the console (the default).")
@click.argument("nodes", nargs=-1)
@click.option("--readonly", is_flag=True, help="Watch only: nothing can be started, stopped, measured or written.")
@mouse_option
@ssh_option
def console(nodes: tuple[str, ...], readonly: bool, no_mouse: bool, ssh_config: str | None) -> None:
    """Open the console on NODES: by default the configured ones, else this machine.

    \b
      servedeck box1 box2
      servedeck --readonly ops@gpu7
    """
    fleet = Fleet(ssh_config=ssh_config, readonly=readonly)
    names = [fleet.node(name).name for name in fleet.expand(list(nodes))]
    _require_terminal(nodes)
    asyncio.run(_run(fleet, names, no_mouse))


@click.command(short_help="Open the console on simulated nodes.")
@mouse_option
@click.option("--history", is_flag=True, help="Print a simulated server's last day, as `history` would, and end.")
@since_option
@until_option
def demo(no_mouse: bool, history: bool, since: str | None, until: str | None) -> None:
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
        asyncio.run(_run(world.fleet, world.fleet.expand([]), no_mouse, world.open_scenes))
