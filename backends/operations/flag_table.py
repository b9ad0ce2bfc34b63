"""Requested against effective: each flag with where its value came from."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from servedeck.backends.engines.overrides import Reason
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.redaction import without_secrets
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.masking import MASK
from servedeck.profiles.edits import Edit
from servedeck.profiles.values import is_reference, same_value

Origin = Literal["staged", "profile", "pending", "wrapper", "overridden", "derived", "default"]
"""`pending` is saved but not running."""
_SPELLINGS = {"on": ("on", "enabled", "true", "1"), "off": ("off", "disabled", "false", "0")}


@dataclass(frozen=True)
class Setting:
    """One row of the table: a flag or a variable."""

    edit: Edit
    """Its name and role, and its value in the profile with the staged edits."""
    running: Any
    origin: Origin
    reason: Reason | None = None
    help: str = ""

    @property
    def is_notable(self) -> bool:
        """Whether it is shown although the profile does not set it."""
        return self.origin in ("overridden", "pending", "wrapper") or self.reason is not None


def settings_table(
    draft: Draft, server: Server | None, model_config: dict[str, Any] | None, everything: bool = False
) -> list[Setting]:
    """The profile's own settings, then the notable ones, and with `everything` the rest by name."""
    if server and server.engine is not draft.engine:
        server = None
    table = _Table(draft, server, model_config)
    own = table.profile_rows()
    others = table.other_rows(own, everything)
    notable = [setting for setting in others if setting.is_notable]
    notable.sort(key=lambda setting: (setting.origin == "derived", setting.running is not True))
    if not everything:
        return [*own, *notable]
    rest = [setting for setting in others if not setting.is_notable]
    rest.sort(key=lambda setting: setting.edit.name)
    return [*own, *notable, *rest]


class _Table:
    """Compares a draft with the server that runs its profile."""

    def __init__(self, draft: Draft, server: Server | None, model_config: dict[str, Any] | None) -> None:
        self.draft = draft
        self.server = server
        self.model_config = model_config
        self.flags = draft.engine.flags
        self.catalog = draft.catalog
        installed = self.catalog.flags if self.catalog else []
        self._installed_fields = {flag.field for flag in installed}
        self._installed_fields |= {self.flags.field(flag.name, self.catalog) for flag in installed}
        self.staged = {edit.key: edit for edit, _ in draft.staged}
        self.role = server.record.role if server else ""
        self.effective: Settings = {}
        self.requested: Settings = {}
        if server:
            self.effective = server.report.effective
            self.requested = self.flags.settings(draft.engine.requested(list(server.argv), self.catalog), self.catalog)

    def profile_rows(self) -> list[Setting]:
        """What the profile sets, and what a staged edit unsets."""
        profile = without_secrets(self.draft.profile)
        edits = []
        for role, part in [("", profile), *profile.roles.items()]:
            edits += [Edit("flags", name, value, role) for name, value in part.flags.items()]
            edits += [Edit("env", name, value, role) for name, value in part.env.items()]
        edits += [edit for edit in self.staged.values() if edit.value is None]
        return [self._flag_row(edit) if edit.table == "flags" else self._variable_row(edit) for edit in edits]

    def other_rows(self, own: list[Setting], everything: bool) -> list[Setting]:
        """The server's other settings, and with `everything` all that the installed engine has."""
        shown = {self.flags.field(row.edit.name, self.catalog) for row in own if row.edit.role in ("", self.role)}
        installed = self.catalog.flags if self.catalog else []
        names = {flag.field: flag.name for flag in installed if not (flag.removed or flag.deprecated)}
        fields = [*self.requested, *filter(self._is_flag, self.effective)]
        if everything:
            fields += names
        return [
            self._flag_row(Edit("flags", names.get(field) or field.replace("_", "-"), None))
            for field in dict.fromkeys(fields)
            if field not in shown
        ]

    def _is_flag(self, field: str) -> bool:
        """False for the internal fields that an engine prints among its flags."""
        if field.startswith("_"):
            return False
        return self.catalog is None or field in self._installed_fields

    def _flag_row(self, edit: Edit) -> Setting:
        flag = self.catalog.find(edit.name) if self.catalog else None
        description = flag.help if flag else ""
        field = self.flags.field(edit.name, self.catalog)
        running = self._running_value(field, flag.field if flag else field)
        is_overridden = self._is_overridden(field, running)
        is_staged = Edit("flags", self.draft.canonical(edit.name), None, edit.role).key in self.staged
        if is_staged and not (is_overridden and _was_requested(edit.value, self.requested[field])):
            return Setting(edit, running, "staged", help=description)
        if self.server is None or not self._reaches_server(edit):
            return Setting(edit, None, "profile", help=description)
        reason = self.flags.reason(field, self.server.report, self.model_config)
        if is_overridden:
            return Setting(edit, running, "overridden", reason, description)
        if edit.value is not None or field in self.requested:
            return Setting(edit, running, self._who_asked(self.server, edit, field), help=description)
        default = flag.default if flag else self.flags.defaults.get(field)
        is_default = running is None or same_value(running, default) or (running is False and not default)
        if not is_default and (reason or flag):
            return Setting(edit, running, "derived", reason, description)
        return Setting(edit, running, "default", help=description)

    def _is_overridden(self, field: str, running: Any) -> bool:
        if field not in self.requested or self.flags.leaves_to_engine(field, self.requested[field]):
            return False
        return not _agrees(self.requested[field], running)

    def _running_value(self, field: str, catalog_field: str) -> Any:
        for name in (field, catalog_field):
            if name in self.effective:
                return self.effective[name]
        return self.requested.get(field)

    def _reaches_server(self, edit: Edit) -> bool:
        """Whether the edit applies to this server's role. A router gets none of the profile's common flags."""
        if edit.role:
            return edit.role == self.role
        return self.role != "router" or edit.value is None

    def _who_asked(self, server: Server, edit: Edit, field: str) -> Origin:
        if edit.value is None:
            launched = server.record.profile
            return "pending" if launched and edit.name in launched.flags else "wrapper"
        is_running = is_reference(edit.value) or _was_requested(edit.value, self.requested.get(field, False))
        return "profile" if is_running else "pending"

    def _variable_row(self, edit: Edit) -> Setting:
        server = self.server if edit.role in ("", self.role) else None
        running = server.env.get(edit.name) if server and server.env else None
        if edit.key in self.staged:
            return Setting(edit, running, "staged")
        if server is None or isinstance(edit.value, dict) or running == edit.value:
            return Setting(edit, running, "profile")
        return Setting(edit, running, "pending")


def _was_requested(value: Any, requested: Any) -> bool:
    if same_value(value, requested):
        return True
    return isinstance(value, bool) and requested == ("on" if value else "off")


def _agrees(requested: Any, running: Any) -> bool:
    """Whether a value is what was asked for, allowing for the engine's own spelling of it."""
    if same_value(requested, running) or requested == MASK or isinstance(running, dict | list):
        return True
    if running in _SPELLINGS:
        return str(requested).lower() in _SPELLINGS[running]
    if isinstance(requested, float) and isinstance(running, float):  # it may print fewer digits
        return math.isclose(requested, running, rel_tol=1e-5)
    return isinstance(requested, str) and (not isinstance(running, str) or running.lower() == requested.lower())
