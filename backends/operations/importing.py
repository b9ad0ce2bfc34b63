"""Profiles from what a server ran with: its record or its log."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import ValidationError

from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.operations.redaction import without_secrets
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.masking import MASK, mask_text
from servedeck.backends.protocol.records import RunRecord, StoredProfile
from servedeck.backends.protocol.report import Report
from servedeck.backends.protocol.variables import ENGINE_VARIABLES
from servedeck.profiles.errors import InputError
from servedeck.profiles.model import VARIABLE_NAME, Profile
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
    if any(MASK in word for word in (*profile.command, *profile.stop_command, *profile.log_command)):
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
        inherited = _engine_variables(env) if exact and not record.profile.roles else {}
        return _from_stored_profile(record.profile, inherited)
    engine = ENGINES[record.engine]
    command, words = engine.program.split(record.argv)
    flags, stray = engine.flags.syntax.parse(words)
    notes = [stray_words_note(stray)] if stray else []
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
