"""Profiles from what a server ran with: its record or its log."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import ValidationError

from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.operations.redaction import without_secrets
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.launchers import RUN_LABEL, FoundLaunch, LauncherSettings
from servedeck.backends.protocol.masking import MASK, mask_text
from servedeck.backends.protocol.records import RunRecord, StoredProfile
from servedeck.backends.protocol.report import Report
from servedeck.backends.protocol.variables import ENGINE_VARIABLES
from servedeck.profiles.errors import InputError
from servedeck.profiles.launcher import Launcher
from servedeck.profiles.model import VARIABLE_NAME, Profile
from servedeck.profiles.run_options import container_command, name_of, values_of, without
from servedeck.profiles.values import KEEP


@dataclass(frozen=True)
class Imported:
    """A new profile, with warnings about what it leaves out."""

    profile: Profile
    notes: tuple[str, ...] = ()


def to_profile(document: Mapping[str, object], notes: list[str], node_has_secrets: bool = False) -> Imported:
    """Validates a profile's keys, and takes its secrets out."""
    try:
        profile = without_secrets(Profile.model_validate(document))
    except ValidationError as error:
        details = error.errors(include_input=False)
        problems = [f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in details]
        raise InputError("It cannot be made into a profile: " + "; ".join(problems)) from None
    all_notes = [*notes, *_secret_notes(profile, node_has_secrets)]
    return Imported(profile, tuple(map(mask_text, all_notes)))


def _secret_notes(profile: Profile, node_has_secrets: bool) -> list[str]:
    notes = []
    kept = [name for name, value in {**profile.flags, **profile.env}.items() if value == KEEP]
    if kept:
        if node_has_secrets:
            when = "The node keeps their values for this profile. To launch it elsewhere,"
        else:
            when = "Unless a server on its port has had them,"
        notes.append(
            f"Not copied, since they may be secrets: {', '.join(kept)}. "
            f'{when} write each as text, {{ env = "NAME" }} or {{ file = "/path" }}.'
        )
    options = profile.launcher.options if profile.launcher else []
    if any(MASK in word for word in (*profile.command, *profile.stop_command, *profile.log_command, *options)):
        advice = "The node keeps it for this profile." if node_has_secrets else "Move it to [env], or write it again."
        notes.append(f"A secret in a command was not copied. {advice}")
    return notes


def stray_words_note(words: list[str]) -> str:
    return f"The words {shlex.join(words)} belong to no flag."


def from_record(record: RunRecord, node: str, login_env: dict[str, str], exact: bool = False) -> Imported:
    """A run as it was requested. With `exact`, also the engine's variables that it inherited from its login."""
    lost = [name for name, source in (record.hidden or {}).items() if source == "lost"]
    env = {name: value for name, value in _beyond_login(record, login_env).items() if name not in lost}
    if record.profile:
        inherited = _engine_variables(env) if exact and not (record.profile.roles or record.launcher) else {}
        return _from_stored_profile(record.profile, inherited)
    if record.launcher and record.found_launch:
        return _from_owner(record, record.launcher, record.found_launch, node)
    engine = ENGINES[record.engine]
    command, words = engine.program.split(record.argv)
    flags, stray = engine.flags.syntax.parse(words)
    notes = [stray_words_note(stray)] if stray else []
    names_no_port = not {"port", engine.flags.config_flag} & flags.keys() and engine.program.port_variable not in env
    if names_no_port and not record.supervisor and record.port != engine.program.port_of(command):
        flags["port"] = record.port  # a file of the engine's own has set it
    if record.env is None:
        notes.append("Its environment belongs to another user and could not be read.")
    if lost:
        notes.append(f"Left out, since their hidden values ended with the server: {', '.join(lost)}.")
    document = {
        "engine": engine.name,
        "command": [record.program or command[0], *command[1:]],
        "nodes": [] if node == "local" else [node],
        "cwd": record.cwd or "",
        "flags": flags,
        "env": {**_engine_variables(record.env or {}), **env},
    }
    return to_profile(document, notes, node_has_secrets=True)


