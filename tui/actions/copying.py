"""Saving a report or a command to a file, and offering it to the clipboard."""

from typing import TYPE_CHECKING

from servedeck.backends.protocol.results import StoredResult
from servedeck.tui.render.text import Line
from servedeck.tui.reports import markdown, save_report, save_text

if TYPE_CHECKING:
    from servedeck.tui.app import Console


async def save_and_copy(app: "Console", title: str, lines: list[Line], result: StoredResult | None = None) -> None:
    await save_and_copy_markdown(app, markdown(title, lines, app.session.fleet.simulated), result)


async def save_and_copy_markdown(app: "Console", text: str, result: StoredResult | None) -> None:
    """Whether a terminal took the copy cannot be known, so there is always a file."""
    saved = save_report(app.session.fleet, text, result)
    await app.offer_to_clipboard(text)
    app.say(f"Saved {saved}; also offered to the clipboard.")


async def copy_command(app: "Console", command: str, subject: str) -> None:
    """As one line, exactly as a shell needs it."""
    saved = save_text(app.session.fleet, command + "\n", ".sh")
    await app.offer_to_clipboard(command)
    app.say(f"The command of {subject} was offered to the clipboard, and is in {saved}")
