"""What all commands share: options, output, confirmation and running against a fleet."""

import asyncio
import contextlib
import functools
import os
import shutil
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.state import Server
from servedeck.profiles.errors import InputError, RefusedError, ServedeckError
from servedeck.profiles.text import json_text, visible

if TYPE_CHECKING:
    from servedeck.tui.views.look import Look
    from servedeck.tui.views.text import Line

F = TypeVar("F", bound=Callable[..., Any])
Draw = Callable[[int], "list[Line]"]

json_option = click.option(
    "--json", "as_json", is_flag=True, help="One JSON document on stdout; progress goes to stderr."
)
yes_option = click.option("--yes", "-y", is_flag=True, help="Confirm the plan without being asked.")
force_option = click.option(
    "--force", is_flag=True, help="Go on in spite of failed checks; never past the lock or a safety rule."
)
ssh_option = click.option(
    "--ssh-config", type=click.Path(exists=True, dir_okay=False), help="Use this file in place of ~/.ssh/config."
)
on_option = click.option("--on", metavar="NODE", help="The node, in place of the profile's own.")
set_option = click.option(
    "--set", "edits", metavar="EDIT", multiple=True, help="FLAG=VALUE or env.NAME=VALUE; nothing after = unsets."
)
port_option = click.option(
    "--port", type=click.IntRange(1, 65535), help="The server's port, where the node has several."
)
profile_option = click.option("--profile", metavar="NAME", help="The server's profile, in place of its port.")


def _complete_profiles(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    return [name for name in Fleet().profiles.names() if name.startswith(typed) and name.isprintable()]


def profile_argument(name: str = "profile", required: bool = True) -> Callable[[F], F]:
    return click.argument(name, required=required, shell_complete=_complete_profiles)


def terminal_look(stream: Any) -> "Look":
    """Read before Textual starts, which takes NO_COLOR out of the environment."""
    from servedeck.tui.views.look import Look

    locale = next(filter(None, map(os.environ.get, ("LC_ALL", "LANG"))), "UTF-8")
    unicode = "utf" in (stream.encoding or "").lower() and "utf" in locale.lower()
    return Look(
        not os.environ.get("NO_COLOR") and stream.isatty(), unicode, os.environ.get("SERVEDECK_THEME") == "light"
    )


def show(draw: Draw, err: bool = False) -> None:
    stream = sys.stderr if err else sys.stdout
    look = terminal_look(stream)
    for row in draw(min(140, shutil.get_terminal_size((120, 24)).columns)):
        spans = [
            (look.glyphs(visible(text.replace("\n", " ").replace("\t", "    ")), style), style) for text, style in row
        ]
        text = "".join(look.style(style, None).render(text) if look.colour else text for text, style in spans)
        click.echo(text.rstrip(), err=err)


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have closed under a restart that must be seen through
        click.echo(visible(text), err=True)


def emit(as_json: bool, document: dict[str, Any], draw: Draw) -> None:
    if as_json:
        click.echo(json_text(document))
    else:
        show(draw)


class Changing:
    """Says a line only when it differs from the last."""

    def __init__(self) -> None:
        self.last: dict[object, str] = {}

    def __call__(self, text: str, key: object = None) -> None:
        if self.last.get(key) != text:
            self.last[key] = text
            say(text)


async def _in_thread(ask: Callable[[], Any]) -> Any:
    """Keeps the links alive while a person thinks. A daemon thread, so that Ctrl-C need not wait for the answer."""
    import threading

    loop = asyncio.get_running_loop()
    answer = loop.create_future()

    def wait() -> None:
        try:
            result = ask()
        except (click.Abort, EOFError):
            result = None
        loop.call_soon_threadsafe(answer.set_result, result)

    threading.Thread(target=wait, daemon=True).start()
    return await answer


async def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise InputError("There is no terminal to confirm the plan on. Nothing was changed.", "Add --yes.")
    if not await _in_thread(lambda: click.confirm(visible(question), err=True)):
        raise RefusedError("Not confirmed. Nothing was changed.")


class TerminalPrompter:
    def __init__(self) -> None:
        self.turn = asyncio.Lock()

    async def trust_host(self, host: str, fingerprint: str) -> bool:
        question = visible(f"The key of {host} is not known: {fingerprint}\nTrust it?")
        async with self.turn:
            return bool(await _in_thread(lambda: click.confirm(question, err=True)))

    async def ask(self, host: str, prompt: str, secret: bool) -> str | None:
        async with self.turn:
            answer = await _in_thread(
                lambda: click.prompt(visible(f"({host}) {prompt}"), hide_input=secret, prompt_suffix=" ", err=True)
            )
        return None if answer is None else str(answer)


def cancel_on(*signals: int) -> None:
    """Have these signals end the running command in order, as Ctrl-C does."""
    task = asyncio.current_task()
    assert task
    for number in signals:
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)


