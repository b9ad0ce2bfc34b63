"""The options and arguments that several commands take."""

import shlex
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from servedeck.backends.protocol.limits import DRAIN_S
from servedeck.tui.cli.numbers import LONGEST_WAIT_S, FiniteRange

F = TypeVar("F", bound=Callable[..., Any])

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


def require_run_or_server(run: int | None, port: int | None, profile: str | None) -> None:
    if run and (port or profile):
        raise click.UsageError("Give --run, or else --port or --profile.")
