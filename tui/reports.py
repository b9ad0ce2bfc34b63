"""Redacted reports: one for a bug tracker on `c`, and one after a crash."""

import platform
import time
import traceback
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


def save_text(fleet: Fleet, text: str, suffix: str) -> Path:
    folder = (fleet.config_dir.parent if fleet.simulated else locations.state_dir()) / "reports"
    return create_numbered(folder / f"{time.strftime('%Y%m%d-%H%M%S')}{suffix}", text)


def save_report(fleet: Fleet, text: str, result: "StoredResult | None") -> str:
    """Returns where it went."""
    from servedeck.backends.measure.export import export

    path = save_text(fleet, text, ".md")
    if result is None:
        return str(path)
    for suffix in (".json", ".csv"):
        create_numbered(path.with_suffix(suffix), export(result, suffix))
    return f"{path} (and .json, .csv)"


def _crash_report(error: BaseException) -> str:
    """It has no local variables, which can hold environments and keys."""
    from importlib.metadata import version

    report = f"servedeck {version('servedeck')} on Python {platform.python_version()}, {platform.platform()}\n\n"
    return visible(mask_text(report + "".join(traceback.format_exception(error)).replace(str(Path.home()), "~")))


def _saved_crash_report(error: BaseException) -> Path | None:
    path = locations.state_dir() / "crashes" / f"{time.strftime('%Y%m%d-%H%M%S')}.txt"
    try:
        return create_numbered(path, _crash_report(error))
    except InputError:
        return None


def crash_message(error: BaseException) -> str:
    path = _saved_crash_report(error)
    if path is None:
        return _crash_report(error)
    bug = f"servedeck hit a bug of its own ({type(error).__name__})."
    return f"{bug} Servers keep running.\nA redacted report is in {path}"


def drawing_error_message(error: Exception) -> str:
    path = _saved_crash_report(error)
    report = f" A redacted report is in {path}" if path else ""
    return f"This cannot be drawn: servedeck hit a bug of its own ({type(error).__name__}).{report}"
