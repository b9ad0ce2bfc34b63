"""How a launch differs from the server that it replaces."""

import shlex

from servedeck.backends.nodes.reports import engine_defaults
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations import importing
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.backends.protocol.launchers import SHORT_DIGEST, with_gpus
from servedeck.backends.protocol.masking import MASK, OTHER_MASK, is_secret_flag, mask_options, split_argv
from servedeck.backends.protocol.operations.launching import Inspection
from servedeck.backends.runs.run import FlagChange
from servedeck.profiles.run_options import name_of, values_of
from servedeck.profiles.values import same_value


def _launcher_changes(spec: ServerSpec, old: Server) -> list[FlagChange]:
    before = old.record.launcher
    after = spec.launcher
    if before is None or after is None or not (before.image and after.image):
        return []
    changes = [FlagChange("image", before.image, after.image)] if before.image != after.image else []
    old_options = with_gpus(importing.options_of(old.record), before.kind, before.gpus)
    new_options = mask_options(spec.container_options)
    for name in dict.fromkeys(map(name_of, [*old_options, *new_options])):
        old_values = values_of(old_options, name)
        new_values = values_of(new_options, name)
        gone = [value or "set" for value in old_values if value not in new_values]
        added = [value or "set" for value in new_values if value not in old_values]
        if gone or added:
            changes.append(FlagChange(f"{after.kind} --{name}", ", ".join(gone) or None, ", ".join(added) or None))
    return changes


def _image_change(old: Server, inspection: Inspection) -> list[FlagChange]:
    """A change of the image's digest, which shows that a tag has moved."""
    before = old.status.instance.image_digest if old.status.instance else ""
    if not (before and inspection.image) or before == inspection.image:
        return []
    return [FlagChange("image digest", before[:SHORT_DIGEST], inspection.image[:SHORT_DIGEST])]


def _command_change(spec: ServerSpec, old: Server, masked_argv: list[str]) -> list[FlagChange]:
    """Only between two profiles' own commands. A found server or a launcher spells the same program differently."""
    record = old.record
    if record.profile is None or record.adopted or record.found_launch or record.launcher or spec.launcher:
        return []
    before, _ = spec.engine.program.split(record.argv, record.profile_command)
    after, _ = spec.engine.program.split(masked_argv, spec.command)
    if before == after:
        return []
    return [FlagChange("command", shlex.join(before), shlex.join(after))]


def _as_recorded(word: str, inspection: Inspection) -> str:
    """A run's record has `~/` expanded."""
    return inspection.home + word[1:] if inspection.home and word.startswith("~/") else word


def changes_from(spec: ServerSpec, old: Server, inspection: Inspection) -> list[FlagChange]:
    if old.engine is not spec.engine:
        return []
    found = old.record.found_launch
    old_flags = spec.engine.requested(
        old.record.launched_argv, wrapper=found.command if found else old.record.profile_command
    )
    # One mask stands for a secret flag, however many values it has.
    before = {name: MASK if is_secret_flag(name) else value for name, value in old_flags.items()}
    words = [_as_recorded(word, inspection) if isinstance(word, str) else MASK for word in spec.argv()]
    masked_argv, _ = split_argv(words)
    after = spec.engine.requested(masked_argv, wrapper=spec.command)
    new_env = {
        name: _as_recorded(word, inspection) if isinstance(word, str) else inspection.env.get(name, MASK)
        for name, word in spec.variables().items()
    }
    from_owner = inspection.env if spec.launcher else {}
    for name in dict.fromkeys([*old.record.profile_env, *new_env, *(found.variables if found else [])]):
        before[f"env.{name}"] = (old.record.env or {}).get(name)
        after[f"env.{name}"] = new_env.get(name, from_owner.get(name))
    names = [name for name in {**before, **after} if not same_value(before.get(name), after.get(name))]
    defaults = engine_defaults(spec.engine, old.argv, old.env, old.report)
    changes = [*_image_change(old, inspection), *_launcher_changes(spec, old), *_command_change(spec, old, masked_argv)]
    for name in names:
        default = None if is_secret_flag(name) else defaults.get(spec.engine.flags.field(name))
        changes.append(FlagChange(name, before.get(name), after.get(name), default))
    return changes + [FlagChange(name, MASK, OTHER_MASK) for name in inspection.changed_secrets if name not in names]
