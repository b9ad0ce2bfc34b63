"""Flags: the profile's value beside the running one."""

from servedeck.backends.operations.flag_table import Setting
from servedeck.profiles.values import same_value, show_value
from servedeck.tui.render.text import Cell, Line, Span, heading, table

_ORIGINS = {
    "staged": ("STAGED", "warn"),
    "profile": ("profile", "dim"),
    "pending": ("not running yet", "warn"),
    "wrapper": ("command", "dim"),
    "overridden": ("OVERRIDDEN", "bad"),
    "derived": ("engine", "accent"),
    "default": ("default", "dim"),
}


def _origin(setting: Setting) -> Span:
    applied = (
        setting.origin == "staged" and setting.running is not None and same_value(setting.edit.value, setting.running)
    )
    return ("running, unsaved", "accent") if applied else _ORIGINS[setting.origin]


def settings_lines(settings: list[Setting], width: int) -> list[Line]:
    rows: list[list[Cell]] = [heading("name", "profile", "running", "origin")]
    for setting in settings:
        value = (show_value(setting.edit.value), "warn" * (setting.origin == "staged"))
        rows.append(
            [
                (setting.edit.key, "dim" * (setting.edit.value is None and setting.origin != "staged")),
                value,
                show_value(setting.running),
                _origin(setting),
            ]
        )
    return table(rows, "<<<<", width, shrink=[1, 2] if width >= 70 else [0, 1, 2])


def explanation(setting: Setting) -> str:
    reason = setting.reason
    if reason is None:
        return (
            "The engine runs with another value than was given, and gave no reason."
            if setting.origin == "overridden"
            else ""
        )
    override = reason.override or f"{setting.edit.name}=…" * (setting.origin == "derived")
    return f"{'Logged' if reason.logged else 'Inferred'}: {reason.text}" + f" Override with {override}" * bool(override)
