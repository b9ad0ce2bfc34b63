"""Questions on the terminal: a plan's confirmation, and what a login asks."""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

import click

from servedeck.profiles.errors import InputError, RefusedError
from servedeck.profiles.text import visible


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
