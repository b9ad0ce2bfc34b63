"""Flags: the profile's value beside the running one."""

from typing import Any

from servedeck.backends.operations.flag_table import Setting
from servedeck.profiles.values import same_value, show_value
from servedeck.tui.render.text import Cell, Line, Span, dim, heading, table

WIDE = 130
_ORIGINS = {
    "staged": ("STAGED", "warn"),
    "profile": ("profile", "dim"),
    "pending": ("not running yet", "warn"),
    "wrapper": ("command", "dim"),
    "overridden": ("OVERRIDDEN", "bad"),
    "derived": ("engine", "accent"),
    "default": ("default", "dim"),
}


def _origin(setting: Setting, is_running: bool) -> Span:
    is_in_effect = setting.running is not None and same_value(setting.edit.value, setting.running)
    if setting.origin == "pending" and setting.edit.value is None:
        return "only running", "warn"
    if setting.origin == "staged" and is_in_effect:
        return ("running, unsaved" if is_running else "launched, unsaved"), "accent"
    return _ORIGINS[setting.origin]


def _value_cell(value: Any, longest: int, style: str) -> Span:
    text = show_value(value)
    if len(text) > longest:  # the end of a path says more
        text = f"…{text[1 - longest :]}" if text.startswith("/") else f"{text[: longest - 1]}…"
    return text, style


def settings_lines(settings: list[Setting], is_running: bool, width: int) -> list[Line]:
    """One long name or value does not take the room of all the others: the panel below has it whole."""
    origins = [_origin(setting, is_running) for setting in settings]
    is_wide = width >= WIDE
    room = (width * 3 // 4 if is_wide else width) - 7 - max((len(text) for text, _ in origins), default=0)
    longest_name = min(max((len(setting.edit.key) for setting in settings), default=0), max(8, room // 2))
    longest_value = max(6, (room - longest_name) // 2)
    rows: list[list[Cell]] = [heading("name", "profile", "running", "origin", "meaning" if is_wide else "")]
    for setting, origin in zip(settings, origins, strict=True):
        is_staged = setting.origin == "staged"
        name = _value_cell(
            setting.edit.key, longest_name, "dim" if setting.edit.value is None and not is_staged else ""
        )
        value = _value_cell(setting.edit.value, longest_value, "warn" if is_staged else "")
        meaning = dim(setting.help[:width] if is_wide else "")
        rows.append([name, value, _value_cell(setting.running, longest_value, ""), origin, meaning])
    return table(rows, "<<<<<", width, shrink=[4], gap=3 if is_wide else 2)


def explanation(setting: Setting) -> str:
    reason = setting.reason
    if reason is None:
        is_overridden = setting.origin == "overridden"
        return "The engine runs with another value than was given, and gave no reason." if is_overridden else ""
    override = reason.override or (f"{setting.edit.name}=…" if setting.origin == "derived" else "")
    text = f"{'Logged' if reason.logged else 'Inferred'}: {reason.text}"
    return f"{text} Override with {override}" if override else text
