"""The entry point. Commands are imported when they are called, so that each pays only for itself."""

import gc
import importlib
import os
import signal
import sys

import click

from servedeck.profiles.errors import ServedeckError
from servedeck.profiles.text import visible
from servedeck.tui.cli.commands import COMMANDS


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = COMMANDS.get(cmd_name)
        return getattr(importlib.import_module(f"servedeck.tui.cli.{module}"), cmd_name) if module else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Whatever is not a command opens the console."""
        is_command = args and args[0] in (*COMMANDS, "--help", "-h", "--version")
        return super().parse_args(ctx, args if is_command or ctx.resilient_parsing else ["console", *args])


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="servedeck", prog_name="servedeck")
def servedeck() -> None:
    """Watch, edit, restart and measure LLM inference servers.

    \b
      servedeck                  the console, on the configured nodes or this machine
      servedeck box1 box2        the console, on two SSH hosts
      servedeck demo             the console on simulated nodes; needs no GPU
      servedeck up big --set mem-fraction-static=0.88
      servedeck explain server.log

    A NODE is local, a configured name, an SSH alias, user@host, ssh://user@host:port or an http(s) URL.
    Exit status: 0 done, 1 failed, 2 bad input, 3 node unreachable, 4 refused.

    \b
    Completion: eval "$(_SERVEDECK_COMPLETE=bash_source servedeck)", or zsh_source or fish_source.
    """


def _complain(message: str) -> None:
    from servedeck.backends.protocol.masking import mask_text

    click.echo(visible(mask_text(message)), err=True)


def _usage_message(error: click.ClickException) -> str:
    """As click would print it. Its own printing passes on whatever a file's name holds."""
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        return error.format_message()
    message = f"Error: {error.format_message()}"
    if isinstance(error, click.UsageError) and error.ctx:
        return f"{error.ctx.get_usage()}\nTry '{error.ctx.command_path} --help' for help.\n\n{message}"
    return message


def main() -> None:
    gc.set_threshold(20_000)  # imports make many objects and no garbage
    for stream in (sys.stdout, sys.stderr):
        if stream and hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    try:
        servedeck.main(prog_name="servedeck", standalone_mode=False)
    except ServedeckError as error:
        _complain(f"servedeck: {error}")
        sys.exit(error.status)
    except click.ClickException as error:
        _complain(_usage_message(error))
        sys.exit(2)
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted. A confirmed restart goes on by itself, and servers keep running.", err=True)
        sys.stdout.flush()
        os._exit(128 + signal.SIGINT)  # a prompt's thread may still hold stdin
    except Exception as error:
        from servedeck.tui.reports import crash_message

        _complain(crash_message(error))
        sys.exit(1)
