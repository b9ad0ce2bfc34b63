"""What a run's record does not show: kept only where a relaunch needs it, and otherwise known by its digest."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, field, replace
from typing import Any

from servedeck.backends.agent.processes import ownership, procs
from servedeck.backends.agent.store import parts
from servedeck.backends.agent.store.parts import HiddenVariables, Part, StoredSecrets
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol import masking, variables
from servedeck.backends.protocol.masking import MASK, HashedSecret, Mask
from servedeck.backends.protocol.records import RunRecord

ENV = "env."
"""Begins the name of a secret that is a variable."""
OPTION = "option "
"""Begins the name of a secret that is one of a launcher's options."""
_EMPTY_FILE_BYTES = len('{"values": {}, "format": 1}')
"""The size of a secrets.json that holds no secret."""


@dataclass
class Secrets:
    """All that a run's record hides."""

    values: dict[str, str] = field(default_factory=dict)
    """By flag name, or as `env.NAME`. They are masked in all text."""
    fingerprints: list[HashedSecret] = field(default_factory=list)
    """Inherited secrets that are masked in text too, but not stored."""
    kept: dict[str, str] = field(default_factory=dict)
    """The values of the hidden variables that a relaunch needs."""
    digests: dict[str, str] = field(default_factory=dict)
    """A digest of every hidden variable, as the launch got it."""

    @property
    def masks(self) -> list[Mask]:
        return [*self.values.values(), *self.fingerprints]

    @property
    def secret_variables(self) -> dict[str, str]:
        return {name[len(ENV) :]: value for name, value in self.values.items() if name.startswith(ENV)}

    def merged_over(self, other: Secrets) -> Secrets:
        return Secrets(
            {**other.values, **self.values},
            list(dict.fromkeys([*self.fingerprints, *other.fingerprints])),
            {**other.kept, **self.kept},
            {**other.digests, **self.digests},
        )

    def files(self, process_digests: dict[str, str] | None = None) -> dict[Part[Any], Any]:
        """The record's private parts."""
        files: dict[Part[Any], Any] = {parts.VARIABLES: HiddenVariables(self.kept, self.digests, process_digests or {})}
        if self.masks:
            files[parts.SECRETS] = StoredSecrets(self.values, list(self.fingerprints))
        return files


def collect(named: dict[str, str], argv: list[str], env: dict[str, str], shown: dict[str, str]) -> Secrets:
    """Gathers a launch's secrets.

    Of the variables that `shown` masks, only the engine's own are stored, such as HF_TOKEN.
    """
    secrets = Secrets({**masking.split_argv(argv)[1], **named})
    public = " ".join([*argv, *shown.values()])
    for name, value in env.items():
        is_secret = masking.is_secret_variable(name, value)
        is_hidden = shown.get(name) == MASK
        if is_hidden:
            secrets.digests[name] = masking.digest(value)
        if is_hidden and variables.ENGINE_VARIABLES.fullmatch(name):
            secrets.kept[name] = value
        if is_secret and name in secrets.kept:
            secrets.values[ENV + name] = secrets.kept.pop(name)
        elif is_secret or (is_hidden and _could_be_a_key(value) and value not in public):
            secrets.fingerprints.append(HashedSecret.of(value))
    return secrets


def _could_be_a_key(value: str) -> bool:
    """Masking a hidden `flashinfer` wherever it stands in a log would falsify the log."""
    return len(value) >= 12 and bool(re.search(r"\d", value))


def command_secrets(name: str, words: list[str]) -> dict[str, str]:
    """A stop_command or log_command that holds a secret is stored whole, and so is each such word for masking."""
    hidden = [word for word, masked in zip(words, masking.mask_command(words)) if word != masked]
    if not hidden:
        return {}
    return {name: "\0".join(words), **{f"{name} word {number}": word for number, word in enumerate(hidden)}}


def option_secrets(options: list[str]) -> dict[str, str]:
    hidden = [word for word, masked in zip(options, masking.mask_options(options)) if word != masked]
    return {f"{OPTION}{number}": word for number, word in enumerate(hidden)}


