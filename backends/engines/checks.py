"""What several engines check before a launch."""

from dataclasses import dataclass, replace
from typing import Literal

from servedeck.backends.engines import versions
from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.engines.model_config import ModelConfig, with_overrides
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.facts import ModelFacts
from servedeck.backends.protocol.operations.models import ModelFiles
from servedeck.backends.protocol.report import Fix
from servedeck.backends.protocol.states import CauseId
from servedeck.profiles.values import flag_name, number, whole

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Problem:
    """Something wrong with a launch that has not started yet."""

    severity: Severity
    cause: CauseId | None
    message: str
    fix: Fix | None = None


def assuming(problem: Problem, assumption: str) -> Problem:
    """Turns a problem into a warning that states the assumption, if there is one."""
    if not assumption:
        return problem
    return replace(problem, severity="warning", message=f"{problem.message} This assumes that {assumption}.")


@dataclass(frozen=True)
class Installed:
    """What is known of the installed engine."""

    version: str | None = None
    catalog: Catalog | None = None

    def is_before(self, *release: int) -> bool | None:
        """None where the version is unknown, as in a checkout with no tag."""
        return versions.is_before(self.version, *release)


NOT_ASKED = Installed()


@dataclass(frozen=True)
class GpuMemory:
    """One GPU as CUDA would find it at the launch, so without the driver's reserve."""

    index: int
    free_mib: int
    total_mib: int


class EngineChecks:
    """Finds what one engine would refuse. These run in addition to the checks that every launch gets."""

    overrides_flag = ""
    """The setting that changes values of the model's config."""

    def check(
        self, settings: Settings, env: dict[str, str], models: dict[str, ModelFacts], installed: Installed = NOT_ASKED
    ) -> list[Problem]:
        """Checks a launch's flags and variables.

        `models` has the keys `model` and `draft`, where the launch names them.
        """
        return []

    def check_memory(
        self, settings: Settings, env: dict[str, str], gpus: list[GpuMemory], installed: Installed
    ) -> Problem | None:
        """Whether the engine would refuse to start with this much free memory, whatever the model."""
        return None

    def check_files(self, settings: Settings, files: ModelFiles) -> Problem | None:
        """Whether the engine would fail to load the files of a model or a draft."""
        if not files.is_broken or settings.get("load_format") not in (None, "auto", "safetensors", "gguf"):
            return None
        problem = Problem("error", "model_unavailable", f"{files.name} cannot be loaded. {files.problem}")
        return assuming(problem, "the engine does not download it again" if files.where == "cache" else "")

    def takes_kept_weights(self, settings: Settings) -> bool:
        """Whether it maps its weights from a daemon that keeps them on the GPUs between launches."""
        return False

    def may_use_other_nodes(self, settings: Settings, installed: Installed) -> bool:
        """Whether it looks for a cluster by itself where this node has too few GPUs."""
        return False

    def catalog_for(
        self, catalog: Catalog, command: list[str], settings: Settings, models: dict[str, ModelFacts]
    ) -> Catalog | None:
        """Adjusts the catalog for one command.

        None if another parser would read its flags, so they cannot be checked.
        """
        return catalog

    def suggestions(self, settings: Settings) -> list[str]:
        """Advice on flags that would let servedeck show more. They are never added for the user."""
        return []

    def model_config(self, settings: Settings, models: dict[str, ModelFacts]) -> ModelConfig:
        """The model's language settings, with the launch's overrides applied. Empty if they are not known."""
        model = models.get("model")
        if model is None or not model.config:
            return {}
        return with_overrides(model.config, settings, self.overrides_flag) or {}


def config_assumption(settings: Settings, models: dict[str, ModelFacts]) -> str:
    """The assumption to state if the engine may read another config.json than the one that was found."""
    model = models.get("model")
    has_other_revision = model and model.where == "cache" and settings.get("revision") not in (None, "main")
    has_other_file = settings.get("hf_config_path") or settings.get("config_format") not in (None, "auto", "hf")
    return "the engine reads the same config.json" if has_other_revision or has_other_file else ""


def check_at_least(settings: Settings, lowest: int, *fields: str) -> list[Problem]:
    return [
        Problem("error", "bad_flag", f"{flag_name(field)} must be a number, {lowest} or more.")
        for field in fields
        if settings.get(field) is not None and whole(settings[field], -1) < lowest
    ]


def check_share(settings: Settings, field: str) -> list[Problem]:
    if settings.get(field) is None:
        return []
    share = number(settings[field])
    if share is not None and 0 < share <= 1:
        return []
    return [Problem("error", "bad_flag", f"{flag_name(field)} must be a number above 0 and at most 1.")]
