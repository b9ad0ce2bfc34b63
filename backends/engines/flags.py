"""An engine's flags: their names, their defaults, and which of them a launch was given."""

import re
from typing import Any

from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.engines.model_config import ModelConfig
from servedeck.backends.engines.overrides import Override, Reason
from servedeck.backends.engines.syntax import Syntax
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.masking import ENGINE_MASK
from servedeck.backends.protocol.report import Report
from servedeck.profiles.values import Flags, same_value, scalar, snake

_SWITCH_PREFIXES = ("enable_", "disable_", "trust_", "enforce_")


def is_off(settings: Settings, field: str) -> bool:
    """Whether a switch was turned off, by its value or by its --no- form. One that is unset is not off."""
    return settings.get(field) in (False, "off") or bool(settings.get(f"no_{field}"))


def _accepts(catalog: Catalog, edit: str) -> bool:
    name, has_value, value = edit.partition("=")
    flag = catalog.find(name) if catalog.spelled(name) else None
    return flag is not None and not flag.removed and not (has_value and flag.objection(scalar(value)))


class FlagRules:
    """What is known of an engine's flags without asking the installed version."""

    syntax: Syntax = Syntax()
    model_flags: dict[str, tuple[str, ...]] = {}
    """Under the keys `model` and `draft`, the flags that name each."""
    key_flags: tuple[str, ...] = ()
    """The settings that matter most. The first is the one that sizes its memory."""
    defaults: Settings = {}
    """Defaults of the flags that matter most, for when there is no catalog to ask."""
    renames: dict[str, str] = {}
    """Maps an old flag to its replacement. The installed version may have either."""
    volatile: frozenset[str] = frozenset()
    """Settings that change by themselves from one launch to the next."""
    overrides: tuple[Override, ...] = ()
    config_flag: str = ""
    """The flag that names a YAML file of further flags."""
    variable_prefix: str = ""
    """How the names begin of the variables that can stand in for flags."""
    telltale_flags: re.Pattern[str] | None = None
    """Settings that only this engine has, which show that a YAML file or a command line is for it."""

    def field(self, name: str, catalog: Catalog | None = None) -> str:
        """A flag's name among the effective settings."""
        return snake(self.syntax.canonical(name, catalog))

    def settings(self, flags: Flags, catalog: Catalog | None = None) -> Settings:
        return {self.field(name, catalog): value for name, value in flags.items()}

    def models(self, settings: Settings) -> dict[str, str]:
        """The names of its `model` and its `draft`, where it has them."""
        models: dict[str, str] = {}
        for role, flags in self.model_flags.items():
            for flag in flags:
                if name := settings.get(snake(flag)):
                    models.setdefault(role, str(name))
        return models

    def successor(self, name: str, catalog: Catalog | None) -> str | None:
        """The flag that the installed version has in place of `name`, which may be a newer or an older one."""
        options = [old for old, new in self.renames.items() if new == name]
        if name in self.renames:
            options.insert(0, self.renames[name])
        for option in options:
            if catalog is None or all(_accepts(catalog, word) for word in option.split()):
                return option
        return None

    def reason(self, field: str, report: Report, model: ModelConfig | None) -> Reason | None:
        """Why the engine chose or changed a setting. The first row that has a reason wins."""
        for row in self.overrides:
            if re.fullmatch(row.fields, field) and (reason := row.reason(report, model)):
                return reason
        return None

    def leaves_to_engine(self, field: str, value: Any) -> bool:
        """Whether a value asks the engine to choose, so that its choice overrides nothing."""
        return bool(value == "auto")

    def effective_as_flags(self, report: Report) -> Settings:
        """The settings in effect, each as its flag would have to give it."""
        return report.effective

    def reproduce(self, report: Report, catalog: Catalog | None) -> Flags:
        """The flags that would start a logged launch again."""
        return {
            self.syntax.canonical(field, catalog): value
            for field, value in report.flags.items()
            if self._must_be_given(field, value, catalog) and not self._is_derived(field, report)
        }

    def _must_be_given(self, field: str, value: Any, catalog: Catalog | None) -> bool:
        """Whether a logged value needs a flag, because it is not the default and the engine would accept it."""
        if value in (None, ENGINE_MASK) or field in self.volatile or same_value(value, self.defaults.get(field)):
            return False
        if catalog:
            flag = catalog.find(field.replace("_", "-"))
            if not flag or flag.deprecated or flag.removed or flag.objection(value):
                return False
            default = flag.default
        elif value is True:
            return field.startswith(_SWITCH_PREFIXES)
        elif field in self.defaults:
            default = self.defaults[field]
        else:
            return False
        return bool(value or default) and not same_value(value, default)

    def _is_derived(self, field: str, report: Report) -> bool:
        """Whether the engine would arrive at a logged value again by itself."""
        reason = self.reason(field, report, None)
        return reason is not None and reason.logged