def with_fleet(command: Callable[..., Awaitable[int | None]]) -> Callable[..., None]:
    """Makes an async function of a fleet into a command's body. What it returns is the exit status."""

    @ssh_option
    @click.option("--readonly", is_flag=True, hidden=True)
    @functools.wraps(command)
    def run(ssh_config: str | None, readonly: bool, **options: Any) -> None:
        async def main() -> int | None:
            async with Fleet(ssh_config=ssh_config, readonly=readonly) as fleet:
                fleet.prompter = TerminalPrompter() if sys.stdin.isatty() else None
                return await command(fleet, **options)

        try:
            sys.exit(asyncio.run(main()) or 0)
        except asyncio.CancelledError:  # by one of the signals of `cancel_on`
            raise KeyboardInterrupt from None

    return run


async def one_node(fleet: Fleet, name: str | None) -> Node:
    names = fleet.expand([name or "local"])
    if len(names) != 1:
        raise InputError(f"{name} is a group; this command takes one node.", f"Choose from {', '.join(names)}.")
    return await fleet.connect(names[0])


async def matching_servers(fleet: Fleet, name: str | None, port: int | None, profile: str | None) -> list[Server]:
    """The one server or deployment that was asked for; a running one before one that has ended."""
    if port and profile:
        raise InputError("Give --port or --profile, not both.")
    saved = fleet.profiles.find(profile) if profile else None
    if saved and name is None:
        from servedeck.backends.operations.members import nodes_of

        nodes = await fleet.connect_all(nodes_of(saved.profile))
    else:
        nodes = [await one_node(fleet, name)]
    if port or profile:
        await asyncio.gather(*(node.recall(saved.name if saved else profile, port) for node in nodes))
    servers = [server for node in nodes for server in node.state.servers if port in (None, server.port)]
    if profile:
        # A supervised server has no record of its profile, so the profile's port stands for it.
        place = saved.profile.flags.get("port") if saved and saved.profile.stop_command else None
        servers = [
            s for s in servers if s.name == (saved.name if saved else profile) or (not s.name and s.port == place)
        ]
    present = [server for server in servers if server.present]
    staying = [
        server for server in present if not server.stop or server.stop.get("failed")
    ]  # in a restart, the new one
    found = staying or present or sorted(servers, key=lambda server: (server.awaits_dismissal, server.run or 0))[-1:]
    require_one_launch(found)
    return found


def require_one_launch(servers: list[Server]) -> None:
    if len({server.launch_id for server in servers}) > 1:
        labels = "; ".join(f"{server.label}, {server.state}" for server in servers)
        raise InputError(f"Several servers are there: {labels}.", "Choose with --port or --profile.")


def failures_beside(fleet: Fleet, servers: list[Server]) -> list[Server]:
    """The other servers that `status` lists on their nodes, as failed."""
    nodes = {server.node for server in servers if server.present}
    return [s for s in fleet.servers() if s.node in nodes and s.awaits_dismissal and s not in servers]


async def chosen_server(fleet: Fleet, name: str | None, port: int | None, profile: str | None) -> Server:
    servers = await matching_servers(fleet, name, port, profile)
    if not servers:
        which = f" on port {port}" if port else f" of profile {profile}" if profile else ""
        raise ServedeckError(f"{name or 'local'} has no server{which}.", "`servedeck status` shows what runs.")
    return servers[0]
