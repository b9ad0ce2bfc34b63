"""What a run's record does not show: kept only where a relaunch needs it, and otherwise known by its digest."""

from __future__ import annotations

import hashlib
import hmac
import os
import re
from typing import Any, Iterator, NamedTuple

from servedeck.backends.agent.common import Json
from servedeck.backends.agent.processes import ownership, procs
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol import masking, variables
from servedeck.backends.protocol.masking import MASK, Fingerprint, Mask

COMMANDS = ("stop_command", "log_command")
KEEP = {"keep": True}
_EMPTY_FILE_BYTES = len('{"values": {}, "format": 1}')


class Secrets(NamedTuple):
    values: dict[str, str]
    """By flag name, or as `env.NAME`. They are masked in all text."""
    fingerprints: list[Fingerprint]
    """Inherited secrets that are masked in text too, but not stored."""
    kept: dict[str, str]
    """The values of the hidden variables that a relaunch needs."""
    digests: dict[str, str]
    """Of every hidden variable, as the launch got it."""

    @property
    def masks(self) -> list[Mask]:
        return [*self.values.values(), *self.fingerprints]

    def over(self, other: Secrets) -> Secrets:
        return Secrets(
            {**other.values, **self.values},
            list(dict.fromkeys([*self.fingerprints, *other.fingerprints])),
            {**other.kept, **self.kept},
            {**other.digests, **self.digests},
        )

    def parts(self) -> dict[str, Json]:
        """The record's private files. That `secrets` exists tells other users that the log may hold one."""
        parts: dict[str, Json] = {"variables": {"kept": self.kept, "digests": self.digests}}
        if self.masks:
            parts["secrets"] = {"values": self.values, "fingerprints": self.fingerprints}
        return parts


def collect(named: dict[str, str], argv: list[str], env: dict[str, str], shown: dict[str, str]) -> Secrets:
    """Of the variables that `shown` hides, only the engine's own are stored, such as HF_TOKEN."""
    secrets = Secrets({**masking.split_argv(argv)[1], **named}, [], {}, {})
    public = " ".join([*argv, *shown.values()])
    for name, value in env.items():
        is_secret = masking.is_secret_variable(name, value)
        is_hidden = shown.get(name) == MASK
        if is_hidden:
            secrets.digests[name] = masking.digest(value)
        if is_hidden and variables.ENGINE_VARIABLES.fullmatch(name):
            secrets.kept[name] = value
        if is_secret and name in secrets.kept:
            secrets.values[f"env.{name}"] = secrets.kept.pop(name)
        elif is_secret or (is_hidden and _could_be_a_key(value) and value not in public):
            secrets.fingerprints.append(Fingerprint.of(value))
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


def written_variables(record: Json) -> dict[str, str]:
    profile = record.get("profile") or {}
    role = (profile.get("roles") or {}).get(record.get("role")) or {}
    own = {**(profile.get("env") or {}), **(role.get("env") or {})}
    # A value is recorded as the node resolved it, with a leading ~ filled in.
    recorded = record.get("env") or {}
    return {name: recorded.get(name, value) for name, value in own.items() if isinstance(value, str)}


def _in_clear(record: Json) -> Secrets:
    """What a record holds in clear and must not show. It was written when fewer things counted as secret."""
    env = {name: value for name, value in (record.get("env") or {}).items() if value != MASK}
    shown = variables.shown(env, written_variables(record))
    hidden = {name: value for name, value in env.items() if shown.get(name) == MASK}
    named = {f"env.{name}": value for name, value in hidden.items() if masking.is_secret_variable(name, value)}
    for name in COMMANDS:
        words = (record.get("profile") or {}).get(name) or []
        if not any(MASK in word for word in words):
            named.update(command_secrets(name, words))
    found = collect(named, record["argv"], hidden, shown)
    return found._replace(values={name: value for name, value in found.values.items() if value != MASK}, kept=hidden)


def load(records: Records, run: int) -> Secrets:
    secrets, hidden = records.read(run, "secrets") or {}, records.read(run, "variables") or {}
    values = secrets.get("values") or {}
    digests = {name[4:]: masking.digest(value) for name, value in values.items() if name.startswith("env.")}
    fingerprints = [Fingerprint(*entry) for entry in secrets.get("fingerprints") or []]
    stored = Secrets(values, fingerprints, hidden.get("kept") or {}, {**digests, **(hidden.get("digests") or {})})
    record = records.launch(run)
    return stored.over(_in_clear(record)) if record else stored


