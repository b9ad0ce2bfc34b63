"""A run's fingerprints, one file for each set of prompts."""

from __future__ import annotations

import os

from servedeck.backends.agent.store.parts import FINGERPRINT_PREFIX, Part
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.answers import Fingerprint
from servedeck.backends.protocol.errors import AgentError


def _part(prompts_id: str) -> Part[Fingerprint]:
    if not prompts_id.isalnum():
        raise AgentError(f"{prompts_id!r} names no set of prompts.", "input")
    return Part(FINGERPRINT_PREFIX + prompts_id, Fingerprint)


def read(records: Records, run: int, prompts_id: str) -> Fingerprint | None:
    """Bypasses the cache of records, which is sized for small files."""
    return records.read_as(records.part_path(run, _part(prompts_id)), Fingerprint)


def keep_first(records: Records, run: int, fingerprint: Fingerprint) -> None:
    """Stores a fingerprint unless the run has one already, which others may have been compared with."""
    part = _part(fingerprint.prompts_id)
    if not os.path.exists(records.part_path(run, part)):
        records.try_write(run, part, fingerprint)