def why_not_importable(record: RunRecord) -> str:
    unknown = record.found_launch.not_understood if record.found_launch else []
    if not (unknown and record.launcher):
        return ""
    return (
        f"The {record.launcher.target} has settings that servedeck does not understand, and a new one would lack: "
        f"{', '.join(unknown)}. Import the line that made it with `profile import NAME --file`, or write a profile."
    )


def options_of(record: RunRecord) -> list[str]:
    """The options of a run's container. They come from Podman's recorded run line if there is one, which is complete.

    The mounts never do, since their paths may be relative there.
    """
    assert record.launcher
    settings = record.launcher
    run = container_command(record.found_launch.run_line) if record.found_launch else None
    if run is None:
        return settings.options
    resolved = ("volume", "mount", "volumes-from", "tmpfs", "entrypoint")
    own = [option for option in settings.options if name_of(option) in resolved]
    elsewhere = ("name", "env", "env-file", "env-host", "workdir", "cidfile", "conmon-pidfile", "pidfile")
    of_the_client = ("detach", "rm", "interactive", "tty", "replace", "attach", "quiet", "sig-proxy")
    kept = without(run.options, *resolved, *elsewhere, *of_the_client)
    other_mounts = [
        mount for mount in values_of(run.options, "mount") if not re.search(r"type=(bind|volume|tmpfs)", mount)
    ]
    return [
        *(option for option in kept if not option.startswith(f"--label={RUN_LABEL}=")),
        *own,
        *(f"--mount={mount}" for mount in other_mounts),
    ]


def _from_owner(record: RunRecord, settings: LauncherSettings, found: FoundLaunch, node: str) -> Imported:
    flags, stray = ENGINES[record.engine].flags.syntax.parse(found.words)
    flags |= {name: {"env": variable} for name, variable in found.references.items() if name in flags}
    notes = [stray_words_note(stray)] if stray else []
    if found.skipped_wrapper:
        notes.append(
            f"{found.skipped_wrapper} takes no flags, so the profile runs the engine's own command, with the variables "
            "that it had. Whatever else that program does before it is left out."
        )
    keys = {key: value for key, value in encode(settings).items() if key in Launcher.model_fields}
    if settings.image:
        keys["options"] = options_of(record)
    env = record.env or {}
    document = {
        "engine": record.engine,
        "command": found.command,
        "nodes": [] if node == "local" else [node],
        "cwd": found.cwd,
        "launcher": keys,
        "flags": flags,
        "env": {name: env[name] for name in found.variables if name in env and VARIABLE_NAME.fullmatch(name)},
    }
    return to_profile(document, notes, node_has_secrets=True)


def _from_stored_profile(stored: StoredProfile, inherited: dict[str, str]) -> Imported:
    document = {**encode(stored), "env": {**inherited, **stored.env}}
    return to_profile(document, [], node_has_secrets=True)


def _engine_variables(env: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if ENGINE_VARIABLES.fullmatch(name)}


def _beyond_login(record: RunRecord, login_env: dict[str, str]) -> dict[str, str]:
    """The variables of a run that a launch from this login would not get by itself."""
    hidden_sources = record.hidden or {}

    def is_inherited(name: str, value: str) -> bool:
        if value == MASK:
            return hidden_sources.get(name) == "login"
        return login_env.get(name) == value

    return {
        name: value
        for name, value in (record.env or {}).items()
        if VARIABLE_NAME.fullmatch(name) and not is_inherited(name, value)
    }


def from_log(report: Report, catalog: Catalog | None) -> Imported:
    if not report.flags:
        raise InputError("The log has no argument dump.", "Give a log that includes the start of the launch.")
    notes = ["A log shows values, not who chose them, and neither the command nor the variables."]
    if not (catalog or report.given):
        notes.append("No installed engine gave its defaults, so only the well-known flags were kept.")
    flags = ENGINES[report.engine].flags.reproduce(report, catalog)
    return to_profile({"engine": report.engine, "flags": flags}, notes)