def is_withheld(records: Records, run: int) -> bool:
    """Whether a run is another user's and has secrets, without which its log cannot be masked."""
    path = records.path("runs", run, "secrets.json")
    try:
        return os.path.getsize(path) > _EMPTY_FILE_BYTES and not os.access(path, os.R_OK)
    except OSError:
        return False


def public_process(process: Json, record: Json) -> Json:
    """The command line and the variables of a record or of its process, as they may leave the node."""
    env = process.get("env") and variables.shown(process["env"], written_variables(record))
    return {**process, "argv": masking.split_argv(process["argv"])[0], "env": env}


def public_record(record: Json, secrets: Secrets, alive: bool) -> Json:
    """`hidden` says where a relaunch would get each hidden variable from: `login`, `kept`, or nowhere if `lost`."""
    public = public_process(record, record)
    public["hidden"] = {}
    for name in (name for name, value in (public["env"] or {}).items() if value == MASK):
        if name in os.environ and masking.digest(os.environ[name]) == secrets.digests.get(name):
            public["hidden"][name] = "login"
        elif alive or name in secrets.kept or f"env.{name}" in secrets.values:
            public["hidden"][name] = "kept"
        else:
            public["hidden"][name] = "lost"
    exposed = list(_in_clear(record).values.values())
    if exposed and record.get("profile"):
        public["profile"] = _without(record["profile"], exposed)
        public["stop_command"] = masking.mask_command(record.get("stop_command") or [])
        public["edits"] = [_edit_without(edit, exposed) for edit in record.get("edits") or []]
    return public


def _without(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: KEEP if item in secrets else _without(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [MASK if item in secrets else _without(item, secrets) for item in value]
    return masking.mask_text(value, secrets) if isinstance(value, str) and MASK not in value else value


def _edit_without(edit: str, secrets: list[str]) -> str:
    name, _, value = edit.partition("=")
    return f"{name}={{ keep = true }}" if any(secret in value for secret in secrets) else edit


def comparable_prints(records: Records, run: int, salt: str) -> dict[str, str]:
    """For each secret and variable, a value that tells same from different within one console's salt."""
    secrets, record = load(records, run), records.launch(run) or {}
    digests = {name: masking.digest(value) for name, value in secrets.values.items()}
    of_process = (records.read(run, "variables") or {}).get("process_digests") or {}
    digests.update({f"env.{name}": digest for name, digest in {**secrets.digests, **of_process}.items()})
    for name, value in ((records.read(run, "process") or record).get("env") or {}).items():
        if value != MASK:
            digests[f"env.{name}"] = masking.digest(value)
    return {
        name: hmac.new(salt.encode(), digest.encode(), hashlib.sha256).hexdigest()[:12]
        for name, digest in digests.items()
    }


def _live_environments(records: Records, run: int) -> Iterator[dict[str, str]]:
    for pid in sorted(ownership.members(records.read(run, "status") or {}, procs.table())):
        yield procs.environ(pid) or {}


def hidden_variables(records: Records, run: int) -> dict[str, str]:
    """All that can be had: from the record, from this login where it has the same, and from the run's processes."""
    secrets = load(records, run)
    found = {name[4:]: value for name, value in secrets.values.items() if name.startswith("env.")}
    found.update(secrets.kept)
    missing = {name: digest for name, digest in secrets.digests.items() if name not in found}
    if missing:
        live = _live_environments(records, run) if run in records.active() else []
        for env in (dict(os.environ), *live):
            found.update({n: env[n] for n, digest in missing.items() if n in env and masking.digest(env[n]) == digest})
    return found


def keep_for_relaunch(records: Records, run: int) -> None:
    """Store the hidden variables that only the run's processes have, before those are gone."""
    stored = records.read(run, "variables")
    if stored:
        secret = load(records, run).values
        needed = {
            name: value
            for name, value in hidden_variables(records, run).items()
            if os.environ.get(name) != value and f"env.{name}" not in secret
        }
        records.write(run, "variables", {**stored, "kept": {**stored["kept"], **needed}})


def forget_inherited(records: Records, run: int) -> None:
    """Once no rollback can follow. A server that was started by hand has no profile, so it keeps all."""
    stored, record = records.read(run, "variables"), records.launch(run) or {}
    if stored and record.get("profile"):
        written = record["profile"].get("env") or {}
        kept = {n: v for n, v in stored["kept"].items() if n in written or variables.ENGINE_VARIABLES.fullmatch(n)}
        records.write(run, "variables", {**stored, "kept": kept})
