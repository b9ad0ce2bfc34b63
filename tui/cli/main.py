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
    """The subcommands, each imported when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"servedeck.tui.cli.{COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Whatever is not a command opens the console."""
        is_command = bool(args) and args[0] in (*COMMANDS, "--help", "-h", "--version")
        if not is_command and not ctx.resilient_parsing:
            args = ["console", *args]
        return super().parse_args(ctx, args)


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


def _print_error(message: str) -> None:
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


def _drop_unread_output() -> None:
    """Python would complain on its way out, where the reader of a pipe has gone."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main() -> None:
    gc.set_threshold(200_000)  # imports make many objects and no garbage
    for stream in (sys.stdout, sys.stderr):
        if stream and hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    try:
        servedeck.main(prog_name="servedeck", standalone_mode=False)
    except ServedeckError as error:
        _print_error(f"servedeck: {error}")
        sys.exit(error.status)
    except click.ClickException as error:
        _print_error(_usage_message(error))
        sys.exit(2)
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted. Servers keep running, and any confirmed restart goes on by itself.", err=True)
        sys.stdout.flush()
        os._exit(128 + signal.SIGINT)  # a prompt's thread may still hold stdin
    except Exception as error:
        from servedeck.tui.reports import crash_message

        _print_error(crash_message(error))
        sys.exit(1)
    finally:
        _drop_unread_output()
        gc.freeze()  # or Python would search all that it has loaded for garbage, just before it exits
