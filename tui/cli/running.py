"""Runs a command's body against a fleet."""

import asyncio
import functools
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import click

from servedeck.backends.transports.early_start import start_local_agent
from servedeck.profiles.errors import InputError
from servedeck.tui.cli.prompts import TerminalPrompter
from servedeck.tui.cli.shared_options import ssh_option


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
