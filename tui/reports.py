"""Redacted reports: one for a bug tracker on `c`, and one after a crash."""

import platform
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.protocol.masking import mask_text
from servedeck.profiles import locations
from servedeck.profiles.errors import InputError
from servedeck.profiles.files import create_numbered
from servedeck.profiles.text import visible
from servedeck.tui.render.text import Line, as_text

if TYPE_CHECKING:
    from servedeck.backends.protocol.results import StoredResult


def markdown(title: str, lines: list[Line], simulated: bool) -> str:
    body = as_text(lines).strip("\n").replace("```", "'''")
    source = "servedeck (SIMULATED)" if simulated else "servedeck"
    return visible(mask_text(f"### {source}: `{title.replace('`', '')}`\n\n```text\n{body}\n```\n"))


async def save_report(
    fleet: Fleet, title: str, lines: list[Line], result: "StoredResult | None", copy: Callable[[str], None]
) -> str:
    """Says where it went. Whether a terminal took the copy cannot be known, so there is always a file."""
    from servedeck.backends.measure.export import export
    from servedeck.backends.operations.local_tools import copy_through_tmux

    folder = (fleet.config_dir.parent if fleet.simulated else locations.state_dir()) / "reports"
    text = markdown(title, lines, fleet.simulated)
    path = create_numbered(folder / f"{time.strftime('%Y%m%d-%H%M%S')}.md", text)
    saved = str(path)
    if result:
        for suffix in (".json", ".csv"):
            create_numbered(path.with_suffix(suffix), export(result, suffix))
        saved += " (and .json, .csv)"
    if not await copy_through_tmux(text):
        copy(text)
    return f"Saved {saved}; also offered to the clipboard."


def crash_message(error: BaseException) -> str:
    """The report has no local variables, which can hold environments and keys."""
    from importlib.metadata import version

    report = f"servedeck {version('servedeck')} on Python {platform.python_version()}, {platform.platform()}\n\n"
    report = mask_text(report + "".join(traceback.format_exception(error)).replace(str(Path.home()), "~"))
    path = locations.state_dir() / "crashes" / f"{time.strftime('%Y%m%d-%H%M%S')}.txt"
    try:
        path = create_numbered(path, visible(report))
    except InputError:
        return report
    return (
        f"servedeck hit a bug of its own ({type(error).__name__}). Servers "
        f"keep running.\nA redacted report is in {path}"
    )