def _profile_variables(record: RunRecord) -> dict[str, Any]:
    """The profile's `[env]`, with that of the run's role over it."""
    role = record.profile.roles.get(record.role) if record.profile else None
    return {**record.profile_env, **(role.env if role else {})}


def written_variables(record: RunRecord) -> dict[str, str]:
    """The variables that the profile spells out."""
    if record.found_launch:
        return variables.login_variables_among(record.env or {}, record.found_launch.variables)
    own = _profile_variables(record)
    # A value is recorded as the node resolved it, with a leading ~ filled in.
    recorded = record.env or {}
    return {name: recorded.get(name, value) for name, value in own.items() if isinstance(value, str)}


def in_clear(record: RunRecord) -> Secrets:
    """The secrets that a stored record holds unmasked, because it was written when fewer things counted as secret."""
    env = {name: value for name, value in (record.env or {}).items() if value != MASK}
    shown = variables.shown(env, written_variables(record))
    hidden = {name: value for name, value in env.items() if shown.get(name) == MASK}
    named = {ENV + name: value for name, value in hidden.items() if masking.is_secret_variable(name, value)}
    if record.profile:
        commands = {"stop_command": record.profile.stop_command, "log_command": record.profile.log_command}
        for name, words in commands.items():
            if not any(MASK in word for word in words):
                named.update(command_secrets(name, words))
    found = collect(named, record.argv, hidden, shown)
    return replace(found, values={name: value for name, value in found.values.items() if value != MASK}, kept=hidden)


def load(records: Records, run: int) -> Secrets:
    stored = records.read(run, parts.SECRETS) or StoredSecrets()
    hidden = records.read(run, parts.VARIABLES) or HiddenVariables({})
    secrets = Secrets(stored.values, [HashedSecret(*entry) for entry in stored.fingerprints], hidden.kept)
    secrets.digests = {name: masking.digest(value) for name, value in secrets.secret_variables.items()}
    secrets.digests.update(hidden.digests)
    record = records.launch(run)
    return secrets.merged_over(in_clear(record)) if record else secrets


def is_withheld(records: Records, run: int) -> bool:
    """Whether a run is another user's and has secrets, without which its log cannot be masked."""
    path = records.part_path(run, parts.SECRETS)
    try:
        return os.path.getsize(path) > _EMPTY_FILE_BYTES and not os.access(path, os.R_OK)
    except OSError:
        return False


def hidden_variables(records: Records, run: int) -> dict[str, str]:
    """The values of a run's hidden variables that can still be found: in its record, this login or its processes."""
    secrets = load(records, run)
    found = {**secrets.secret_variables, **secrets.kept}
    missing = {name: digest for name, digest in secrets.digests.items() if name not in found}
    if not missing:
        return found
    environments = [dict(os.environ)]
    if run in records.active():
        pids = sorted(ownership.processes_of(records.status(run), procs.table()))
        environments += [procs.environ(pid) or {} for pid in pids]
    for env in environments:
        for name, digest in missing.items():
            if name in env and masking.digest(env[name]) == digest:
                found[name] = env[name]
    return found


def keep_for_relaunch(records: Records, run: int) -> None:
    """Stores the hidden variables that only the run's processes have, before those are gone."""
    stored = records.read(run, parts.VARIABLES)
    if stored:
        secret = load(records, run).secret_variables
        needed = {
            name: value
            for name, value in hidden_variables(records, run).items()
            if os.environ.get(name) != value and name not in secret
        }
        records.write(run, parts.VARIABLES, replace(stored, kept={**stored.kept, **needed}))


def forget_inherited(records: Records, run: int) -> None:
    """Deletes what only a rollback needed. A hand-started server has no profile, so it keeps all its variables."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(records.part_path(run, parts.SNAPSHOT))
    stored = records.read(run, parts.VARIABLES)
    record = records.launch(run)
    if stored and record and record.profile:
        own = _profile_variables(record)
        kept = {
            name: value
            for name, value in stored.kept.items()
            if name in own or variables.ENGINE_VARIABLES.fullmatch(name)
        }
        records.write(run, parts.VARIABLES, replace(stored, kept=kept))
