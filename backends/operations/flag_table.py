"""Requested against effective: each flag with where its value came from."""

from dataclasses import dataclass
from typing import Any

from servedeck.backends.engines.overrides import Reason
from servedeck.backends.nodes.state import Server
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.importing import without_secrets
from servedeck.profiles.edits import Edit
from servedeck.profiles.values import is_reference, same_value

Json = dict[str, Any]


@dataclass(frozen=True)
class Setting:
    edit: Edit
    """Its place, and its value in the profile with the staged edits."""
    running: Any
    origin: str
    """`staged`, `profile`, `pending` (saved but not running), `wrapper`, `overridden`, `derived` or `default`."""
    reason: Reason | None = None
    help: str = ""


def settings_table(draft: Draft, server: Server | None, model: Json | None, everything: bool = False) -> list[Setting]:
    engine, catalog, profile = draft.engine, draft.catalog, without_secrets(draft.profile)
    server = server if server and server.engine is engine else None
    effective = server.report.effective if server else {}
    asked = engine.flags.settings(engine.requested(list(server.argv), catalog), catalog) if server else {}
    staged = {edit.key: edit for edit, _ in draft.staged}
    role = server.record.get("role", "") if server else ""

    def row(name: str, value: Any, place: str = "") -> Setting:
        edit, flag = Edit("flags", name, value, place), catalog.find(name) if catalog else None
        field = engine.flags.field(name, catalog)
        running = effective.get(field, effective.get(flag.field if flag else field, asked.get(field)))
        default = flag.default if flag else engine.flags.defaults.get(field)
        reason = engine.flags.reason(field, server.report, model) if server else None
        if Edit("flags", draft.canonical(name), None, place).key in staged:
            origin = "staged"
        elif server is None or place not in ("", role) or (role == "router" and not place and value is not None):
            origin, running = "profile", None
        elif field in asked and not _agrees(asked[field], running):
            origin = "overridden"
        elif value is not None:
            origin = "profile" if is_reference(value) or _was_asked(value, asked.get(field, False)) else "pending"
        elif field in asked:
            origin = "pending" if name in server.record.get("profile", {}).get("flags", {}) else "wrapper"
        elif running is None or same_value(running, default) or (running is False and not default):
            origin = "default"
        else:
            origin = "derived" if reason or flag else "default"
        return Setting(
            edit, running, origin, reason if origin in ("overridden", "derived") else None, flag.help if flag else ""
        )

    def variable(name: str, value: Any, place: str = "") -> Setting:
        edit = Edit("env", name, value, place)
        running = (server.env or {}).get(name) if server and place in ("", role) else None
        applies = server is None or place not in ("", role) or is_reference(value) or running == value
        return Setting(edit, running, "staged" if edit.key in staged else "profile" if applies else "pending")

    rows = []
    for place, part in [("", profile), *profile.roles.items()]:
        rows += [row(name, value, place) for name, value in part.flags.items()]
        rows += [variable(name, value, place) for name, value in part.env.items()]
    rows += [
        (row if e.table == "flags" else variable)(e.name, None, e.role) for e in staged.values() if e.value is None
    ]
    shown = {engine.flags.field(setting.edit.name, catalog) for setting in rows if setting.edit.role in ("", role)}
    known = (
        {flag.field: flag.name for flag in catalog.flags if not flag.removed and not flag.deprecated} if catalog else {}
    )
    fields = [field for field in {**asked, **effective, **(known if everything else {})} if field not in shown]
    rest = [row(known.get(field) or field.replace("_", "-"), None) for field in fields]

    def notable(setting: Setting) -> bool:
        return setting.origin in ("overridden", "pending", "wrapper") or setting.reason is not None

    return [
        *rows,
        *sorted(filter(notable, rest), key=lambda s: (s.origin == "derived", s.running is not True)),
        *(sorted((s for s in rest if not notable(s)), key=lambda s: s.edit.name) if everything else []),
    ]


def _was_asked(value: Any, asked: Any) -> bool:
    return same_value(value, asked) or (isinstance(value, bool) and asked == ("on" if value else "off"))


def _agrees(asked: Any, running: Any) -> bool:
    """Whether a value is what was asked for, allowing for the engine's own spelling of it."""
    if same_value(asked, running) or asked in ("auto", "<secret>") or isinstance(running, dict | list):
        return True
    return isinstance(asked, str) and (str(running).lower() == asked.lower() or not isinstance(running, str))
