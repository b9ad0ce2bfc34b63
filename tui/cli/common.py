"""What all commands share: options, output, confirmation and running against a fleet."""

import asyncio
import contextlib
import functools
import os
import shlex
import shutil
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from servedeck.backends.protocol.limits import DRAIN_S
from servedeck.backends.transports.early_start import start_local_agent
from servedeck.profiles.errors import InputError, RefusedError
from servedeck.profiles.text import json_text, visible
from servedeck.tui.cli.numbers import LONGEST_WAIT_S, FiniteRange

if TYPE_CHECKING:
    from servedeck.tui.render.look import Look
    from servedeck.tui.render.text import Line

F = TypeVar("F", bound=Callable[..., Any])
Draw = Callable[[int], "list[Line]"]

json_option = click.option(
    "--json", "as_json", is_flag=True, help="One JSON document on stdout; progress goes to stderr."
)
yes_option = click.option("--yes", "-y", is_flag=True, help="Confirm the plan without being asked.")
force_option = click.option(
    "--force", is_flag=True, help="Continue although checks have failed. Locks and safety rules still apply."
)
replace_option = click.option(
    "--replace", "may_replace", is_flag=True, help="Stop another engine server that is on the port."
)
ssh_option = click.option(
    "--ssh-config", type=click.Path(exists=True, dir_okay=False), help="Use this file in place of ~/.ssh/config."
)
on_option = click.option("--on", metavar="NODE", help="The node, in place of the profile's own.")
set_option = click.option(
    "--set", "edits", metavar="EDIT", multiple=True, help="FLAG=VALUE or env.NAME=VALUE. An empty value unsets it."
)
port_option = click.option(
    "--port", type=click.IntRange(1, 65535), help="The server's port, where the node has several."
)
node_argument = click.argument("node", required=False)
drain_option = click.option(
    "--drain",
    type=FiniteRange(0, LONGEST_WAIT_S),
    default=DRAIN_S,
    show_default=True,
    metavar="SECONDS",
    help="How long requests in flight may take to finish.",
)
profile_option = click.option("--profile", metavar="NAME", help="The server's profile, in place of its port.")
since_option = click.option(
    "--since", metavar="TIME", help="The start of the span: a duration ago (10m, 8h, 7d), 03:00, or an ISO time."
)
until_option = click.option("--until", metavar="TIME", help="The end of the span, in the same forms as --since.")


def _complete_profiles(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from servedeck.backends.nodes.fleet import Fleet

    return [name for name in Fleet().profiles.names() if name.startswith(typed) and name.isprintable()]


def profile_argument(name: str = "profile", required: bool = True) -> Callable[[F], F]:
    return click.argument(name, required=required, shell_complete=_complete_profiles)


def set_options_text(edits: Sequence[str]) -> str:
    """Edits as they are typed on a command line."""
    return " ".join(f"--set {shlex.quote(edit)}" for edit in edits)


def terminal_look(stream: Any) -> "Look":
    """Read before Textual starts, which takes NO_COLOR out of the environment."""
    from servedeck.tui.render.look import Look

    locale = os.environ.get("LC_ALL") or os.environ.get("LANG") or "UTF-8"
    unicode = "utf" in (stream.encoding or "").lower() and "utf" in locale.lower()
    colour = not os.environ.get("NO_COLOR") and stream.isatty()
    return Look(colour, unicode, os.environ.get("SERVEDECK_THEME") == "light")


def show(draw: Draw, err: bool = False) -> None:
    """Prints styled lines, drawn for the terminal's width."""
    stream = sys.stderr if err else sys.stdout
    look = terminal_look(stream)
    for row in draw(min(140, shutil.get_terminal_size((120, 24)).columns)):
        parts = []
        for text, style in row:
            shown = look.glyphs(visible(text.replace("\n", " ").replace("\t", "    ")), style)
            parts.append(look.style(style, None).render(shown) if look.colour else shown)
        click.echo("".join(parts).rstrip(), err=err)


def say(text: str) -> None:
    """Prints progress or a remark, on stderr."""
    with contextlib.suppress(OSError):  # the terminal may have closed under a restart that must be seen through
        click.echo(visible(text), err=True)


def emit_json(document: dict[str, Any]) -> None:
    click.echo(json_text(document))


def emit(as_json: bool, document: dict[str, Any], draw: Draw) -> None:
    """Prints a command's result, as JSON or as lines."""
    if as_json:
        emit_json(document)
    else:
        show(draw)


class SayIfNew:
    """Says a line only when it differs from the last one with the same key."""

    def __init__(self) -> None:
        self._last: dict[object, str] = {}

    def __call__(self, text: str, key: object = None) -> None:
        if self._last.get(key) != text:
            self._last[key] = text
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
            may_be_local = options.get("nodes") in ((), ("local",))  # its agent then starts while we import the rest
            early_agent = await start_local_agent() if may_be_local else None
            from servedeck.backends.nodes.fleet import Fleet

            try:
                fleet = Fleet(ssh_config=ssh_config, readonly=readonly)
            except InputError:
                if early_agent:
                    await early_agent.close()
                raise
            fleet.early_agent = early_agent
            async with fleet:
                fleet.prompter = TerminalPrompter() if sys.stdin.isatty() else None
                return await command(fleet, **options)

        try:
            sys.exit(asyncio.run(main()) or 0)
        except asyncio.CancelledError:  # by one of the signals of `cancel_on`
            raise KeyboardInterrupt from None

    return run


def require_run_or_server(run: int | None, port: int | None, profile: str | None) -> None:
    if run and (port or profile):
        raise click.UsageError("Give --run, or else --port or --profile.")
