"""A set-up is what was launched: engine, command, flags, variables, code and model. Its runs pool their figures."""

from dataclasses import dataclass, replace
from typing import Any

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.operations.importing import from_record
from servedeck.backends.operations.redaction import without_secrets
from servedeck.backends.operations.server_specs import port_of, server_specs
from servedeck.backends.protocol.facts import CodeFacts, Facts, ModelFacts
from servedeck.backends.protocol.operations.runs import TRIAL_SUFFIX
from servedeck.backends.protocol.records import RunRecord
from servedeck.backends.runs.run import Run
from servedeck.profiles.edits import Edit, changes
from servedeck.profiles.model import Profile
from servedeck.profiles.values import KEEP

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
VERSION_CHARACTERS = 32
"""Versions are cut to this length, since an image's digest has 71 characters."""
LAUNCH_KEYS = ("engine", "command", "python", "cwd", "gpus", "launcher")


def _code_differences(old: CodeFacts | None, new: CodeFacts | None) -> list[str]:
    if old is None or new is None:
        return []
    shared = [name for name in new.versions if name in old.versions]
    texts = [
        f"{name} {(new.versions[name] or '')[:VERSION_CHARACTERS]}"
        for name in shared
        if new.versions[name] != old.versions[name]
    ]
    if not texts and new.revision != old.revision:
        texts.append(f"revision {new.revision}")
    if not texts and None not in (old.edited, new.edited) and old.edited != new.edited:
        texts.append("other code")
    return texts


def _is_other_model(old: ModelFacts, new: ModelFacts) -> bool:
    pairs = [(old.config, new.config), (old.weight_bytes, new.weight_bytes), (old.changed_at, new.changed_at)]
    return any(None not in pair and pair[0] != pair[1] for pair in pairs)


def install_differences(old: Facts, new: Facts) -> list[str]:
    """How `new` differs from `old` in code, model files and driver. What either does not know is not a difference."""
    texts = _code_differences(old.code, new.code)
    for role, model in new.models.items():
        earlier = old.models.get(role)
        if earlier and earlier.name == model.name and _is_other_model(earlier, model):
            texts.append(f"other {role} files")
    drivers = [facts.hardware.driver if facts.hardware else None for facts in (old, new)]
    if None not in drivers and drivers[0] != drivers[1]:
        texts.append(f"driver {drivers[1]}")
    return texts


def can_detect_changes(facts: Facts) -> bool:
    """Whether the facts are complete enough to show a change of the code or the model."""
    model = facts.models.get("model")
    return facts.code is not None and model is not None and bool(model.config or model.weight_bytes)


def _launch_keys(profile: Profile) -> dict[str, Any]:
    keys = {key: getattr(profile, key) for key in LAUNCH_KEYS}
    for name, role in profile.roles.items():
        keys |= {f"{name} command": role.command, f"{name} gpus": role.gpus}
    return keys


def _is_part_of_a_setup(inherited: str) -> bool:
    """Proxy variables are not, and neither are the GPU variables, which follow from the profile's `gpus`."""
    return inherited not in _GPU_VARIABLES and not inherited.lower().endswith("_proxy")


def ran_beside(record: RunRecord) -> bool:
    return record.name.endswith(TRIAL_SUFFIX) and record.kept_profile is not None


def as_on_live_server(record: RunRecord) -> RunRecord:
    """Rewrites a trial that ran beside the live server to use that server's port and GPUs.

    Other records are unchanged.
    """
    if not ran_beside(record):
        return record
    home = replace(record, profile=record.kept_profile)
    profile = from_record(home, "", {}).profile
    argv = list(record.argv)
    argv[len(argv) - argv[::-1].index("--port")] = str(port_of(profile))
    if "base-gpu-id" in profile.flags:
        argv += ["--base-gpu-id", str(profile.flags["base-gpu-id"])]
    env = {name: value for name, value in (record.env or {}).items() if name not in _GPU_VARIABLES}
    own = server_specs(profile, None, {})[0].variables()
    env |= {name: str(own[name]) for name in _GPU_VARIABLES if name in own}
    return replace(home, argv=argv, env=env)


@dataclass(frozen=True)
class Setup:
    """A profile without its secrets, and what the node had installed for it."""

    profile: Profile
    facts: Facts

    @classmethod
    def of_profile(cls, profile: Profile, facts: Facts) -> "Setup":
        return cls(without_secrets(profile), facts)

    @classmethod
    def of_run(cls, run: Run, login_env: dict[str, str]) -> "Setup":
        """It includes the engine's variables that the run inherited, and that a launch from this login would lack."""
        record = as_on_live_server(run.record)
        profile = from_record(record, run.node, login_env).profile
        exact = from_record(record, run.node, login_env, exact=True).profile
        inherited = {name: value for name, value in exact.env.items() if value != KEEP and _is_part_of_a_setup(name)}
        return cls(profile.model_copy(update={"env": inherited | profile.env}), run.facts)

    def edits_from(self, other: "Setup") -> list[Edit]:
        canonical = ENGINES[self.profile.engine].flags.syntax.canonical
        return [edit for edit, _ in changes(other.profile, self.profile, canonical)]

    def launch_differences(self, other: "Setup") -> list[str]:
        """The profile's keys that differ and that no edit can set."""
        own = _launch_keys(self.profile)
        others = _launch_keys(other.profile)
        return [key for key in own | others if own.get(key) != others.get(key)]

    def is_launched_like(self, other: "Setup") -> bool:
        return not (self.launch_differences(other) or self.edits_from(other))

    def is_same(self, other: "Setup") -> bool:
        return self.is_launched_like(other) and not install_differences(other.facts, self.facts)
