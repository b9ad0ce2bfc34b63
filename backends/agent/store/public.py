"""A run's record as it may leave the node."""

from __future__ import annotations

import hashlib
import os
from dataclasses import replace
from typing import Any

from servedeck.backends.agent.store import parts, run_secrets
from servedeck.backends.agent.store.records import Records
from servedeck.backends.agent.store.run_secrets import ENV, Secrets
from servedeck.backends.protocol import masking, variables
from servedeck.backends.protocol.codec import decode, encode
from servedeck.backends.protocol.masking import MASK
from servedeck.backends.protocol.records import HiddenSource, ProcessRecord, RunRecord, StoredProfile

KEEP = {"keep": True}


def public_process(process: ProcessRecord | RunRecord, record: RunRecord) -> ProcessRecord:
    """The command line and the variables of a record, or of its process."""
    env = None if process.env is None else variables.shown(process.env, run_secrets.written_variables(record))
    return ProcessRecord(masking.split_argv(process.argv)[0], env)


def _source_of(name: str, secrets: Secrets, alive: bool) -> HiddenSource:
    if name in os.environ and masking.digest(os.environ[name]) == secrets.digests.get(name):
        return "login"
    if alive or name in secrets.kept or ENV + name in secrets.values:
        return "kept"
    return "lost"


def public_record(record: RunRecord, secrets: Secrets, alive: bool) -> RunRecord:
    process = public_process(record, record)
    hidden = {name: _source_of(name, secrets, alive) for name, value in (process.env or {}).items() if value == MASK}
    public = replace(record, argv=process.argv, env=process.env, hidden=hidden)
    exposed = list(run_secrets.in_clear(record).values.values())
    if not (exposed and record.profile):
        return public
    return replace(
        public,
        profile=decode(StoredProfile, _without(encode(record.profile), exposed)),
        stop_command=masking.mask_command(record.stop_command),
        edits=[_edit_without(edit, exposed) for edit in record.edits],
    )


def _without(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: KEEP if item in secrets else _without(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [MASK if item in secrets else _without(item, secrets) for item in value]
    if isinstance(value, str) and MASK not in value:
        return masking.mask_text(value, secrets)
    return value


def _edit_without(edit: str, secrets: list[str]) -> str:
    name, _, value = edit.partition("=")
    return f"{name}={{ keep = true }}" if any(secret in value for secret in secrets) else edit


def secret_prints(records: Records, run: int, salt: str) -> dict[str, str]:
    """A salted hash of each secret and variable, by which one console can tell whether two runs differ."""
    import hmac

    secrets = run_secrets.load(records, run)
    hidden = records.read(run, parts.VARIABLES)
    process = records.read(run, parts.PROCESS) or records.launch(run)
    of_variables = {**secrets.digests, **(hidden.process_digests if hidden else {})}
    if process and process.env:
        of_variables.update({name: masking.digest(value) for name, value in process.env.items() if value != MASK})
    digests = {name: masking.digest(value) for name, value in secrets.values.items()}
    digests.update({ENV + name: digest for name, digest in of_variables.items()})
    return {
        name: hmac.new(salt.encode(), digest.encode(), hashlib.sha256).hexdigest()[:12]
        for name, digest in digests.items()
    }
